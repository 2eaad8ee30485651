"""How the values of one name combine: within a rank, and between ranks."""

from __future__ import annotations

import itertools
from typing import Final

REDUCERS: Final = ("mean", "sum", "min", "max", "last")
ACROSS: Final = (*REDUCERS, "first")

# What a value is. The program's own values are `logged`. The others are summed over a step or a
# pass, and divided when its row goes out: a `rate` by the step's time, the times by the batches.
ROLES: Final = ("logged", "step_time", "duration", "rate")


class Rule:
    """There is one instance for each combination. Get it from `rule` or `parse`."""

    as_evaluation: Rule

    def __init__(self, reduce: str, across: str, role: str, is_evaluation: bool, code: int) -> None:
        self.reduce = reduce
        self.across = across  # one of ACROSS, or "norm" for the parts of a DTensor's 2-norm
        self.role = role
        self.is_evaluation = is_evaluation  # the value is from a pass, or for another split
        self.code = code  # its index in ALL, by which ranks name it to each other
        # As indexes in ACROSS, which compiled code compares far more cheaply than strings.
        self.reducer = ACROSS.index(reduce)
        self.across_reducer = ACROSS.index("sum" if across == "norm" else across)
        self.is_logged = role == "logged"
        self.is_rate = role == "rate"
        self.is_mean = reduce == "mean"


_RULES: Final = {
    key: Rule(*key, code)
    for code, key in enumerate(itertools.product(REDUCERS, (*ACROSS, "norm"), ROLES, (False, True)))
}
ALL: Final = tuple(_RULES.values())


def rule(reduce: str, across: str, role: str = "logged", is_evaluation: bool = False) -> Rule:
    return _RULES[reduce, across, role, is_evaluation]


for _each in ALL:
    _each.as_evaluation = rule(_each.reduce, _each.across, _each.role, True)

# Between ranks, the longest time counts.
STEP_TIME: Final = rule("mean", "max", "step_time")  # of a training step
DURATION: Final = rule("mean", "max", "duration")

_PARSED: Final[dict[object, dict[object, Rule]]] = {
    reduce: {across: rule(reduce, across or reduce) for across in (None, *ACROSS)}
    for reduce in REDUCERS
}


def parse(reduce: object, across: object) -> Rule:
    """The rule for the arguments of `log`."""
    try:
        return _PARSED[reduce][across]
    except (KeyError, TypeError):
        is_known = isinstance(reduce, str) and reduce in REDUCERS
        wrong = f"across={across!r}" if is_known else f"reduce={reduce!r}"
        choices = ", ".join(map(repr, ACROSS if is_known else REDUCERS))
        raise ValueError(f"{wrong} is not a rule; use one of {choices}") from None
