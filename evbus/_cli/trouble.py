"""What went wrong with a run. It is said before anything about the run's speed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Final, NamedTuple

from evbus._core import cause, text
from evbus._values import best

_UNEXPLAINED: Final = {
    "failed": "Failed, and no cause was recorded.",
    "killed": "Killed: its process vanished without closing the run, as after SIGKILL.",
}


class Trouble(NamedTuple):
    kind: str  # `failed`, `interrupted`, `killed` or `diverged`
    text: str  # with the user's own text in it, not yet escaped


def find(
    status: str, error: cause.Cause | None, names: Iterable[str], last: Callable[[str], float]
) -> Trouble | None:
    """`last` gives a name's last value. A run has diverged if that of a loss is not finite."""
    losses = (name for name in names if "loss" in name.lower() and best.direction(name) == "min")
    broken = next((name for name in losses if not math.isfinite(last(name))), None)
    diverged = "" if broken is None else f"Diverged: {broken} is {text.number(last(broken))}."
    if error:
        kind = "interrupted" if status == "interrupted" else "failed"
        where = f"at step {error['step']:,}" if error["step"] else "before its first step"
        where += f" on rank {error['rank']}" if error["rank"] else ""
        ended = f"{kind.capitalize()} {where}: {cause.describe(error).rstrip()}"
    elif status in _UNEXPLAINED:
        kind, ended = status, _UNEXPLAINED[status]
    else:
        return Trouble("diverged", diverged) if diverged else None
    return Trouble(kind, f"{ended}\n{diverged}" if diverged else ended)
