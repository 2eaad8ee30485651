"""What a run has published, lost and cost, added up over all its parts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from evbus._bus.bus import Bus
from evbus._core import text
from evbus._loop.state import RunState
from evbus._ranks.ranks import Ranks
from evbus._run.sinks import Sinks
from evbus._subscribers.steps import Steps
from evbus._subscribers.system.sampler import Sampler


@dataclass(frozen=True)
class Accounts:
    bus: Bus
    state: RunState
    steps: Steps
    ranks: Ranks
    sinks: Sinks
    sampler: Sampler

    def stats(self) -> dict[str, Any]:
        dispatcher = self.state.dispatcher
        dropped = dispatcher.lost + dispatcher.discarded + self.steps.lost + self.steps.too_late
        dropped += self.ranks.role.lost + self.state.lost_values
        return {
            "published": dispatcher.published(),
            "dropped": dropped + sum(worker.dropped for worker in self.bus._workers),
            "rejected": self.state.names.rejected,
            "overhead_s": self.overhead_s(),
            "sinks": {name: outlet.stats() for name, outlet in self.sinks.outlets.copy().items()},
        }

    def losses(self) -> str:
        losses = [outlet.losses() for outlet in self.sinks.outlets.values()] + self.bus._losses()
        for count, noun, fate in [
            (self.state.dispatcher.lost + self.steps.lost, "event", "reached no sink"),
            (self.steps.too_late, "event", "came too late, as the run was closing"),
            (self.ranks.role.lost, "point", "could not be merged across ranks"),
            (self.state.lost_values, "value", "did not arrive from a device"),
            (self.state.names.rejected, "value", "could not be logged"),
        ]:
            if count:
                losses.append(f"{text.counted(count, noun)} {fate}")
        return "; ".join(filter(None, losses))

    def overhead_s(self) -> float:
        """The CPU time of the bus and the sinks, an estimate for the calls, and `watch`'s time."""
        dispatcher, link = self.state.dispatcher, self.ranks.role.link
        threads_s = dispatcher.cpu_s + self.sampler.cpu_s + (link.cpu_s if link else 0.0)
        sinks_s = sum(outlet.worker.cpu_s for outlet in self.sinks.outlets.copy().values())
        return dispatcher.calls_s() + self.state.watch_s + threads_s + sinks_s
