"""What a name says about how to show it: how far to the front, and whether a mean makes sense."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Final

from evbus._core import text
from evbus._values import best
from evbus._values.names import MAX_NAMES
from evbus._values.points import Column

HIDDEN_PREFIXES: Final = ("layers/", "system/gpu/")  # shown only to a sink that asks for them

_LARGE_FAMILY: Final = 9  # names
_SCHEDULED: Final = re.compile(
    r"(time)?steps?|epochs?|it|iters?|iterations?|updates?|idx|index|seen|consumed|total|elapsed"
    r"|lrs?|learning|momentum|betas?|decay|wd|scaler?|temperature|eps|epsilon|coeff?|schedule"
)
_EVALUATION: Final = re.compile(
    r"(val|valid|test|eval)(set|loss|acc)?|evals|(valid|evalu)at(e|ing|ion)|testing"
)
_WHOLE: Final = ("loss", "train_loss", "loss/train", "total_loss", "loss/total")
_MEASUREMENTS: Final = frozenset({"norm", "per", "ms", "time"})  # as in `grad_norm_total`


def is_loss(name: str) -> bool:
    return "loss" in name.lower() and best.direction(name) == "min"


def is_score(name: str) -> bool:
    return is_result(name) and not is_loss(name)


def is_evaluation(column: Column) -> bool:
    """By its pass, its split or its name."""
    return column.is_evaluation or names_an_evaluation(column.series.name)


def is_training_loss(column: Column) -> bool:
    return is_loss(column.series.name) and not is_evaluation(column)


def main_loss(names: Iterable[str]) -> str | None:
    """The whole loss of training, or else the first. A part of it may be NaN by design."""

    def place(name: str) -> tuple[bool, ...]:
        short = name.lower().removeprefix("train/")
        signs = short in _WHOLE, is_whole_loss(name), short.endswith("/loss")
        return not names_an_evaluation(name), *signs

    return max(filter(is_loss, names), key=place, default=None)


def is_whole_loss(loss: str) -> bool:
    return loss.lower().removeprefix("train/") in _WHOLE or "total" in text.words(loss)


def is_result(name: str) -> bool:
    """Whether it measures how good the model is."""
    return best.direction(name) is not None


@lru_cache(maxsize=MAX_NAMES)
def is_scheduled(name: str) -> bool:
    """Whether it is named as a counter or a schedule is."""
    words = text.words(name)
    is_measured = is_result(name) or not _MEASUREMENTS.isdisjoint(words)
    return not is_measured and any(map(_SCHEDULED.fullmatch, words))


@lru_cache(maxsize=MAX_NAMES)
def names_an_evaluation(name: str) -> bool:
    """As `val_acc` and `Accuracy/test` do, in a script that logs once an epoch."""
    return not name.startswith("train/") and any(map(_EVALUATION.fullmatch, text.words(name)))


def names_training(name: str) -> bool:
    """As `train/loss`, `train_loss` and `Loss/train` do."""
    return "train" in text.words(name) and not names_an_evaluation(name)


@lru_cache(maxsize=8)
def ordered(names: tuple[str, ...], evaluations: frozenset[str]) -> list[str]:
    """Losses, results and evaluations before the rest, and large families last. Else as given."""
    sizes = Counter(map(_family, names))

    def place(name: str) -> tuple[bool, ...]:
        is_evaluation = name in evaluations or names_an_evaluation(name)
        return (
            name.startswith(HIDDEN_PREFIXES),
            sizes[_family(name)] >= _LARGE_FAMILY,
            not is_loss(name),
            not is_result(name),
            not is_evaluation or is_loss(name),
        )

    return sorted(names, key=place)


def _family(name: str) -> str:
    """Such names as `val/acc/cat` and `val/acc/dog`, or `train/norm_1` and `train/norm_2`."""
    return name.rpartition("/")[0] + "/" if name.count("/") > 1 else re.sub(r"\d+", "0", name)
