"""Why an attempt ended early, as `run.json` keeps it under `error`."""

from __future__ import annotations

from signal import Signals
from typing import TypedDict

from evbus._core import text


class Cause(TypedDict):
    """An exception's `type` and `message`, or the name of a `signal`. The others are None."""

    type: str | None
    message: str | None
    signal: str | None
    step: int
    rank: int


class Signalled(BaseException):
    """Stands where an exception would, for the signal of this number. It is never raised."""


def of_error(error: BaseException, step: int, rank: int) -> Cause:
    if isinstance(error, Signalled):
        name = Signals(error.args[0]).name
        return {"type": None, "message": None, "signal": name, "step": step, "rank": rank}
    kind, _, message = text.encodable(text.describe(error)).partition(": ")
    return {"type": kind, "message": message, "signal": None, "step": step, "rank": rank}


def stored(found: object) -> Cause | None:
    """From a file or a store that anyone may have edited, with every key present and of its type."""
    if not isinstance(found, dict):
        return None
    kind, message, signal = (found.get(key) for key in ("type", "message", "signal"))
    step, rank = found.get("step"), found.get("rank")
    if not (isinstance(kind, str) or isinstance(signal, str)):
        return None
    return {
        "type": kind if isinstance(kind, str) else None,
        "message": message if isinstance(message, str) else None,
        "signal": signal if isinstance(signal, str) else None,
        "step": step if type(step) is int else 0,
        "rank": rank if type(rank) is int else 0,
    }


def describe(cause: Cause) -> str:
    """`RuntimeError: CUDA out of memory`, or `SIGTERM`. It is the user's text, not yet escaped."""
    return ": ".join(filter(None, (cause["type"] or cause["signal"], cause["message"])))
