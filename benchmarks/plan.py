"""How much each workload does, and what it hands back."""

from dataclasses import dataclass

from benchmarks.contenders import Contender
from benchmarks.readback import Expected


@dataclass(frozen=True)
class Plan:
    repeats: int
    #: A tight loop runs for about this long, so a fast contender takes more steps than a slow one.
    loop_s: float
    max_steps: int
    paced_steps: int
    #: The time spent on logged torch steps.
    torch_s: float
    #: The time with stalls, and the time without.
    stalls_s: float
    idle_s: float
    short_run_steps: int = 100_000
    long_run_steps: int = 1_000_000
    #: Whether a measurement is prepared for, with a warm-up and a garbage collection.
    settles: bool = True

    def steps(self, contender: Contender, cost: float = 1) -> int:
        """For a step that takes `cost` times the work of ten floats."""
        plain = min(self.max_steps, self.loop_s * 1e6 / contender.rough_cost_us)
        return max(2, round(plain / cost))


FULL = Plan(3, loop_s=0.5, max_steps=50_000, paced_steps=750, torch_s=2.4, stalls_s=1.5, idle_s=4)
QUICK = Plan(1, loop_s=0.25, max_steps=25_000, paced_steps=250, torch_s=1, stalls_s=1, idle_s=2)
WARM_UP = Plan(
    repeats=1,
    loop_s=0.005,
    max_steps=200,
    paced_steps=5,
    torch_s=0,
    stalls_s=0,
    idle_s=0,
    short_run_steps=200,
    long_run_steps=200,
    settles=False,
)


@dataclass(frozen=True)
class Measurement:
    """One contender's figures from one workload, and what its output must now hold."""

    figures: dict[str, float]
    expected: Expected
