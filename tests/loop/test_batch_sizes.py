"""The size of a batch, for what collate functions really give: the right one, or one warning."""

import collections
import dataclasses
import io
import types

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate
from tqdm import tqdm

import evbus

CLIPS = [torch.zeros(frames, 6) for frames in (7, 5, 9, 8, 10, 11, 12, 13, 14)]
SIZES = [4, 4, 1]
Pair = collections.namedtuple("Pair", "x y")
Fields = dataclasses.make_dataclass("Fields", ["x", "y"])


def labels(clips):
    return torch.zeros(len(clips), dtype=torch.long)


def padded(clips):
    return pad_sequence(clips, batch_first=True)


def images(clips):
    return [torch.zeros(3, len(clip), 2 * len(clip)) for clip in clips]


def targets(clips):
    return [{"boxes": torch.zeros(len(clip), 4)} for clip in clips]


# Each of these shows its size by itself.
CLEAR = {
    "stacked": lambda c: (padded(c), labels(c)),
    "list of two alike": lambda c: [padded(c), padded(c)],
    "namedtuple": lambda c: Pair(padded(c), padded(c)),
    "dataclass": lambda c: Fields(padded(c), labels(c)),
    "unstacked": list,
    "unstacked arrays": lambda c: [clip.numpy() for clip in c],
    "unstacked in a dict": lambda c: {"audio": list(c), "text": ["a"] * len(c)},
    "pairs": lambda c: [(clip, 0) for clip in c],
    "dicts": lambda c: [{"image": image, "id": 1} for image in images(c)],
    "detection": lambda c: (tuple(images(c)), tuple(targets(c))),
    "views": lambda c: [[padded(c)] * 6, labels(c)],
    "texts": lambda c: ["text"] * len(c),
    "token lists": lambda c: {"ids": [[0] * len(clip) for clip in c]},
    "with a shape": lambda c: {"shape": (224, 224), "x": padded(c)},
    "packed": lambda c: pack_sequence(c, enforce_sorted=False),
    "jagged": lambda c: torch.nested.nested_tensor(c, layout=torch.jagged),
    "padding-free": lambda c: {"ids": torch.cat(c)[None], "cu_seqlens": torch.zeros(len(c) + 1)},
    "graphs": lambda c: types.SimpleNamespace(x=torch.cat(c), num_graphs=len(c)),
    "graphs in a tuple": lambda c: (torch.cat(c), types.SimpleNamespace(batch_size=len(c))),
    "fairseq": lambda c: {"tokens": pad_sequence(c), "nsentences": len(c)},
}
# These need the loader.
UNCLEAR = {
    "time first": lambda c: (pad_sequence(c), labels(c)),
    "time first and fixed": lambda c: (torch.zeros(20, len(c)), labels(c)),
    "concatenated": lambda c: {"points": torch.cat(c), "labels": labels(c)},
    "unstacked images": images,
    "unstacked and equal": lambda c: [torch.zeros(20, 6) for _ in c],
    "equal in a dict": lambda c: {"x": [torch.zeros(20, 6) for _ in c]},
    "tuple of samples": tuple,
    "tuple of texts": lambda c: ("text",) * len(c),
    "own class": lambda c: types.SimpleNamespace(x=padded(c)),
}
ALL = {**CLEAR, **UNCLEAR}


def each(collates):
    return pytest.mark.parametrize("collate", collates.values(), ids=collates)


def loader(collate, **arguments):
    return DataLoader(CLIPS, batch_size=4, collate_fn=collate, **arguments)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(CLIPS)


def sizes(run, source, **arguments):
    found = []
    run.on(evbus.BatchEnd)(lambda event: found.append(event.size))
    for _ in run.steps(source, split="val", **arguments):
        run.log({"loss": 1.0})
    run.flush()
    return found


def warns_once(run, source):
    with pytest.warns(RuntimeWarning, match="'val' batch is not certain.*size=") as caught:
        found = sizes(run, source)
    assert [each.filename for each in caught] == [__file__]
    return found


@each(ALL)
def test_a_loader_gives_the_size_of_any_batch(run, collate):
    assert sizes(run, loader(collate)) == SIZES


@each({name: ALL[name] for name in ALL if name != "own class"})
def test_a_loader_over_a_stream_shows_where_the_size_is(run, collate):
    assert sizes(run, DataLoader(Stream(), batch_size=4, collate_fn=collate)) == SIZES


@each(CLEAR)
def test_most_batches_need_no_loader(run, collate):
    assert sizes(run, (batch for batch in loader(collate))) == SIZES


@each(ALL)
@pytest.mark.parametrize(
    "wrap",
    [iter, enumerate, lambda loader: tqdm(zip(range(9), loader, strict=False), file=io.StringIO())],
    ids=["iter", "enumerate", "zip in a bar"],
)
def test_a_loader_is_found_inside_the_usual_wrappers(run, collate, wrap):
    assert sizes(run, wrap(loader(collate))) == SIZES


