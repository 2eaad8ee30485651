"""TensorBoard's event-file format.

A record is its payload's length, a checksum of that, the payload (an `Event` protobuf), and a
checksum of that. Scalars have an encoder of their own. Everything else is rare, and goes
through TensorBoard's own classes.
"""

from __future__ import annotations

import contextlib
import functools
import io
import math
import struct
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Final

import orjson
from google_crc32c import value as crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from evbus.sinks._config import flatten

FRAME: Final = 12  # the bytes before a payload
CRC: Final = 4
HPARAMS: Final = "_hparams_/session_start_info"


def masked_crc(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.lru_cache(maxsize=1024)
def length_crc(length: int) -> int:
    return masked_crc(crc32c(struct.pack("<Q", length)))


def framed(event: Any) -> bytes:
    payload: bytes = event.SerializeToString()
    head = struct.pack("<QI", len(payload), length_crc(len(payload)))
    return head + payload + struct.pack("<I", masked_crc(crc32c(payload)))


def read(path: Path, start: int = 0, end: float = math.inf) -> Iterator[tuple[int, int, Any]]:
    """Each event with its bounds, up to any damage, where TensorBoard stops too."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(start)
        yield from _read(file, start, end)


def parse(records: bytes | bytearray) -> list[Any]:
    return [event for _, _, event in _read(io.BytesIO(records), 0, len(records))]


def _read(file: IO[bytes], start: int, end: float) -> Iterator[tuple[int, int, Any]]:
    while start < end and len(head := file.read(FRAME)) == FRAME:
        length, crc = struct.unpack("<QI", head)
        if crc != length_crc(length):
            return
        payload = file.read(length)
        if file.read(CRC) != struct.pack("<I", masked_crc(crc32c(payload))):
            return
        yield start, (start := start + FRAME + length + CRC), Event.FromString(payload)


def file_header() -> Any:
    return Event(wall_time=time.time(), file_version="brain.Event:2")


def start_marker(step: int) -> Any:
    """Makes the Python readers forget all earlier points from `step` on."""
    return Event(wall_time=time.time(), step=step, session_log=SessionLog(status=SessionLog.START))


def is_start_marker(event: Any) -> bool:
    return bool(event.HasField("session_log") and event.session_log.status == SessionLog.START)


def eraser(step: int, tags: Iterable[str]) -> Any:
    """Makes the Rust reader forget these tags from `step` on, with values that no reader shows."""
    values = [Summary.Value(tag=tag, obsolete_old_style_histogram=b"") for tag in tags]
    return with_values(Event(wall_time=time.time(), step=step), values)


def with_values(event: Any, values: Iterable[Any]) -> Any:
    return Event(wall_time=event.wall_time, step=event.step, summary=Summary(value=values))


def has_values(event: Any) -> bool:
    values = event.summary.value
    return bool(values) and not values[0].HasField("obsolete_old_style_histogram")


def is_scalar(event: Any) -> bool:
    return bool(event.summary.value[0].HasField("simple_value"))


def kind_of(value: Any) -> str:
    """Which dashboard shows a summary's value."""
    field = str(value.WhichOneof("value"))
    named = {"simple_value": "scalar", "histo": "histogram"}
    return str(value.metadata.plugin_data.plugin_name or named.get(field, field))


def hyperparameters(config: Mapping[str, Any]) -> Any:
    data = HParamsPluginData(version=0)
    data.session_start_info.start_time_secs = time.time()
    for name, value in flatten(config):
        entry = data.session_start_info.hparams[name]
        if isinstance(value, bool):
            entry.bool_value = value
        elif isinstance(value, (int, float)):
            entry.number_value = value
        else:
            entry.string_value = value if isinstance(value, str) else orjson.dumps(value).decode()
    summary = Summary()
    value = summary.value.add(tag=HPARAMS)
    value.metadata.plugin_data.plugin_name = "hparams"
    value.metadata.plugin_data.content = data.SerializeToString()
    value.tensor.dtype = 1  # the plugin expects an empty float tensor
    value.tensor.tensor_shape.dim.add(size=0)
    return Event(wall_time=time.time(), step=-1, summary=summary)  # where no marker drops it
