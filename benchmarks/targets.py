"""What evbus aims for, with ten floats a step, its default sinks on and every point delivered."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from benchmarks.plan import Plan
from benchmarks.results import Estimate, Key, Results

# "Flat" leaves room for the allocator's whims, but not for a leak of one pointer a step, which
# comes to 6.9 MiB between the short run and the long one.
_FLAT_MIB = 5

# "No change" leaves room for the noise in a p99, but not for one step in a hundred that waits.
_SAME_P99 = 1.1

_RELATIONS: dict[str, Callable[[float, float], bool]] = {
    "at most": operator.le,
    "at least": operator.ge,
    "under": operator.lt,
    "within": lambda value, limit: 1 / limit <= value <= limit,
}


@dataclass(frozen=True)
class Target:
    title: str
    measured: Estimate | None
    relation: Literal["at most", "at least", "under", "within"]
    limit: float
    unit: str = "x"

    @property
    def verdict(self) -> str:
        if self.measured is None:
            return "not measured"
        return "met" if _RELATIONS[self.relation](self.measured.value, self.limit) else "missed"


def targets(results: Results, plan: Plan) -> list[Target]:
    def cheaper(peer: str, workload: str = "log", own: str = "evbus") -> Estimate | None:
        return results.ratio(Key(peer, "log", "cpu_us"), Key(own, workload, "cpu_us"))

    def dearer(workload: str, base: str) -> Estimate | None:
        return results.ratio(Key("evbus", workload, "cpu_us"), Key("evbus", base, "cpu_us"))

    def over(workload: str, above: str, below: str) -> Estimate | None:
        return results.ratio(Key("evbus", workload, above), Key("evbus", workload, below))

    call = results.figure(Key("evbus", "call-ratio", "ratio"))
    share_1, share_20 = (results.figure(Key("evbus", f"full-{ms}ms", "percent")) for ms in (1, 20))
    log = results.figure(Key("evbus", "log-1ms", "percent"))
    disk, sink = (over(f"stalled-{part}", "stalled_p99_ms", "p99_ms") for part in ("disk", "sink"))
    span = over("no-run", "span_ns", "empty_context_ns")
    timed = over("no-run", "timed_ns", "empty_wrapper_ns")
    own_log, own_full = (over(name, "own_estimate_us", "cpu_us") for name in ("log", "full"))
    drop_in, comet = cheaper("summarywriter", own="drop-in"), cheaper("comet", own="evbus-comet")
    paced = results.ratio(*(Key(own, "paced", "process_us") for own in ("evbus-comet", "evbus")))
    return [
        Target("time in run.log, over the floor's", call, "at most", 2.5),
        Target(
            "SummaryWriter's CPU over evbus's, log only", cheaper("summarywriter"), "at least", 300
        ),
        Target("Trackio's CPU over evbus's, log only", cheaper("trackio"), "at least", 10),
        Target(
            "SummaryWriter's CPU over evbus's full step",
            cheaper("summarywriter", "full"),
            "at least",
            200,
        ),
        Target(
            "three published events, over steps and log", dearer("events", "loop"), "at most", 1.5
        ),
        Target("added to a 1 ms torch step, full step", share_1, "at most", 2, "%"),
        Target("added to a 20 ms torch step, full step", share_20, "at most", 0.6, "%"),
        Target(
            "a batch with accumulation, over the full step",
            dearer("accumulate", "full"),
            "at most",
            1.5,
        ),
        Target(
            "a batch with counters, over the full step", dearer("count", "full"), "at most", 1.5
        ),
        Target(
            "a batch with alternating keys, over the full step",
            dearer("alternate", "full"),
            "at most",
            1.5,
        ),
        Target("added to a 1 ms torch step, log only", log, "at most", 2, "%"),
        Target(
            "CPU for 1,000 metrics over that for 100", dearer("log-1000", "log-100"), "at most", 10
        ),
        Target("p99 step time with a stalling disk, over without", disk, "at most", _SAME_P99),
        Target("p99 step time with a stalling sink, over without", sink, "at most", _SAME_P99),
        Target("evbus.span with no run, over an empty context manager", span, "at most", 2),
        Target("@evbus.timed with no run, over an empty wrapper", timed, "at most", 2),
        Target("overhead_s over the measured CPU, log only", own_log, "within", 2),
        Target("overhead_s over the measured CPU, full step", own_full, "within", 2),
        Target("SummaryWriter's CPU over the drop-in writer's", drop_in, "at least", 40),
        Target("Comet direct's CPU over evbus's with Comet", comet, "at least", 50),
        Target("a paced loop's own process with Comet, over without", paced, "at most", 1.5),
        Target(
            "an idle run's share of a core",
            results.figure(Key("evbus", "idle", "core_percent")),
            "under",
            0.3,
            "%",
        ),
        Target(
            f"memory added from {plan.short_run_steps:,} to {plan.long_run_steps:,} steps",
            _memory_growth(results),
            "under",
            _FLAT_MIB,
            " MiB",
        ),
    ]


def _memory_growth(results: Results) -> Estimate | None:
    short = results.figure(Key("evbus", "memory-short", "peak_mib"))
    long = results.figure(Key("evbus", "memory-long", "peak_mib"))
    if short is None or long is None:
        return None
    return Estimate(long.value - short.value, long.low - short.high, long.high - short.low)
