"""What the numbers of transformers' `Trainer` are called here, and how large its batches are."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Final

_SPLITS: Final = ("eval", "val", "test")
_SPEED: Final = "_steps_per_second"
POSITION_KEYS: Final = ("epoch", "num_input_tokens_seen")  # the trainer adds them to every log
POSITION_NAMES: Final = tuple(f"train/{key}" for key in POSITION_KEYS)


def training_names(logs: Mapping[str, Any], *, is_training: bool) -> dict[str, Any]:
    """A log's values by their full names.

    The closing log goes under `summary/`: its `train_loss` is the mean of the whole training, and
    must stay off the curve.
    """
    is_summary = "train_loss" in logs and "train_runtime" in logs and "loss" not in logs
    named = {}
    for key, value in logs.items():
        if key in POSITION_KEYS and (is_summary or not is_training):
            continue
        head, _, rest = str(key).partition("_")
        if rest and head in _SPLITS:
            named[f"{head}/{rest}"] = value
        elif str(key).startswith(tuple(f"{split}/" for split in _SPLITS)):
            named[key] = value
        else:
            name = str(key).removeprefix("train_").removeprefix("train/")
            named[f"{'summary' if is_summary else 'train'}/{name}"] = value
    return named


def is_evaluation(logs: Mapping[str, Any]) -> bool:
    return any(each != "train" and f"{each}_runtime" in logs for each in _speed_prefixes(logs))


def _speed_prefixes(logs: Mapping[str, Any]) -> list[str]:
    """The trainer adds `<prefix>_steps_per_second` to each evaluation's results."""
    return [key.removesuffix(_SPEED) for key in map(str, logs) if key.endswith(_SPEED)]


def evaluation_names(metrics: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The split, and the full names. No hook is told the `metric_key_prefix`, but a key has it."""
    prefixes = _speed_prefixes(metrics)
    prefix = prefixes[-1] if prefixes else "eval"
    split, _, dataset = prefix.partition("_")
    if split not in _SPLITS:
        split, dataset = "eval", prefix
    folder = f"{split}/{dataset}" if dataset else split
    named = {}
    for key, value in metrics.items():
        if key not in POSITION_KEYS:
            # TRL's own keys lack the dataset's name, and still belong to the dataset, unless the
            # same key is also there with that name.
            name = str(key).removeprefix(f"{prefix}_").removeprefix(f"{split}_")
            is_of_dataset = str(key).startswith(f"{prefix}_") or f"{prefix}_{name}" not in metrics
            named[f"{folder if is_of_dataset else split}/{name}"] = value
    return split, named


def step_of_weights(args: Any, state: Any) -> int | None:
    """The step of the model's weights as training ends, which may be the best checkpoint's."""
    if not (args.load_best_model_at_end and state.best_model_checkpoint):
        return int(state.global_step)
    found = re.search(r"checkpoint-(\d+)\W*$", str(state.best_model_checkpoint))
    return int(found[1]) if found else None


def used_batch_size(loader: Any, stated: int | None) -> int | None:
    """One process's batch size. After a resume, the `stated` one is the earlier training's."""
    size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return size if isinstance(size, int) else stated


def batch_sizes(
    loader: Any, default: int | None, world: int, parts: int
) -> tuple[float | None, int]:
    """A rank's share of a batch, and the samples that an epoch's last batch lacks.

    No hook sees a batch. Ranks that split one model share their samples, hence the fraction.
    """
    sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(sampler, "batch_sampler", sampler)  # inside Accelerate's
    stated = getattr(sampler, "batch_size", None) or getattr(sampler, "effective_batch_size", None)
    if sampler is not None and not stated:  # as with a token budget
        return None, 0
    total = getattr(loader, "total_batch_size", None)
    size = total / world / parts if total else default
    if world > 1 or not size:  # Accelerate pads the last batches to full size
        return size, 0
    try:
        lacking = len(loader) * int(size) - len(loader.dataset)
    except (TypeError, AttributeError):
        return size, 0
    return size, lacking if 0 < lacking < size else 0
