"""What went wrong with a run. It is said before anything about the run's speed."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, Final, NamedTuple

from evbus._core import cause, text
from evbus._core.events import Alert
from evbus._subscribers.prominence import main_loss

_UNEXPLAINED: Final = {
    "failed": "Failed, and no cause was recorded.",
    "killed": "Killed: its process vanished without closing the run, as after SIGKILL.",
}


class Trouble(NamedTuple):
    kind: str  # `failed`, `interrupted`, `killed` or `diverged`
    text: str  # with the user's own text in it, not yet escaped
    has_diverged: bool  # which may also have come before a failure


def find(
    status: str,
    error: cause.Cause | None,
    verdict: Mapping[str, Any],
    last: Mapping[str, float],
    alerts: Iterable[Alert] = (),
) -> Trouble | None:
    """`verdict` is the one that the run stored, and `last` has each name's last value."""
    diverged = _divergence(verdict, last)
    texts = (alert.text for alert in alerts if alert.kind == "nonfinite")
    origins = (re.search(r"(at step \d+, )?it began in .*", said) for said in texts)
    if diverged and (origin := next(filter(None, origins), None)):  # which `watch` has found
        diverged += f" {origin[0][0].upper()}{origin[0][1:]}."
    if error:
        kind = "interrupted" if status == "interrupted" else "failed"
        where = f"at step {error['step']:,}" if error["step"] else "before its first step"
        where += f" on rank {error['rank']}" if error["rank"] else ""
        ended = f"{kind.capitalize()} {where}: {cause.describe(error).rstrip()}"
    elif status in _UNEXPLAINED:
        kind, ended = status, _UNEXPLAINED[status]
    else:
        return Trouble("diverged", diverged, True) if diverged else None
    return Trouble(kind, f"{ended}\n{diverged}" if diverged else ended, bool(diverged))


def _divergence(verdict: Mapping[str, Any], last: Mapping[str, float]) -> str:
    """A verdict may be old, so the main loss counts too. Other losses may be NaN by design."""
    if verdict["kind"] == "diverged":
        return f"Diverged: {verdict['text'].partition('. ')[0].removesuffix('.')}."
    loss = main_loss(last)
    if loss is None or math.isfinite(last[loss]):
        return ""
    return f"Diverged: {loss} is {text.number(last[loss])}."
