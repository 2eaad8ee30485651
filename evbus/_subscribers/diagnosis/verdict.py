"""What limits a run: the evidence, and one next step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final, NamedTuple

from evbus._core import text
from evbus._subscribers.diagnosis.phases import DATA, MODEL, WARM_UP_STEPS
from evbus._subscribers.diagnosis.stragglers import Lag

LEAST_STEPS: Final = 7  # after the warm-up

_LOADING: Final = frozenset({"data", "dataloader", "fetch", "load", "loader", "loading"})
_LEAST_S: Final = 0.1
_LEAST_STEP_S: Final = 100e-6  # a shorter step is largely the timing of it
_BOUND: Final = 0.25  # the share that makes waiting, or breaks, the verdict
_NOTABLE: Final = 0.1  # a share of waiting that another verdict has to explain
_OTHER_WORK: Final = (
    " Any other work between batches, such as a callback's, counts as that wait, so put it in "
    "run.paused(name)."
)

PerStep = Mapping[str, float]  # typical seconds, by phase


class Verdict(NamedTuple):
    kind: str
    text: str
    rank: int | None = None


@dataclass(frozen=True, slots=True)
class Evidence:
    steps: int  # all that were timed
    samples: int  # those behind `ranks`
    ranks: Mapping[int, PerStep]  # on the device's clock where there is one
    on_device: bool
    host: PerStep  # of this rank
    breaks_s: Mapping[tuple[str, bool], float]  # by name, is_pause
    repeats: Mapping[tuple[str, bool], int]  # of each, after its first
    warm_up_s: float  # of those, what will not recur
    gaps_s: float  # between training loops, outside any pass or pause
    sees_loader: bool  # else all time between batches counts as data
    straggler: Lag | None


class Spent(NamedTuple):
    """Over the whole attempt. A verdict's shares are of these, as those in the summary are."""

    wall_s: float
    data_s: float

    def share(self, seconds: float) -> str:
        return f"{text.percent(seconds, self.wall_s)} of the run's time"


def judge(evidence: Evidence, spent: Spent) -> Verdict:
    if lag := evidence.straggler:
        said = lag.describe()
        part = "storage, loader workers and shard" if lag.phase == DATA else "device and its inputs"
        advice = f"Check rank {lag.rank}'s {part}."
        return Verdict("straggler", f"R{said[1:]}. {advice}", lag.rank)
    if not evidence.steps and not all(is_pause for _, is_pause in evidence.breaks_s):
        return _unknown("No training step was timed, only passes such as validation.")
    if not evidence.steps:
        return _unknown("No training step was timed. Loop over run.steps(loader).")
    if evidence.steps < WARM_UP_STEPS + LEAST_STEPS or not evidence.host:
        return _unknown(f"Too little to judge: {text.counted(evidence.steps, 'step')}. Run longer.")

    training_s = evidence.steps * step_s_of(evidence.host)  # as if there had been no warm-up
    breaks_s = sum(evidence.breaks_s.values()) - evidence.warm_up_s
    whole_s = training_s + breaks_s + evidence.gaps_s
    if whole_s < _LEAST_S:
        return _unknown(f"Too little to judge: {text.duration(whole_s)} of training. Run longer.")
    between = (
        f"{spent.share(evidence.gaps_s)} passes between training loops, "
        "where nothing is timed. Wrap that work in run.paused(name)."
    )
    if evidence.gaps_s > whole_s / 2:
        return _unknown(between)
    has_samples = evidence.samples >= LEAST_STEPS
    waiting_s = training_s * _data_share(middle(evidence.ranks)) if has_samples else 0.0
    if breaks_s >= max(_BOUND * whole_s, waiting_s):
        return _pause_bound(evidence, spent, text.percent(breaks_s, whole_s))
    if not has_samples:
        return _unknown(
            "Too few steps were timed on the device, and the host's times show only launches. "
            "Run longer."
        )
    verdict = _within_steps(evidence, spent)
    if evidence.gaps_s >= _BOUND * whole_s and len(evidence.ranks) == 1:  # others may train on
        return verdict._replace(text=f"{verdict.text} Also, {between}")
    return verdict


