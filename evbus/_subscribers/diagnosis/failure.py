"""The verdict on a run that failed or diverged, which matters more than what limited its speed."""

from __future__ import annotations

import math
import re
from typing import Final

from evbus._core import cause, text
from evbus._subscribers import prominence
from evbus._subscribers.diagnosis.verdict import Verdict
from evbus._subscribers.events import Ended
from evbus._subscribers.meters import Meters, Window
from evbus._values.points import Point

_LASTING: Final = 3  # points. After fewer, a loss that has recovered before may do so again.
_EXPLODED: Final = 1_000  # times the first loss. The loss of a value function may grow a lot.
_OTHER_LOSS: Final = re.compile(r"(train[/_])?(nll|mse|b?ce)", re.IGNORECASE)
_MOST_CHARACTERS: Final = 300  # of an error's message. The log has all of it.


def amended(speed: Verdict, meters: Meters, ended: Ended | None, has_company: bool) -> Verdict:
    """`speed` is the verdict from the times alone."""
    diverged = _divergence(meters)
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


def _divergence(meters: Meters) -> str:
    """What became of the training loss, or nothing if all is well."""
    logged = {
        window.column.series.name: window
        for window in meters.windows()
        if window.column.rule.is_logged and not window.column.is_evaluation
    }
    name = prominence.main_loss(logged) or next(filter(_OTHER_LOSS.fullmatch, logged), None)
    if name is None:
        return ""
    main = logged.pop(name)
    said = _lasting_nan(main) or _explosion(main)
    if said or prominence.is_whole_loss(name):
        return said
    for other in logged.values():  # there may be several, as in a GAN
        if prominence.is_training_loss(other.column) and (said := _lasting_nan(other, main)):
            return said
    return ""


def _lasting_nan(loss: Window, main: Window | None = None) -> str:
    """A loss beside the `main` one may be NaN by design: from the start, or now and then."""
    if (onset := loss.nonfinite_since()) is None:
        return ""
    points = _points(loss)
    if not points or math.isfinite(points[-1].value):
        return ""
    since, value = onset
    has_lasted = sum(point.step >= since for point in points) >= _LASTING
    has_recovered = any(p.step < since and not math.isfinite(p.value) for p in points)
    if main is None:
        is_sure = has_lasted or not has_recovered
    else:
        is_sure = has_lasted and not has_recovered and since > main.first_step
    if not is_sure:
        return ""
    began = "became" if since > loss.first_step else "was already"  # as after a resume
    return f"{_name(loss)} {began} {text.number(value)} at step {since:,} and did not recover"


def _explosion(loss: Window) -> str:
    last = _points(loss)[-_LASTING:]
    limit = _EXPLODED * max(abs(loss.first_value), 1.0)
    if not (last and math.isfinite(last[-1].value) and all(p.value > limit for p in last)):
        return ""
    first, end = text.number(loss.first_value), text.number(last[-1].value)
    return f"{_name(loss)} grew from {first} to {end} by step {last[-1].step:,}"


def _points(loss: Window) -> list[Point]:
    return [point for point in loss.points() if point.weight]  # an empty batch's NaN is no fault


def _name(loss: Window) -> str:
    return text.one_line(loss.column.series.name)
