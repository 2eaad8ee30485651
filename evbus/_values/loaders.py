"""What the source of `steps()` knows of its length and its batches. Nothing here iterates it."""

from __future__ import annotations

import itertools
from collections.abc import Sized
from typing import Any, Final

_EXACT_PACKAGES: Final = ("builtins", "collections", "numpy", "torch", "torchdata", "accelerate")
_COUNTERS: Final = (int, type(iter(range(0))), itertools.count)
_ITERATING: Final = ("__iter__", "__len__", "_get_iterator")
_ASKED: Final = "_IterableDataset_len_called"


def length(source: Any) -> int | None:
    if not isinstance(source, Sized):
        return None
    # Once it was asked, a `DataLoader` warns of each batch beyond its dataset's length.
    was_never_asked = getattr(source, _ASKED, 0) is None
    try:
        return len(source)
    except Exception:  # as for an endless dataset, or a loader that must be iterated first
        return None
    finally:
        if was_never_asked and _ASKED in getattr(source, "__dict__", ()):
            setattr(source, _ASKED, None)


def has_exact_length(source: Any) -> bool:
    """True for a list or the like, and for a stock loader that indexes its dataset.

    The length of a stream or of a user's own sampler is often an estimate.
    """
    source = _inside_bar(source)
    if getattr(source, "next_iter_state", None) is not None:  # torchdata's, about to resume
        return False
    if not hasattr(source, "sampler"):
        return _is_stock(source) and hasattr(source, "__getitem__") and not _is_stream(source)
    dataset = getattr(source, "dataset", None)
    samplers = [source.sampler, getattr(source, "batch_sampler", None)]
    samplers.append(getattr(samplers[1], "sampler", None))
    is_stock = _is_stock(source) or _iterates_as_torchs(source)
    return is_stock and all(map(_is_stock, samplers)) and not _is_stream(dataset)


def batching(source: Any) -> tuple[int, int]:
    """The size of a full batch, or 0; and the number of samples to be batched, or -1."""
    source = _inside_bar(source)
    if type(source) in (enumerate, zip):  # only pickling shows what they iterate over
        inner = [each for each in source.__reduce__()[1] if type(each) not in _COUNTERS]
        found = set(map(batching, inner))
        return found.pop() if len(found) == 1 else (0, -1)
    try:
        # The second is that of a `DataLoader`'s iterator.
        batcher = getattr(source, "batch_sampler", getattr(source, "_index_sampler", None))
        size = getattr(source, "batch_size", None) or getattr(batcher, "batch_size", None)
    except Exception:  # a property of the user's own
        return 0, -1
    if type(size) is not int or size < 1:
        return 0, -1
    # accelerate may share out the batches among the ranks afterwards.
    if _package(batcher) != "torch" or _package(source) == "accelerate":
        return size, -1
    sampler = getattr(batcher, "sampler", None)
    is_new_iterator = _package(source) == "torch" and getattr(source, "_num_yielded", None) == 0
    is_exact = _is_stock(sampler) if is_new_iterator else has_exact_length(source)
    may_batch_itself = size == 1 and not _is_stock(source)  # in its collate function
    samples = length(sampler) if is_exact and not may_batch_itself else None
    return size, -1 if samples is None else samples


def is_numbered(source: Any) -> bool:
    return type(_inside_bar(source)) is enumerate


def _inside_bar(source: Any) -> Any:
    return getattr(source, "iterable", source) if _package(source) == "tqdm" else source


def _package(thing: object) -> str:
    return str(type(thing).__module__).partition(".")[0]


def _is_stock(thing: object) -> bool:
    return _package(thing) in _EXACT_PACKAGES


def _iterates_as_torchs(loader: object) -> bool:
    """As a subclass does that only brings its collate function."""
    methods = [getattr(type(loader), name, None) for name in _ITERATING]
    return all(getattr(each, "__module__", "") == "torch.utils.data.dataloader" for each in methods)


def _is_stream(dataset: object) -> bool:
    return any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__)
