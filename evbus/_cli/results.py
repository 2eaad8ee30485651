"""Which names are a run's results, and which run has the best one."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Final

from evbus._cli import choosing, families
from evbus._core import text
from evbus._rundir.many import Entry
from evbus._subscribers.prominence import is_loss, names_an_evaluation
from evbus._values import best

# Words of names that count or time something, such as `eval/runtime`. Those are no results.
_AMOUNT: Final = re.compile(
    r"(run)?time|(second|step|epoch|episode|token|sample)s?|n|num|size|len(gth)?|lr"
)


def key_results(names: list[str]) -> list[str]:
    """The losses and scores, with those of evaluation first. Without any, all logged names."""
    singles, found = families.split(choosing.logged(names))
    results = [name for name in singles if best.direction(name)]
    if not results:
        return singles + families.members(found)
    results.sort(key=lambda name: not names_an_evaluation(name))
    if not names_an_evaluation(results[0]):
        results.sort(key=is_loss)  # a reward or an FID says more than a training loss
        # The real result may be an evaluation's value whose name is no known loss or score.
        others = [*(next(iter(family.members)) for family in found), *singles]
        if candidate := next(filter(_may_be_result, others), None):
            results.insert(1, candidate)
    return results


def _may_be_result(name: str) -> bool:
    is_amount = any(map(_AMOUNT.fullmatch, text.words(name)))
    return names_an_evaluation(name) and not is_amount


def results_to_compare(names: list[str], runs: list[Entry], most: int) -> list[str]:
    """The first few key results. One run with names of its own must not take every place."""
    run_counts = Counter(name for run in runs for name in run.summaries)
    results = key_results(sorted(names, key=run_counts.__getitem__, reverse=True))
    commonest = max(results, key=run_counts.__getitem__, default="")
    return [*results[: most - 1], commonest] if commonest in results[most:] else results[:most]


def best_value(name: str, values: Iterable[float]) -> float | None:
    """The best finite value, if the name tells which way is better."""
    finite = list(filter(math.isfinite, values))
    if not finite or not (way := best.direction(name)):
        return None
    return min(finite) if way == "min" else max(finite)


def best_run(name: str, runs: Sequence[Entry]) -> tuple[int, float, int] | None:
    """The best value at any step of any run, as the index of that run, the value and its step."""
    reached = [(index, *point) for index, run in enumerate(runs) if (point := run.best(name))]
    pick = min if best.direction(name) == "min" else max
    return pick(reached, key=lambda each: each[1], default=None)
