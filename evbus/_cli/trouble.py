"""What went wrong with a run. It is said before anything about the run's speed."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final, NamedTuple

from evbus._cli import loading
from evbus._core import cause, text
from evbus._core.events import Alert
from evbus._subscribers.prominence import main_loss

_UNEXPLAINED: Final = {
    "failed": "Failed, and no cause was recorded.",
    "killed": "Killed: its process vanished without closing the run, as after SIGKILL.",
}


class Trouble(NamedTuple):
    kind: str  # `failed`, `interrupted`, `killed`, `diverged`, or `finished` for an evaluation
    text: str  # with the user's own text in it, not yet escaped
    has_diverged: bool  # which may also have come before a failure


def find(
    status: str,
    error: cause.Cause | None,
    attempts: Sequence[Mapping[str, Any]],
    last: Mapping[str, float],
    alerts: Iterable[Alert] = (),
) -> Trouble | None:
    """`last` has each name's last value."""
    diverged = _divergence(loading.verdict(loading.described(attempts)), last)
    texts = (alert.text for alert in alerts if alert.kind == "nonfinite")
    origins = (re.search(r"(at step \d+, )?it began in .*", said) for said in texts)
    if diverged and (origin := next(filter(None, origins), None)):  # which `watch` has found
        diverged += f" {origin[0][0].upper()}{origin[0][1:]}."
    if ended := _ending(status, error):
        kind = "failed" if error and status != "interrupted" else status
    else:
        kind = "diverged" if diverged else status
        ended = _end_of_training(attempts) if status == "finished" else ""
    said = "\n".join(filter(None, [ended, diverged]))
    return Trouble(kind, said, bool(diverged)) if said else None


def outcome(status: str, found: Trouble | None) -> str:
    """The status for people, in which `diverged` takes the place of `finished`."""
    return found.kind if found and status == "finished" else status


def _ending(status: str, error: cause.Cause | None) -> str:
    if not error:
        return _UNEXPLAINED.get(status, "")
    where = f"at step {error['step']:,}" if error["step"] else "before its first step"
    where += f" on rank {error['rank']}" if error["rank"] else ""
    how = "Interrupted" if status == "interrupted" else "Failed"
    return f"{how} {where}: {cause.describe(error).rstrip()}"


def _end_of_training(attempts: Sequence[Mapping[str, Any]]) -> str:
    """An evaluation that has finished must not hide that the training before it did not."""
    for each in filter(loading.has_trained, reversed(attempts)):
        ended = _ending(each.get("status", ""), cause.stored(each.get("error")))
        return ended and f"Attempt {each.get('attempt')} was the last to train. {ended}"
    return ""


def _divergence(verdict: Mapping[str, Any], last: Mapping[str, float]) -> str:
    """A verdict may be old, so the main loss counts too. Other losses may be NaN by design."""
    if verdict["kind"] == "diverged":
        return f"Diverged: {verdict['text'].partition('. ')[0].removesuffix('.')}."
    loss = main_loss(last)
    if loss is None or math.isfinite(last[loss]):
        return ""
    return f"Diverged: {loss} is {text.number(last[loss])}."
