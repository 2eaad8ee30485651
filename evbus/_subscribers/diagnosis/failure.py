"""The verdict on a run that failed or diverged, which matters more than what limited its speed."""

from __future__ import annotations

import math
from typing import Final

from evbus._core import cause, text
from evbus._subscribers import prominence
from evbus._subscribers.diagnosis.verdict import Verdict
from evbus._subscribers.events import Ended
from evbus._subscribers.meters import Meters, Window
from evbus._values import best

_LASTING: Final = 3  # points. After fewer, a loss that has recovered before may do so again.
_EXPLODED: Final = 1_000  # times the first loss. The loss of a value function may grow a lot.
_MOST_CHARACTERS: Final = 300  # of an error's message. The log has all of it.


def amended(speed: Verdict, meters: Meters, ended: Ended | None, has_company: bool) -> Verdict:
    """`speed` is the verdict from the times alone."""
    diverged = next(filter(None, map(_divergence, _main_losses(meters))), "")
    until_then = "" if speed.kind == "unknown" else f" Its speed was {speed.kind}. {speed.text}"
    if ended is not None and ended.status == "failed":
        before = f" Before that, {diverged}." if diverged else ""
        return Verdict("failed", _failure(ended.cause, has_company) + before + until_then)
    if diverged:
        advice = "Check the learning rate, the precision and the data around there."
        return Verdict("diverged", f"{diverged}. {advice}{until_then}")
    if ended is not None and ended.status != "finished" and not meters.windows():
        return Verdict("unknown", "The run was interrupted before its first step was done.")
    return speed


def _failure(why: cause.Cause | None, has_company: bool) -> str:
    if why is None:
        return "The run failed, and no exception was recorded."
    who = f"Rank {why['rank']}" if has_company or why["rank"] else "The run"
    said = text.printable(" ".join(cause.describe(why).split()))
    if len(said) > _MOST_CHARACTERS:
        said = f"{said[:_MOST_CHARACTERS]}..."
    end = "" if said.endswith((".", "!", "?")) else "."
    return f"{who} failed at step {why['step']:,} with {said}{end}"


def _divergence(loss: Window) -> str:
    """What became of a training loss, or nothing if all is well."""
    name = text.one_line(loss.column.series.name)
    points = [point for point in loss.points() if point.weight]  # an empty batch's NaN is no fault
    if not points:
        return ""
    last, onset = points[-1].value, loss.nonfinite_since()
    if onset is not None and not math.isfinite(last):
        since, value = onset
        lasting = sum(point.step >= since for point in points)
        has_recovered = any(p.step < since and not math.isfinite(p.value) for p in points)
        if lasting >= _LASTING or not has_recovered:
            began = "became" if since > loss.first_step else "was already"  # as after a resume
            return f"{name} {began} {text.number(value)} at step {since:,} and did not recover"
    elif all(p.value > _EXPLODED * max(abs(loss.first_value), 1.0) for p in points[-_LASTING:]):
        first = text.number(loss.first_value)
        return f"{name} grew from {first} to {text.number(last)} by step {points[-1].step:,}"
    return ""


def _main_losses(meters: Meters) -> list[Window]:
    """If no name says `loss`, it may be one such as `nll` or `mse`."""
    logged = {
        window.column.series.name: window
        for window in meters.windows()
        if window.column.rule.is_logged and not window.column.is_evaluation
    }
    names = prominence.main_losses(logged) or [n for n in logged if best.direction(n) == "min"]
    return [logged[name] for name in names]
