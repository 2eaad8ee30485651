"""Names that hold one quantity for many parts of a model, such as each layer's gradient norm."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Final, NamedTuple

_FEWEST: Final = 6  # fewer names, such as `top1` and `top5`, are read one by one
_FEWEST_WATCHED: Final = 2  # in a folder under `layers/`
_WATCHED: Final = re.compile(r"layers/[^/]+/(?=.)", re.DOTALL)
_PARAMETER: Final = re.compile(r"[^/]+\.[^/\d][^/]*\Z")  # `head.weight`, and not `iou_0.5`
_NUMBER: Final = re.compile(r"([0-9]+)")
_SPLITS: Final = ("", "train/", "val/", "test/", "eval/")


class Family(NamedTuple):
    pattern: str  # its title, which `--names` accepts: `layers/grad_norm/*`, `train/block*/norm`
    members: dict[str, str]  # each name, with what tells it from the others: `head.weight`, `3`


def find(names: Iterable[str]) -> list[Family]:
    """The families among `names`. A name is in one at most.

    A family is a folder of `watch`'s series, a folder of names that look like parameters, or names
    that differ only in their numbers. Numbered members are in the order of their numbers. The
    others stay in the order given, which is the model's own if that is how they were logged.
    """
    names = list(names)
    folders: dict[str, list[str]] = defaultdict(list)
    for name in names:
        if (folder := _folder(name)) is not None:
            folders[folder].append(name)
    found = [
        Family(f"{folder}*", {name: name.removeprefix(folder) for name in inside})
        for folder, inside in folders.items()
        if len(inside) >= (_FEWEST_WATCHED if folder.startswith("layers/") else _FEWEST)
    ]
    taken = set(members(found))
    alike: dict[tuple[str, ...], dict[str, list[str]]] = defaultdict(dict)
    for name in names:
        if name not in taken:
            pieces = _NUMBER.split(name)
            alike[tuple(pieces[::2])][name] = pieces[1::2]
    return found + [_numbered(*each) for each in alike.items() if len(each[1]) >= _FEWEST]


def split(names: list[str]) -> tuple[list[str], list[Family]]:
    """The names that are in no family, and the families."""
    found = find(names)
    taken = set(members(found))
    return [name for name in names if name not in taken], found


def members(families: Iterable[Family]) -> list[str]:
    return [name for family in families for name in family.members]


def _folder(name: str) -> str | None:
    """The folder whose family the name may belong to, with its last slash."""
    if watched := _WATCHED.match(name):
        return watched[0]
    folder = name[: name.rfind("/") + 1]
    return folder if folder not in _SPLITS and _PARAMETER.match(name, len(folder)) else None


def _numbered(words: tuple[str, ...], numbers: dict[str, list[str]]) -> Family:
    """The family of names that differ only in their numbers.

    `numbers` has each name's numbers, and `words` the text before, between and after them.
    """
    places = [set(place) for place in zip(*numbers.values(), strict=True)]
    marks = ["*" if len(place) > 1 else min(place) for place in places]
    pattern = "".join(word + mark for word, mark in zip(words, [*marks, ""], strict=True))
    before, after = pattern.index("*"), len(pattern) - pattern.rindex("*") - 1
    # Comparing lengths, then digits, puts numbers of any size in order.
    in_order = sorted(numbers, key=lambda name: [(len(n.lstrip("0")), n) for n in numbers[name]])
    return Family(pattern, {name: name[before : len(name) - after] for name in in_order})
