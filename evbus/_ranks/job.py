"""Which rank this process is, and the way to its job's store. torch is never imported here."""

from __future__ import annotations

import os
import socket
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Final, NamedTuple

_TIMEOUT: Final = timedelta(seconds=30)


class Identity(NamedTuple):
    """What the launcher says, before there is a process group."""

    rank: int
    world: int  # 1 if it does not say
    is_certain: bool  # else its processes may be independent, as in a sweep


@dataclass(frozen=True, slots=True)
class Job:
    rank: int
    world: int
    # Gives a client of our own, since a call that blocks holds up all users of one client. It also
    # keeps a server in this process alive past `destroy_process_group`.
    connect: Callable[[], Any]


def identity() -> Identity | None:
    """None for a process that no launcher has numbered."""
    if group := _group():
        return Identity(group.get_rank(), group.get_world_size(), True)
    index, world = _spawn_index(), _number("WORLD_SIZE")
    if index is None and world and (rank := _number("RANK")) is not None:
        return Identity(rank, world, True) if world > 1 else None
    hints = [index]
    if world and world > 1:
        hints += [_number("RANK"), _number("LOCAL_RANK"), _number("NODE_RANK")]
    tasks = _number("SLURM_STEP_NUM_TASKS") or _number("SLURM_NTASKS") or 1
    if tasks > 1:
        hints.append(_number("SLURM_PROCID"))
    if all(hint is None for hint in hints):
        return None
    return Identity(next(filter(None, hints), 0), max(world or 1, tasks), False)


def find() -> Job | None:
    """Cheap, and safe on any thread: nothing here touches the network."""
    try:
        group = _group()
        if (agent := _agent()) and not (group and group.get_world_size() != agent.world):
            return agent
        return group and _of_group(group)
    except Exception:  # another thread is importing torch, or destroying the group
        return None


def has_group() -> bool:
    return _group() is not None


def is_forming() -> bool:
    """Whether a process group is on its way, so that this is no independent process."""
    if (_number("WORLD_SIZE") or 1) > 1 and _spawn_index() is None:
        return True
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(f.f_code.co_name == "init_process_group" for stack in stacks for f, _ in stack)


def _group() -> Any:
    """`torch.distributed`, if it has a default group of several ranks."""
    distributed = sys.modules.get("torch.distributed")
    try:
        if distributed and distributed.is_initialized() and distributed.get_world_size() > 1:
            return distributed
    except (AttributeError, RuntimeError, ValueError):
        pass
    return None


def _agent() -> Job | None:
    """torchrun's own store, which is there before the group and outlives every rank."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    client = getattr(sys.modules.get("torch.distributed"), "TCPStore", None)
    rank, world, port = _number("RANK"), _number("WORLD_SIZE") or 1, _number("MASTER_PORT")
    if client is None or rank is None or world < 2 or _spawn_index() is not None:
        return None
    host = os.environ["MASTER_ADDR"]
    return Job(rank, world, lambda: _connect(client, host, port))


def _of_group(distributed: Any) -> Job:
    store = distributed.distributed_c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store

    def connect() -> Any:
        if isinstance(store, distributed.TCPStore):
            return _connect(distributed.TCPStore, store.host, store.port)
        return store  # a file, whose users take turns

    return Job(distributed.get_rank(), distributed.get_world_size(), connect)


def _connect(client: Any, host: str, port: int | None) -> Any:
    """A plain socket goes first. Where nobody listens, torch tries for a minute, and loudly."""
    socket.create_connection((host, port or 0), _TIMEOUT.total_seconds()).close()
    return client(host, port, is_master=False, timeout=_TIMEOUT)


def _spawn_index() -> int | None:
    """`torch.multiprocessing.spawn` sets no variable, but passes the index to its wrapper."""
    multiprocessing = sys.modules.get("multiprocessing")
    process = multiprocessing and multiprocessing.current_process()
    if (
        getattr(getattr(process, "_target", None), "__module__", "")
        != "torch.multiprocessing.spawn"
    ):
        return None
    return next((each for each in getattr(process, "_args", ()) if type(each) is int), None)


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None
