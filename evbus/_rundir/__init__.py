"""The run directory: writing it, and reading it back."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from evbus._rundir.history import History

if TYPE_CHECKING:
    from evbus._rundir.many import Runs


def read(
    directory: str | os.PathLike[str],
    attempt: int | None = None,
    *,
    before_rollback: int | None = None,
) -> History:
    """A run's series by name, with its `config`, `status` and `alerts`. The run may be live.

    By default, resumed attempts are joined into one curve. `attempt` reads one of them alone,
    and `before_rollback=1` reads it as it stood before it first went back to an earlier step.
    """
    from evbus._rundir.reader import load  # which loads NumPy, as `import evbus` must not

    return load(directory, attempt, before_rollback)


def read_all(directory: str | os.PathLike[str]) -> Runs:
    """Maps the relative path of each run below `directory` to what `read` gives, lazily."""
    from evbus._rundir.many import Runs

    return Runs(Path(directory).expanduser())
