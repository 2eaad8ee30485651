"""Numbers, durations and users' text, as people should read them."""

from __future__ import annotations

import difflib
import math
import os
import re
import traceback
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

_PREFIX_HINT = "names include their split's prefix"
_DURATION = re.compile(r"time/(eta|.+/(data|model|step))|span/.+|device/.+/.+", re.DOTALL)
# Control characters (bar newline and tab), bidirectional overrides and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def printable(text: str) -> str:
    """Spell out whatever a terminal would obey, or UTF-8 cannot hold."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """`printable`, for a name that must not start a line of its own."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def encodable(text: str) -> str:
    """Spell out lone surrogates, which file names bring along and UTF-8 cannot hold."""
    return text.encode("utf-8", "backslashreplace").decode()


def number(value: float) -> str:
    """Four significant digits, so that nothing small reads as zero."""
    if 1_000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return "NaN" if math.isnan(value) else f"{value:.4g}"


def strict(value: float) -> float | str:
    """Strict JSON has no number for NaN and the infinities."""
    if math.isfinite(value):
        return value
    return "Infinity" if value > 0 else "-Infinity" if value < 0 else "NaN"


def is_duration(name: str) -> bool:
    """Whether it is a time that evbus measures. A program's own `time/fps` is not in seconds."""
    return _DURATION.fullmatch(name) is not None


def value_of(name: str, value: float) -> str:
    """A value of that series. The times and memory that evbus measures get their unit."""
    if 0 <= value < math.inf:
        if is_duration(name):
            return duration(value)
        if name.startswith("system/") and name.endswith("_bytes"):
            return memory(value)
    return number(value)


def memory(size: float) -> str:
    """`512 B`, `37.5 MiB` or `1.25 GiB`: the units of `nvidia-smi` and of torch's own errors."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:.3g} TiB"


def percent(part: float, whole: float) -> str:
    """`75%`, or `0.42%`, so that nothing small reads as zero."""
    share = 100 * part / whole if whole > 0 else 0.0
    return f"{share:.0f}%" if share >= 9.95 or share <= 0 else f"{max(share, 0.01):.2g}%"


def duration(seconds: float) -> str:
    """`850 us`, `12.3 ms`, `4.2 s`, `3m 07s`, `2h 05m` or `3d 04h`."""
    if not math.isfinite(seconds):
        return "unknown"
    if 0 < seconds < 0.9995e-6:
        return f"{seconds * 1e9:.3g} ns"
    if 0 < seconds < 0.9995e-3:
        return f"{seconds * 1e6:.3g} us"
    if 0 < seconds < 0.9995:
        return f"{seconds * 1e3:.3g} ms"
    if seconds < 59.95:
        return f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours:02}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {rest:02}s"


def counted(count: int, noun: str) -> str:
    """`1 row`, `1,200 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def pass_at(split: str, step: int) -> str:
    """How a `cut_short` alert names its pass. The command finds stored alerts by these words."""
    return f"the {split!r} pass at step {step}"


def listed(items: Sequence[str], most: int) -> str:
    """`a, b, c`, or `a, b and 7 more`."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def describe(error: BaseException) -> str:
    """An exception on one line, even one whose `__str__` raises."""
    try:
        detail = str(error)
    except Exception:
        detail = ""
    return f"{type(error).__name__}: {detail}" if detail else type(error).__name__


def located(error: BaseException) -> str:
    """`describe`, with the file and line that raised it."""
    frames = traceback.extract_tb(error.__traceback__)
    where = f" ({os.path.basename(frames[-1].filename)}:{frames[-1].lineno})" if frames else ""
    return describe(error) + where


def words(name: str) -> list[str]:
    """In lower case: `train/gradNorm_2` has `train`, `grad` and `norm`."""
    return [word.lower() for word in _WORD.findall(name)]


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether one of the patterns is a part of the name, or a glob for all of it."""
    return any(pattern in name or fnmatchcase(name, pattern) for pattern in patterns)


def suggest(name: object, known: list[str], otherwise: str = _PREFIX_HINT) -> str:
    """The end of an error about a name that is not among `known`: a close one, or `otherwise`."""
    close = [other for other in known if other.endswith(f"/{name}")]
    close = close or difflib.get_close_matches(str(name), known)
    return f"; did you mean {close[0]!r}?" if close else f"; {otherwise}"
