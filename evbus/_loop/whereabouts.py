"""Where the training thread stands, for the stall alert. It is read from the bus's thread."""

from __future__ import annotations

from evbus._loop.loop import Loop
from evbus._loop.spans import still_open
from evbus._loop.state import Timeline
from evbus._subscribers.alerts.stall import Whereabouts


def whereabouts(home: Timeline, last_step: int) -> Whereabouts | None:
    """None while no progress is expected. `home` is that of the thread that opened the run."""
    state = home.state
    timeline, spans = state.driver or home, []
    span = still_open(timeline.span)
    if span is None and timeline.progress_at <= timeline.left_at:  # a notebook waits for its user
        return None
    while span is not None:
        if not span.is_repeat:
            spans.append(f"{'pause' if span.is_pause else 'span'} {span.name!r}")
        span = still_open(span.outer)
    places = ["in " + " > ".join(reversed(spans))] if spans else []
    loop = timeline.scope
    while loop is not None and not loop.is_entered:
        loop = loop.parent
    if isinstance(loop, Loop):
        places.append(f"{'in a' if loop.in_batch else 'waiting for a'} {loop.info.split!r} batch")
    elif not (spans or timeline.last_loop) and 0 < state.step < last_step:
        places.append("between steps")  # with no loop, only `total_steps` says that more are due
    if state.dispatcher.waits_for_device:
        places.append("with values that the device has not finished")
    if not places:
        return None
    return Whereabouts(state.step, timeline.progress_at, ", ".join(places), timeline.thread)