def middle(ranks: Mapping[int, PerStep]) -> PerStep:
    """The rank that waits for data as most do."""
    return sorted(ranks.values(), key=_data_share)[(len(ranks) - 1) // 2]


def _within_steps(evidence: Evidence, spent: Spent) -> Verdict:
    usual = middle(evidence.ranks)
    step_s = step_s_of(usual)
    if step_s < _LEAST_STEP_S:
        return _unknown(
            f"Steps of {text.duration(step_s)} are too short to divide. "
            "Put the training work inside the loop over run.steps(loader)."
        )
    of_step = f"of each {text.duration(step_s)} step"
    if _data_share(usual) >= _BOUND:
        who = "The device idles" if evidence.on_device else "The loop waits"
        return Verdict(
            "input_bound",
            f"{who} for data {text.duration(usual[DATA])} {of_step}, and "
            f"{spent.share(spent.data_s)}. Give the loader more workers, and keep them "
            "between epochs (num_workers, persistent_workers)."
            + ("" if evidence.sees_loader else _OTHER_WORK),
        )
    rank, worst = max(evidence.ranks.items(), key=lambda item: _data_share(item[1]))
    if _data_share(worst) >= _BOUND + _data_share(usual):
        return _unknown(
            f"Rank {rank} waits {text.duration(worst[DATA])} a step for data, against "
            f"{text.duration(usual[DATA])}, but the others were not seen to wait for it steadily. "
            "If it does other work between batches, put that in run.paused(name) on every rank. "
            "Else compare the ranks over a longer run."
        )
    return Verdict("compute_bound", _compute_bound(evidence, spent, usual, of_step))


def _compute_bound(evidence: Evidence, spent: Spent, usual: PerStep, of_step: str) -> str:
    step_s = step_s_of(usual)
    said = (
        f"The model takes {text.duration(usual[MODEL])} {of_step}"
        f"{' on the device' if evidence.on_device else ''}. "
        f"Waiting for data is {spent.share(spent.data_s)}"
    )
    is_uneven = spent.data_s > max(2 * evidence.steps * usual[DATA], _NOTABLE * spent.wall_s)
    if is_uneven and len(evidence.ranks) > 1:
        said += ", but little of it falls on a usual rank's usual step"
    elif is_uneven:
        said += ", but most of that was at the start or in one long wait"
    said += "."
    if evidence.on_device and _data_share(evidence.host) >= _BOUND:
        said += f" The device's work hides the host's {text.duration(evidence.host[DATA])} wait."
    spans = {name: seconds for name, seconds in usual.items() if name not in (DATA, MODEL)}
    for name, is_pause in evidence.breaks_s:
        if is_pause:
            spans.pop(name, None)
    if len(evidence.ranks) > 1:
        said += " The model's time includes waiting for other ranks"
        said += "." if spans else ", and with no spans a rank with a slow model cannot be seen."
    longest = max(spans, key=spans.__getitem__, default=None)
    if longest is None:
        return f"{said} To time its parts, use run.span(name) or run.watch(model, optimizer)."
    if spans[longest] < _BOUND * step_s:
        return f"{said} No span stands out, so put run.span(name) around any work that has none."
    each = text.duration(spans[longest])
    if _LOADING.intersection(text.words(longest)):
        return (
            f"{said} The longest span is {text.one_line(longest)} ({each} a step). If it waits "
            "for data, name it 'data', so that it is not counted as the model's."
        )
    return f"{said} Profile {text.one_line(longest)}, the longest span ({each} a step)."


def _pause_bound(evidence: Evidence, spent: Spent, later_share: str) -> Verdict:
    (name, is_pause), seconds = max(evidence.breaks_s.items(), key=lambda item: item[1])
    advice = "less often, or " if evidence.repeats[name, is_pause] else ""
    advice += "in the background" if is_pause else "on fewer batches"
    name, breaks_s = text.one_line(name), sum(evidence.breaks_s.values())
    later = f" ({later_share} after the warm-up)" if breaks_s < _BOUND * spent.wall_s else ""
    return Verdict(
        "pause_bound",
        f"Training stands still {spent.share(breaks_s)}{later}, "
        f"{text.duration(seconds)} of it for {name}. Run {name} {advice}.",
    )


def _unknown(reason: str) -> Verdict:
    return Verdict("unknown", reason)


def step_s_of(phases: PerStep) -> float:
    return phases[DATA] + phases[MODEL]


def _data_share(phases: PerStep) -> float:
    return phases[DATA] / (step_s_of(phases) or 1.0)