def test_inputs_and_labels_are_not_taken_for_a_loaders_two_samples(run):
    def collate(clips):  # it drops the bad ones
        kept = [clip for clip in clips if len(clip) != 5]
        return padded(kept), labels(kept)

    warns_once(run, DataLoader(CLIPS[:6], batch_size=2, collate_fn=collate))


def test_one_loader_does_not_speak_for_what_it_is_zipped_with(run):
    batches = [(torch.zeros(size, 6), torch.zeros(size)) for size in SIZES]
    assert warns_once(run, zip(batches, DataLoader(["a", "b", "c"]), strict=True)) == SIZES


@each(CLEAR)
def test_enumerate_changes_no_size(run, collate):
    assert sizes(run, enumerate(list(loader(collate)))) == SIZES


@each({name: CLEAR[name] for name in ("stacked", "detection", "dicts")})
def test_zipped_loaders_are_not_taken_for_two_samples(run, collate):
    assert sizes(run, zip(loader(collate), loader(collate), strict=True)) == SIZES


def test_numbered_pairs_of_unequal_batches_have_the_first_ones_size_and_warn(run):
    unlabeled = [[torch.zeros(7 * size, 6), torch.zeros(7 * size)] for size in SIZES]
    labeled = list(loader(lambda clips: [padded(clips), labels(clips)]))
    assert warns_once(run, enumerate(zip(labeled, unlabeled, strict=True))) == SIZES


@each(UNCLEAR)
def test_the_others_warn_once(run, collate):
    warns_once(run, list(loader(collate)) * 2)


@each({name: CLEAR[name] for name in ("stacked", "unstacked", "graphs", "list of two alike")})
def test_sizes_that_change_at_every_batch(run, collate):
    counts = [3, 1, 2, 5, 2, 2, 9, 1]
    batches = DataLoader(CLIPS, batch_sampler=[range(n) for n in counts], collate_fn=collate)
    assert sizes(run, batches) == counts


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (loader(pad_sequence), SIZES),
        (loader(lambda _: object()), SIZES),
        (loader(list, drop_last=True), [4, 4]),
        (loader(list, sampler=range(6)), [4, 2]),
        (
            DataLoader(CLIPS, batch_sampler=BatchSampler(range(9), 4, False), collate_fn=tuple),
            SIZES,
        ),
        (tqdm(loader(images), file=io.StringIO(), disable=True), SIZES),
        (loader(lambda c: padded([clip for clip in c if len(clip) != 11])), [4, 3, 1]),
        (DataLoader(np.zeros((9, 4)), batch_size=4), SIZES),
        (DataLoader(Stream(), 6, collate_fn=lambda c: default_collate([x[0] for x in c])), [6, 3]),
    ],
    ids=lambda case: str(case) if isinstance(case, list) else type(case).__name__,
)
def test_what_the_loader_knows(run, source, expected):
    assert sizes(run, source) == expected


def test_a_batch_that_contradicts_its_loader_warns(run):
    assert warns_once(run, loader(torch.cat)) == SIZES


class Subclass(DataLoader):
    """As MONAI's and PyTorch Geometric's loaders are."""


@pytest.mark.parametrize("kind", [DataLoader, Subclass])
@pytest.mark.parametrize("channels", [1, 2])
def test_as_many_crops_of_each_sample_need_no_warning(run, kind, channels):
    def crops(clips):
        return {"image": torch.zeros(3 * len(clips), channels, 5)}

    assert sizes(run, kind(CLIPS, batch_size=4, collate_fn=crops)) == SIZES


def test_a_loaders_subclass_knows_its_last_batch_unless_it_iterates_itself(run):
    class Own(DataLoader):
        def __iter__(self):
            return super().__iter__()

    assert sizes(run, Subclass(CLIPS, batch_size=4, collate_fn=lambda _: object())) == SIZES
    run.step = 1
    warns_once(run, Own(CLIPS, batch_size=4, collate_fn=lambda _: object()))


def test_a_subclass_that_makes_a_batch_of_each_index_warns(run):
    def events(indexes):
        return types.SimpleNamespace(times=torch.zeros(SIZES[indexes[0]]))

    warns_once(run, Subclass(range(3), collate_fn=events))


