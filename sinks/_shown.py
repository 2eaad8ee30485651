"""Putting values into a progress line, the live display and the summary.

The run words these notes for the names that it thinks matter most. Their `data` has all the names,
so that a sink with `names=` can word them again for its own choice. The keys of `data` are:

    numbers     each name's value
    worded      ready-made text, for the names whose number alone would not do
    split       the split whose prefix is left off the names
    head, tail  the text before and after the values
    best        in a summary, the text for each name's best value
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final

from evbus._core import text
from evbus.sinks._base import Note

Data = Mapping[str, Any]

_MOST_CHOSEN: Final = 200
_MOST_BEST: Final = 4
_WIDTH: Final = 80
_JOINER: Final = "\N{NO-BREAK SPACE}"  # keeps a name with its value while wrapping


def checked_patterns(names: object) -> list[str] | None:
    if names is None:
        return None
    if isinstance(names, str):
        return [names]
    patterns: list[Any] = list(names) if isinstance(names, Iterable) else [names]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"names={names!r} is no list of names; pass one, such as ['loss', 'val/*']")
    return patterns


def reworded(note: Note, patterns: Sequence[str] | None) -> str:
    """The note's text, with the values that the patterns choose."""
    if patterns is None or "numbers" not in note.data:
        return note.text
    names = chosen(note.data, patterns)
    if note.kind == "summary":
        return summary(note.data, names, _MOST_CHOSEN, names) + _unmatched(note.data, patterns)
    return line(note.data, names, _MOST_CHOSEN)


def chosen(data: Data, patterns: Sequence[str]) -> list[str]:
    """The names that match a pattern, in the order of the patterns."""
    found = (name for each in patterns for name in data["numbers"] if text.matches(name, [each]))
    return list(dict.fromkeys(found))


def pairs(data: Data, names: Iterable[str]) -> list[tuple[str, str]]:
    """Each name without the prefix of the note's split, and its value as people read it."""
    numbers, worded, prefix = data["numbers"], data["worded"], f"{data['split']}/"
    return [
        (text.one_line(name.removeprefix(prefix)), worded.get(name) or text.number(numbers[name]))
        for name in names
    ]


def line(data: Data, names: Sequence[str], most: int) -> str:
    return "  ".join(filter(None, [data["head"], *_first_values(data, names, most), data["tail"]]))


def _first_values(data: Data, names: Sequence[str], most: int) -> list[str]:
    shown = [f"{name} {value}" for name, value in pairs(data, names[:most])]
    return shown + _more(len(names) - most)


def _more(count: int) -> list[str]:
    return [f"(+{count:,} more)"] if count > 0 else []


def summary(data: Data, names: Sequence[str], most: int, best_of: Iterable[str]) -> str:
    recent = section("recent", _first_values(data, names, most))
    best = [data["best"][name] for name in best_of if name in data["best"]]
    best = best[:_MOST_BEST] + _more(len(best) - _MOST_BEST)
    return "\n".join(filter(None, [data["head"], recent, section("best", best), data["tail"]]))


def section(label: str, items: Iterable[str]) -> str:
    """A part of the summary, or nothing if it has no items."""
    joined = ",  ".join(item.replace(" ", _JOINER) for item in items)
    lines = wrapped(joined, f"  {label:<7}", " " * 9)
    return lines.replace(_JOINER, " ").replace(",  ", ", ")


def wrapped(words: str, first: str, indent: str) -> str:
    return textwrap.fill(
        words,
        _WIDTH,
        initial_indent=first,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _unmatched(data: Data, patterns: Sequence[str]) -> str:
    known = list(data["numbers"])
    return "".join(
        f"\nnames= has {pattern!r}, which matched no value{text.suggest(pattern, known)}"
        for pattern in patterns
        if known and not chosen(data, [pattern])
    )
