"""Whether a name's best value is its lowest or its highest."""

from __future__ import annotations

import re
from typing import Final, Literal

_LOWEST: Final = re.compile(r".*loss(es)?|err(or)?|ppl|perplexity|nll|bp[bc]|r?mse|mae|[wc]er|fid")
_HIGHEST: Final = re.compile(
    r"acc(uracy)?|top|f|precision|recall|au(ro|pr)?c|m?ap|m?iou|dice|psnr|ssim|bleu|rouge.?"
    r"|reward|return"
)
_NO_RESULT: Final = frozenset({"scale", "weight", "coef", "std", "norm"})  # as in `loss_scale`
_MEASURED: Final = ("time/", "rate/", "span/", "device/", "system/", "layers/")


def direction(name: str) -> Literal["min", "max"] | None:
    """By the words in the name. None where they don't tell, as for a learning rate."""
    words = re.findall("[a-z]+", name.lower())
    if name.startswith(_MEASURED) or not _NO_RESULT.isdisjoint(words):
        return None
    if any(map(_LOWEST.fullmatch, words)):  # first, for `top1_error` and `reward_loss`
        return "min"
    return "max" if any(map(_HIGHEST.fullmatch, words)) else None