def test_a_last_batch_of_one_pair_is_not_silently_taken_for_two(run):
    warns_once(run, DataLoader(range(10), 4, collate_fn=lambda c: torch.zeros(len(c) // 2, 6)))


def test_a_graph_batch_that_does_not_say_its_size_warns(run):
    warns_once(run, [types.SimpleNamespace(_store={"x": torch.zeros(size, 6)}) for size in SIZES])


def test_a_batch_that_the_dataset_made_keeps_its_size(run):
    batches = [torch.zeros(5, 2), torch.zeros(3, 2)]
    assert warns_once(run, DataLoader(batches, collate_fn=lambda one: one[0])) == [5, 3]


def test_an_opaque_batch_from_a_stream_may_be_short(run):
    warns_once(run, DataLoader(Stream(), batch_size=4, collate_fn=lambda _: object()))


def flattened(clips):
    """As transformers' `DataCollatorWithFlattening` makes it."""
    positions = torch.cat([torch.arange(len(clip)) for clip in clips])
    return {"input_ids": torch.cat(clips)[None], "position_ids": positions[None]}


@pytest.mark.parametrize(("dataset", "expected"), [(CLIPS[:7], [4, 3]), (Stream(), SIZES)])
def test_a_packed_row_counts_the_samples_that_the_loader_joined(run, dataset, expected):
    assert sizes(run, DataLoader(dataset, batch_size=4, collate_fn=flattened)) == expected


def test_positions_that_all_rows_share_make_no_packed_row(run):
    source = loader(lambda clips: {"x": padded(clips), "position_ids": torch.arange(9)[None]})
    assert sizes(run, source) == SIZES


def test_a_packed_row_on_a_device_is_not_read(run):
    def on_device(clips):
        return {key: tensor.to("meta") for key, tensor in flattened(clips).items()}

    assert sizes(run, loader(on_device)) == SIZES
    run.step = 1
    assert warns_once(run, DataLoader(Stream(), batch_size=4, collate_fn=on_device)) == [4, 4, 4]


@pytest.mark.parametrize(
    "source",
    [
        DataLoader(CLIPS, batch_sampler=[range(4), range(2)], collate_fn=flattened),
        list(loader(flattened)),
        [{**batch, "attention_mask": None} for batch in loader(flattened)],
        DataLoader(Stream(), batch_size=4, collate_fn=torch.cat),
    ],
    ids=["sampler", "list", "empty mask", "concatenated"],
)
def test_samples_that_are_joined_into_one_tensor_warn(run, source):
    warns_once(run, source)


@pytest.mark.parametrize(
    "source",
    [
        DataLoader(Stream(), batch_size=1, collate_fn=flattened),
        [{**flattened([clip]), "attention_mask": torch.ones(1, len(clip))} for clip in CLIPS],
        [flattened([clip]) for clip in CLIPS],
    ],
    ids=["by its loader", "by its mask", "by its positions"],
)
def test_a_single_sequence_is_not_taken_for_a_packed_row(run, source):
    assert sizes(run, source) == [1] * len(CLIPS)


def test_batches_of_several_layouts_in_one_loop(run):
    batches = [{"a": torch.zeros(2)}, {"b": torch.zeros(3)}, None, (torch.zeros(4), 1), {"a": 1}]
    assert sizes(run, batches) == [2, 3, None, 4, None]


@pytest.mark.parametrize("kind", [dict, collections.UserDict, lambda x: (x, None)])
def test_a_batch_with_nothing_left_in_it_hides_no_later_size(run, kind):
    assert sizes(run, [kind(x=None), kind(x=torch.zeros(3))]) == [None, 3]


def test_a_batch_size_over_all_ranks_is_not_taken_for_the_features(run):
    class Shard(list):
        batch_size = 8

    assert sizes(run, Shard((torch.zeros(n, 8), torch.zeros(n)) for n in (4, 1))) == [4, 1]


def test_what_is_no_batch_has_no_size(run):
    class Hostile:
        def __getattr__(self, name):
            raise RuntimeError(name)

    circular = {}
    circular.update(dict.fromkeys(range(40), circular))
    assert sizes(run, [0, "text", (1, 2.5), {"lr": 0.1}, Hostile(), circular]) == [None] * 6


DOUBTFUL = list(loader(UNCLEAR["concatenated"]))
BOXES = [(torch.zeros(4, 3), torch.zeros(count, 6)) for count in (7, 5, 9)]


def test_no_warning_where_the_weight_does_not_matter(run):
    sizes(run, DOUBTFUL[:1] * 3)
    for _ in run.steps(BOXES):  # each batch is a point of its own, and all weigh the same
        run.log({"loss": 1.0})
    for _ in run.steps(DOUBTFUL):
        run.log({"loss": 1.0}, n=2)
        run.log({"worst": 1.0}, reduce="max")
        run.count({"points": 5})
    assert sizes(run, DOUBTFUL, size=lambda batch: len(batch["labels"])) == SIZES


@pytest.mark.parametrize("accumulate", [1, 3], ids=["windows and rates", "accumulation"])
def test_the_weight_matters_in_training_too(run, accumulate):
    def train():
        for _ in run.steps(DOUBTFUL, accumulate=accumulate):
            run.log({"loss": 1.0})

    with pytest.warns(RuntimeWarning, match="lengths 14, 1.*size=|lengths 46, 4.*size="):
        train()


def test_it_matters_in_the_result_of_training(run):
    batches = run.steps(BOXES)
    for _ in batches:
        run.log({"loss": 1.0})
    with pytest.warns(RuntimeWarning, match="size="):
        batches.result()
