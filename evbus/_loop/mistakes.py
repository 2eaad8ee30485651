"""Warnings for ways of writing a loop that give plausible but wrong numbers."""

from __future__ import annotations

from typing import Any, Final

from evbus._core.warn import warn
from evbus._loop import autograd
from evbus._loop.state import LastPass, RunState
from evbus._values.points import Column

_MAX_SPLITS: Final = 1_000


def doubt_sizes(state: RunState, split: str, reason: str | None) -> None:
    if _is_first(state, "sizes"):
        warn(
            f"the size of a {split!r} batch is not certain ({reason}), so means over its batches "
            "may be weighted wrongly; give steps() a size= that counts its samples, or log() an n="
        )


def miss_start(state: RunState) -> None:
    if _is_first(state, "start"):
        warn(
            "a BatchEnd has followed another of its step, and the values between them belong to no "
            "batch; publish StepStart before each batch, also within one step"
        )


def look_for_strays(state: RunState, split: str, calls: list[list[Column]]) -> None:
    """`calls` were made in the batch that a pass was still in when the loop around it moved on."""
    names = [column.series.name for columns in calls for column in columns]
    if len(set(names)) < len(names) and _is_first(state, "strays"):
        warn(
            f"a {split!r} iterator was left unfinished, so the rest of the step counts as its last "
            "batch, values included; put islice() inside steps(), or delete the iterator"
        )


def look_for_recomputing(state: RunState, sums: list[Column]) -> None:
    if not autograd.is_in_backward():
        state.forward_sums.update(sums)
    elif (twice := [c for c in sums if c in state.forward_sums]) and _is_first(state, "twice"):
        warn(
            f"{twice[0].series.name!r} is added to again in the backward pass, so it is doubled "
            "if activation checkpointing runs its block twice; count outside such a block, or give "
            "the backward pass's amount a name of its own"
        )


def move_other_loop(state: RunState, step: int) -> None:
    if _is_first(state, "other loop"):
        warn(
            f"log(step={step}) on another thread has moved the training loop on from step "
            f"{state.step}; leave out step=, and log that thread's counter as a value"
        )


def drive_twice(state: RunState) -> None:
    if _is_first(state, "two drivers"):
        warn(
            "a training batch has begun while another callback's is open, so times and rates are "
            "wrong; give the trainer one evbus callback, and each other trainer its own directory"
        )


def watch_without_loop(state: RunState) -> None:
    if _is_first(state, "watch"):
        warn(
            "watch has no loop to tell it the step, so it records an update at the last step that "
            "was logged before it; use run.steps() or run.batch(), or give a trainer its "
            "EvbusCallback"
        )


def look_for_stale_meter(state: RunState, name: str) -> None:
    """It has no point at the current step. A read at a later step is taken for a display's."""
    for step, calls in state.last_pass.copy().values():
        names = (column.series.name for call in calls for column in call)
        is_stale = step == state.step and name in names
        if is_stale and not state.dispatcher.is_stopped and _is_first(state, "meter"):
            warn(
                f"meters[{name!r}] does not have the pass at step {step} yet; to decide by that "
                "pass, use what its result() returns, or your framework's own value"
            )


def stand_still(batches: int, step: int) -> None:
    warn(
        f"{batches} batches of an inner 'train' loop have all landed on step {step}, since only "
        "the outermost loop advances the step. If an earlier iterator over steps() was left "
        "unfinished, delete it; if this loop is validation, pass split='val'"
    )


def note_batch_pass(state: RunState, loop: Any) -> None:
    """It has just begun. One in another thread or task may never end, so `note_pass` misses it."""
    passes, split, step = state.batch_passes, loop.info.split, loop.info.step
    if split not in passes and len(passes) >= _MAX_SPLITS:
        return
    other, passes[split] = passes.get(split), loop
    if other is None or other.is_closed or other.names_other_steps:
        return
    is_rival = other.timeline is not loop.timeline and other.info.step == step
    if is_rival and _is_first(state, f"second pass: {split}"):
        warn(
            f"{split!r} batches in several threads or tasks make several passes at step {step}, "
            "which replace each other's times, and points of the same names; collect their "
            "values, and log them from one"
        )


def note_pass(state: RunState, split: str, step: int, calls: list[list[Column]]) -> None:
    """`calls` are of its last batch. One that a rollback has hidden already does not count."""
    last_pass = state.last_pass
    if step > state.step or (split not in last_pass and len(last_pass) >= _MAX_SPLITS):
        return
    previous, last_pass[split] = last_pass.get(split), LastPass(step, calls)
    if previous is not None and previous.step == step and _is_first(state, f"second pass: {split}"):
        warn(
            f"a second {split!r} pass at step {step} replaces the first one's times, and its "
            "points of the same names (of several ranks, only this one's share); chain the loaders "
            "into one pass, or give each its own split"
        )


def _is_first(state: RunState, mistake: str) -> bool:
    is_first = mistake not in state.mistakes
    state.mistakes.add(mistake)
    return is_first
