"""Whether a name's best value is its lowest or its highest."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Final, Literal, NamedTuple

from evbus._core import text
from evbus._values.names import MAX_NAMES

_LOWEST: Final = re.compile(
    r".*loss(es)?|err(or)?|ppl|perplexity|nll|bp[bc]|r?mse|map?e|[wcte]er|fid|lpips|ece"
)
_HIGHEST: Final = re.compile(
    r"acc(uracy|uracies)?|top|f|precision|recall|au(ro|pr)?c|m?ap|m?iou|dice|psnr|ssim|ndcg|mrr"
    r"|(sacre)?bleu|rouge(.|lsum)?|chrf|meteor|bertscore|spearmanr?|pearsonr?|matthews|mcc"
    r"|cider|pesq|reward|return"
)
# These outweigh an earlier word, as in `losses/explained_variance`. But `loss_f1` is a loss.
_ENDS_IN_A_SCORE: Final = re.compile(
    r"(.*[^a-z])?(accuracy|explained_variance|negative_mse)"
    r"|(.*[^a-z])?neg_((root_)?(mean|median|max)_\w*error|log_loss)"  # scikit-learn's
    r"|(?!.*loss)(.*[^a-z])?(precision|recall|auc|f1|exact_match|em|r2(_?score)?"
    r"|(success|win)_rate|pass@\d+)"
)
_SPLIT_AT_END: Final = re.compile(r"[/_](train|val|valid|validation|dev|test|eval)$")
_NO_RESULT: Final = frozenset({"scale", "weight", "coef", "std", "norm"})  # as in `loss_scale`
_KIND_OF_LOSS: Final = re.compile(r"(?<![^/])[a-z]+_loss$")  # but `scale_loss` is a loss
# What reinforcement learning keeps beside its losses.
_NO_LOSS: Final = re.compile(r"losses/(\w+_values|entropy|(old_)?approx_kl|clipfrac|alpha)$")
# Alone it is a GAN's generator loss, but in `gloss_acc` it is a word of sign language.
_GLOSS: Final = re.compile(r"(?<![a-z])gloss(es)?(?![a-z])", re.IGNORECASE)
_MEASURED: Final = ("time/", "rate/", "span/", "device/", "system/", "layers/")


@lru_cache(maxsize=MAX_NAMES)
def direction(name: str) -> Literal["min", "max"] | None:
    """By the words in the name. None where they don't tell, as for a learning rate."""
    if _GLOSS.search(name) and (way := direction(_GLOSS.sub("", name))):
        return way
    words = re.findall("[a-z]+", name.lower())
    about = re.findall("[a-z]+", _KIND_OF_LOSS.sub("", name.lower()))
    if name.startswith(_MEASURED) or not _NO_RESULT.isdisjoint(about) or _NO_LOSS.search(name):
        return None
    if _ENDS_IN_A_SCORE.fullmatch(_SPLIT_AT_END.sub("", name.lower())):
        return "max"
    for part in re.findall("[A-Za-z0-9]+", name):  # in `BinaryF1Score`, the last word tells
        words += text.words(part.removesuffix("Score"))[-1:]
    if any(map(_LOWEST.fullmatch, words)):  # first, for `top1_error` and `reward_loss`
        return "min"
    return "max" if any(map(_HIGHEST.fullmatch, words)) else None


class Summary(NamedTuple):
    """`min` and `max` are of the finite values, each at its first step, or None without any."""

    last: float
    last_step: int
    min: float | None
    min_step: int | None
    max: float | None
    max_step: int | None

    def best(self, name: str) -> tuple[float, int] | None:
        """The value and its step, if the name tells which way is better."""
        way = direction(name)
        value, step = (self.min, self.min_step) if way == "min" else (self.max, self.max_step)
        return None if way is None or value is None or step is None else (value, step)

    def points(self) -> list[tuple[int, float]]:
        """A shortest series that has this summary."""
        found = {self.min_step: self.min, self.max_step: self.max, self.last_step: self.last}
        return sorted((s, v) for s, v in found.items() if s is not None and v is not None)
