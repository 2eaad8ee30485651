"""What went wrong with a run. It is said before anything about the run's speed."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Final, NamedTuple

from evbus._cli.attempts import Attempt, Verdict, has_trained, main_attempt, verdict_of
from evbus._core import cause, text
from evbus._core.events import Alert
from evbus._subscribers.prominence import main_loss

_ORIGIN: Final = re.compile(r"(at step \d+, )?it began in .*")
_UNEXPLAINED: Final = {
    "failed": "Failed, and no cause was recorded.",
    "killed": "Killed: its process vanished without closing the run, as after SIGKILL.",
}


class Trouble(NamedTuple):
    kind: str  # `failed`, `interrupted`, `killed` or `diverged`
    text: str  # with the user's own text in it, not yet escaped
    others: tuple[str, ...] = ()  # the further kinds, as a run may diverge and then fail

    @property
    def kinds(self) -> tuple[str, ...]:
        return self.kind, *self.others


def find(
    status: str,
    error: cause.Cause | None,
    attempts: Sequence[Attempt],
    last: Mapping[str, float],
    alerts: Iterable[Alert] = (),
) -> Trouble | None:
    """What went wrong, or None if nothing did. `last` has each name's last value."""
    diverged = _divergence(verdict_of(main_attempt(attempts)), last)
    each = [
        _ending(status, error),
        Trouble("diverged", diverged + _origin_of_nan(alerts)) if diverged else None,
        _end_of_training(attempts) if status not in ("running", "failed") else None,
    ]
    if not (found := [one for one in each if one]):
        return None
    kind, *others = [one.kind for one in found]
    return Trouble(kind, "\n".join(one.text for one in found), tuple(others))


def outcome(status: str, found: Trouble | None) -> str:
    """The status for people, in which `diverged` takes the place of `finished`."""
    return "diverged" if found and status == "finished" and found.kind == "diverged" else status


def _ending(status: str, error: cause.Cause | None) -> Trouble | None:
    """How an attempt ended, if it ended early."""
    if not error:
        return Trouble(status, _UNEXPLAINED[status]) if status in _UNEXPLAINED else None
    kind = "interrupted" if status == "interrupted" else "failed"
    where = f"at step {error['step']:,}" if error["step"] else "before its first step"
    where += f" on rank {error['rank']}" if error["rank"] else ""
    return Trouble(kind, f"{kind.capitalize()} {where}: {cause.describe(error).rstrip()}")


def _end_of_training(attempts: Sequence[Attempt]) -> Trouble | None:
    """An evaluation must not hide that the training before it did not finish."""
    trained = [number for number, each in enumerate(attempts, 1) if has_trained(each)]
    if not trained or (number := trained[-1]) == len(attempts):
        return None
    attempt = attempts[number - 1]
    ended = _ending(attempt.get("status", ""), cause.stored(attempt.get("error")))
    return ended and Trouble(ended.kind, f"Attempt {number} was not resumed. {ended.text}")


def _divergence(verdict: Verdict, last: Mapping[str, float]) -> str:
    """A sentence that says that the run diverged, or nothing.

    The verdict may be older than the last points, so the main loss is checked too. Other losses are
    not, as they may be NaN by design.
    """
    if verdict.kind == "diverged":
        return f"Diverged: {verdict.text.partition('. ')[0].removesuffix('.')}."
    loss = main_loss(last)
    if loss is None or math.isfinite(last[loss]):
        return ""
    return f"Diverged: {loss} is {text.number(last[loss])}."


def _origin_of_nan(alerts: Iterable[Alert]) -> str:
    """Where `watch` saw the NaN begin, as a sentence to add to another, or nothing."""
    for alert in alerts:
        if alert.kind == "nonfinite" and (found := _ORIGIN.search(alert.text)):
            return f" {found[0][0].upper()}{found[0][1:]}."
    return ""
