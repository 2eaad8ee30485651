"""What `run.json` says about a run's attempts: which of them trained, and their diagnoses.

The file may be from an older release or edited by hand, so a value of the wrong type counts as
missing here.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Attempt = Mapping[str, Any]


class Verdict(NamedTuple):
    kind: str
    text: str
    rank: int | None = None  # the straggler


class RankTimes(NamedTuple):
    rank: int
    phases: dict[str, float]  # typical seconds in a step, by name


class Diagnosis(NamedTuple):
    """See docs/run-directory.md for the fields. A total that was not stored is 0."""

    wall_s: float
    overhead_s: float
    parts: dict[str, float]
    spans: dict[str, float]
    ranks: list[RankTimes]
    verdict: Verdict


def since_restart(attempts: Sequence[Attempt]) -> Sequence[Attempt]:
    """The attempts since training last began from scratch, which hid all earlier points."""
    restarts = [at for at, each in enumerate(attempts) if each.get("replaces_from") == 0]
    return attempts[max(restarts, default=0) :]


def main_attempt(attempts: Sequence[Attempt]) -> Attempt:
    """The attempt whose times and verdict are shown.

    It is the latest, or a finished training that only finished evaluations have followed.
    """
    for attempt in reversed(attempts):
        if attempt.get("status") != "finished":
            break
        if has_trained(attempt):
            return attempt
    return attempts[-1] if attempts else {}


def has_trained(attempt: Attempt) -> bool:
    """Whether the attempt trained, and did not only evaluate."""
    if "training" in attempt or "replaces_from" in attempt or step_s_of(attempt) is not None:
        return True
    # A first attempt by evbus 0.1 has none of those keys, so only its verdict can tell.
    return verdict_of(attempt).kind not in ("unknown", "failed")


def diagnosis_of(attempt: Attempt) -> Diagnosis:
    stored = as_mapping(attempt.get("diagnosis"))
    ranks = stored.get("ranks")
    return Diagnosis(
        wall_s=_seconds(stored.get("wall_s")) or 0.0,
        overhead_s=_seconds(stored.get("overhead_s")) or 0.0,
        parts=_times(stored.get("parts")),
        spans=_times(stored.get("spans")),
        ranks=[
            RankTimes(each["rank"], _times(each.get("phases")))
            for each in map(as_mapping, ranks if isinstance(ranks, list) else [])
            if type(each.get("rank")) is int
        ],
        verdict=verdict_of(attempt),
    )


def verdict_of(attempt: Attempt) -> Verdict:
    stored = as_mapping(as_mapping(attempt.get("diagnosis")).get("verdict"))
    kind, text, rank = stored.get("kind"), stored.get("text"), stored.get("rank")
    if not (isinstance(kind, str) and isinstance(text, str)):
        return Verdict("unknown", "No diagnosis is stored for this run.")
    return Verdict(kind, text, rank if type(rank) is int else None)


def step_s_of(attempt: Attempt) -> float | None:
    """The step time that the attempt's verdict quotes."""
    return _seconds(as_mapping(attempt.get("diagnosis")).get("step_s"))


def latest_step_s(attempts: Sequence[Attempt]) -> float | None:
    """The step time of the latest attempt that stored one, unless a restart has hidden it."""
    stored = map(step_s_of, reversed(since_restart(attempts)))
    return next((seconds for seconds in stored if seconds is not None), None)


def as_mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _times(stored: object) -> dict[str, float]:
    times = {name: _seconds(value) for name, value in as_mapping(stored).items()}
    return {name: seconds for name, seconds in times.items() if seconds is not None}


def _seconds(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value < 1e18 else None
