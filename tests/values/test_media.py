import io
import json
import threading
import wave

import numpy as np
import PIL.Image
import pytest
import torch
from matplotlib.figure import Figure
from tensorboard.backend.event_processing import event_accumulator

import evbus
from evbus import Audio, Histogram, Image, Text
from evbus._bus import dispatcher, worker
from evbus._core.media import weigh
from evbus._subscribers import outlet
from evbus.sinks import TensorBoard, _media
from evbus.testing import CaptureSink
from tests import tensorboard_readers

RGB = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)


def decoded(png):
    return np.asarray(PIL.Image.open(io.BytesIO(png)))


def shown(image):
    return decoded(_media.png(image))


def heard(data):
    with wave.open(io.BytesIO(data)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        return file.getframerate(), samples.reshape(-1, file.getnchannels()).tolist()


def board(directory):
    keep_all = event_accumulator.STORE_EVERYTHING_SIZE_GUIDANCE
    return event_accumulator.EventAccumulator(str(directory / "tensorboard"), keep_all).Reload()


def shade(value):
    return Image(np.full((2, 2), value, np.uint8))


def shades(events, tag):
    return [(e.step, int(decoded(e.encoded_image_string)[0, 0])) for e in events.Images(tag)]


class Gated(CaptureSink):
    """Its first write waits until the gate opens."""

    def __init__(self):
        super().__init__()
        self.entered, self.gate = threading.Event(), threading.Event()

    def write(self, rows):
        self.entered.set()
        assert self.gate.wait(60)
        super().write(rows)


def reach_the_sinks(run):
    run._state.dispatcher.ask(lambda: None).result(60)


def test_every_form_of_an_image_gives_the_same_pixels():
    chw = torch.from_numpy(RGB).permute(2, 0, 1)
    forms = [RGB, RGB / 255, RGB.tolist(), RGB.astype(np.uint16) * 257, PIL.Image.fromarray(RGB)]
    forms += [chw, chw[None], [chw], (chw / 255).requires_grad_(), (chw / 255).half()]
    for form in forms:
        assert np.array_equal(shown(Image(form)), RGB)
    assert np.array_equal(shown(Image(chw / 127.5 - 1, value_range=(-1, 1))), RGB)
    assert np.array_equal(shown(Image(chw.bfloat16(), value_range=(0, 255))), RGB)
    assert np.array_equal(shown(Image(RGB[:3], layout="HWC")), RGB[:3])
    assert np.array_equal(shown(Image(PIL.Image.fromarray(RGB[:3]))), RGB[:3])
    assert np.array_equal(shown(Image(RGB[..., 0] > 99)), (RGB[..., 0] > 99) * 255)
    palette = PIL.Image.fromarray(RGB).quantize(8)
    assert np.array_equal(shown(Image(palette)), np.asarray(palette.convert("RGB")))
    assert shown(Image([[np.nan, -1, 2, np.inf]])).tolist() == [[0, 0, 255, 255]]


def test_a_batch_is_a_grid():
    batch = torch.arange(1, 6, dtype=torch.uint8).view(5, 1, 1, 1).expand(5, 1, 2, 6)
    pictures = [PIL.Image.fromarray(tile[0].numpy().copy()) for tile in batch]
    for form in (batch, batch[:, 0], list(batch), pictures):
        grid = shown(Image(form))
        assert grid.shape == (6, 22)
        assert grid[::4, ::8].tolist() == [[1, 2, 3], [4, 5, 0]]


@pytest.mark.parametrize("full", [np.full, torch.full])
def test_a_list_of_three_grey_images_is_a_grid_too(full):
    planes = [full((2, 6), shade) for shade in (1, 2, 3)]
    assert shown(Image(planes))[::4, ::8].tolist() == [[1, 2], [3, 0]]
    assert shown(Image(planes, layout="CHW"))[0, 0].tolist() == [1, 2, 3]


def test_later_changes_do_not_show():
    tensor, array = torch.zeros(2, 2), np.zeros(4)
    figure = Figure((1, 0.5), dpi=20, facecolor="red")
    canvas = figure.canvas
    image, histogram, audio, plot = Image(tensor), Histogram(array), Audio(array, 8), Image(figure)
    tensor += 1
    array += 1
    assert figure.canvas is canvas
    figure.set_facecolor("blue")
    assert shown(Image(figure))[0, 0].tolist() == [0, 0, 255, 255]
    assert np.array_equal(shown(plot), np.broadcast_to([255, 0, 0, 255], (10, 20, 4)))
    assert (shown(image).max(), audio.samples().max(), histogram.buckets().total) == (0, 0, 0)


def test_audio_is_clipped_and_takes_either_order_of_axes():
    stereo = torch.tensor([[0, 0.5, 9], [float("nan"), -1, -9]], dtype=torch.bfloat16)
    expected = [[0, 0], [16384, -32767], [32767, -32767]]
    pcm = np.array(expected, np.int16)
    for form in (stereo, stereo.T, stereo[None], stereo.half(), pcm, pcm.astype(np.int32) << 16):
        assert heard(_media.wav(Audio(form, 8000))) == (8000, expected)


def test_histograms_of_awkward_values():
    buckets = Histogram([0, 1, 1, 4, np.nan, -np.inf], bins=2).buckets()
    assert buckets == ([0, 2, 4], [3, 1], 6, 18)
    assert Histogram(torch.full([3], 2.0**20).bfloat16()).buckets()[:2] == ([2**20, 2**20], [3])
    for values in ([-1.7e308, 1.7e308], [1, 1 + 2**-52], np.arange(600_000), [True, False]):
        edges, counts, *_ = Histogram(values).buckets()
        assert (edges[0], edges[-1], sum(counts)) == (min(values), max(values), len(values))


@pytest.mark.parametrize(
    ("make", "error", "says"),
    [
        (lambda: Image("cat.png"), TypeError, "cannot take a str; pass a tensor"),
        (lambda: Image(np.zeros(5)), ValueError, r"shape \(5,\)"),
        (lambda: Image(np.zeros((2, 5, 8, 8))), ValueError, "1, 3 or 4 channels"),
        (lambda: Image(np.zeros((0, 8))), ValueError, "empty shape"),
        (lambda: Image([RGB, RGB[1:]]), TypeError, "list of one size"),
        (lambda: Image(torch.zeros(2, 2, device="meta")), TypeError, "cannot read this Tensor"),
        (lambda: Image(RGB, layout="WHC"), ValueError, "layout='WHC'"),
        (lambda: Image(RGB, value_range=(1, 1)), ValueError, r"value_range=\(1, 1\)"),
        (lambda: Image(RGB, caption=3), TypeError, "caption is a int"),
        (lambda: Audio(np.zeros((8, 99)), 8000), ValueError, "one by one"),
        (lambda: Audio(np.zeros(9), 0), ValueError, "sample_rate=0"),
        (lambda: Audio(np.zeros(9, np.int64), 8000), TypeError, "int64"),
        (lambda: Histogram([1j]), TypeError, "complex128"),
        (lambda: Histogram([1], bins=0), ValueError, "bins=0"),
        (lambda: Text(b"x"), TypeError, "bytes; pass a string"),
    ],
)
def test_bad_input_raises_at_once(make, error, says):
    with pytest.raises(error, match=says):
        make()


@pytest.mark.parametrize("slice_s", [0, 10])
@pytest.mark.parametrize("alone", [False, True])
def test_names_and_steps_are_those_of_scalars(make_run, monkeypatch, alone, slice_s):
    monkeypatch.setattr(dispatcher, "_REST_S", 0)
    monkeypatch.setattr(dispatcher, "_SLICE_S", slice_s)

    def program(wrap):
        sink = CaptureSink()
        run = make_run(None, sinks=[sink])

        def log(name, **options):
            run.log({name: {"x": wrap()}, **({} if alone else {"y": 1.0})}, **options)

        log("bare")
        log("bare")
        for _ in run.steps(range(4), accumulate=2):
            log("in")
            log("/top")
        for _ in run.steps(range(2), split="val"):
            log("in")
        log("after")
        log("past", step=1, split="test")
        log("ahead", step=9)
        run.publish(evbus.StepStart(step=10))
        log("by_hand")
        run.publish(evbus.BatchEnd(step=10, size=4))
        run.close()
        names = [(name, row.step) for row in sink.rows for name in [*row.values, *row.media]]
        return run.step, {pair for pair in names if pair[0].endswith(("x", "y"))}

    step, places = program(lambda: Text("a"))
    assert (step, places) == program(lambda: 1.0)
    assert {("bare/x", 1), ("val/in/x", 2), ("top/x", 1), ("test/past/x", 1)} < places


def test_only_sinks_see_media(make_run, tmp_path):
    sink, seen = CaptureSink(), []
    run = make_run(sinks=[sink, *evbus.sinks.defaults()])
    run.on(evbus.Metric)(lambda event: seen.append(event.values))
    run.log({"loss": 1.0, "note": Text("a")})
    run.log({"note": Text("b")})
    run.log({"loss": 3.0})
    with pytest.warns(RuntimeWarning, match="pass media to a run's log"):
        run.count({"tokens": Text("c")})
    with pytest.warns(RuntimeWarning, match="reserved"):
        run.log({"_step": Text("d")})
    run.close()
    assert [values for values in seen if values] == [{"loss": 1.0}, {"loss": 3.0}]
    assert {step: item.text for step, item in sink.media("note").items()} == {0: "a", 1: "b"}
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [(line["_step"], line["loss"]) for line in map(json.loads, lines)] == [(0, 1), (2, 3)]
    assert not any(counts["errors"] for counts in run.stats()["sinks"].values())


def test_tensorboard_shows_every_kind_encoded_off_the_thread(make_run, tmp_path, monkeypatch):
    threads, pixels = set(), Image.pixels
    monkeypatch.setattr(Image, "pixels", lambda i: threads.add(threading.get_ident()) or pixels(i))
    run = make_run(sinks=[TensorBoard()])
    values = {"image": Image(RGB, caption="noise"), "audio": Audio([0.0, 1.0], 8000)}
    values |= {"weights": Histogram([0, 1, 4], bins=2), "nan": Histogram([np.nan])}
    run.log({**values, "text": Text("é\udc80"), "loss": 0.5}, step=7)
    assert run.flush()
    events = board(tmp_path)
    [image], [audio] = events.Images("image"), events.Audio("audio")
    assert (image.step, image.height, image.width) == (7, 5, 7)
    assert np.array_equal(decoded(image.encoded_image_string), RGB)
    assert heard(audio.encoded_audio_string) == (8000, [[0], [32767]])
    histogram = events.Histograms("weights")[0].histogram_value
    assert (histogram.min, histogram.bucket_limit, histogram.bucket) == (0, [2, 4], [2, 1])
    assert events.Histograms("nan")[0].histogram_value.num == 0
    assert events.Tensors("text")[0].tensor_proto.string_val == ["é\\udc80".encode()]
    assert events.Tensors("image/caption")[0].tensor_proto.string_val == [b"noise"]
    assert len(threads) == 1
    assert threading.get_ident() not in threads


def train(run, steps, value):
    for _ in run.steps(range(steps)):
        run.log({"/x": shade(value)})
        reach_the_sinks(run)
        run.log({"/loss": value})


def test_resumes_late_media_and_shared_names_in_both_readers(make_run, tmp_path, monkeypatch):
    monkeypatch.setattr("evbus._subscribers.media._HELD_BYTES", 0)  # media goes before the cut
    run = make_run(sinks=[TensorBoard()])
    train(run, 5, 10)
    run.close()
    run = make_run(sinks=[TensorBoard()])
    run.step = 2
    train(run, 2, 20)
    run.log({"x": shade(30)}, step=1)
    run.log({"x": 0.5, "loss": Text("low"), "h": Histogram([1, 2]), "a": Audio([0.0], 8000)})
    run.close()
    assert run.stats()["dropped"] == 0

    events = board(tmp_path)
    assert shades(events, "x") == [(1, 30), (2, 10), (3, 20), (4, 20)]
    scalars = tensorboard_readers.accumulator(tmp_path / "tensorboard")
    assert scalars["loss"] == [(1, 10), (2, 10), (3, 20), (4, 20)]
    assert scalars["x (scalar)"] == [(4, 0.5)]
    with tensorboard_readers.serving(tmp_path / "tensorboard", rust=True) as get:

        def series(route, tag):
            return get(f"data/plugin/{route}", run=".", tag=tag)

        assert [image["step"] for image in series("images/images", "x")] == [1, 2, 3, 4]
        assert [tuple(point[1:]) for point in series("scalars/scalars", "loss")] == scalars["loss"]
        assert [point[1:] for point in series("scalars/scalars", "x (scalar)")] == [[4, 0.5]]
        assert [text["text"] for text in series("text/text", "loss (text)")] == ["<p>low</p>"]
        assert sum(bucket[2] for bucket in series("histograms/histograms", "h")[0][2]) == 2
        assert [clip["step"] for clip in series("audio/audio", "a")] == [4]


def test_a_rollback_and_a_restart_keep_only_the_new_media(make_run, tmp_path, monkeypatch):
    monkeypatch.setattr("evbus._subscribers.media._HELD_BYTES", 0)
    run = make_run(sinks=[TensorBoard()])
    train(run, 4, 10)
    run.step = 1
    train(run, 1, 20)
    run.close()
    assert shades(board(tmp_path), "x") == [(1, 10), (2, 20)]
    run = make_run(sinks=[TensorBoard()])
    train(run, 1, 30)
    run.close()
    assert shades(board(tmp_path), "x") == [(1, 30)]


def test_a_step_keeps_its_last_item(make_run):
    run = make_run(None, sinks=[sink := CaptureSink()])
    for index in run.steps(range(4), accumulate=2):
        run.log({"t": Text(str(index))})
        reach_the_sinks(run)
    run.close()
    kept = [(row.step, row.media["train/t"].text) for row in sink.rows if row.media]
    assert kept == [(1, "1"), (2, "3")]


def test_the_queue_is_bounded_and_keeps_scalars(make_run, monkeypatch, capsys):
    item, gate = Text("x" * 100_000), threading.Event()
    monkeypatch.setattr(worker, "MEDIA_BYTES", 3 * weigh(item))
    run = make_run(None, sinks=[sink := CaptureSink()])
    run._state.dispatcher.call(lambda: gate.wait(60))
    for _ in range(10):
        run.log({"t": item, "loss": 1.0})
    gate.set()
    assert run.flush()
    run.log({"t": item})
    run.close()
    assert list(sink.media("t")) == [0, 1, 2, 10]
    assert list(sink.points("loss")) == list(range(10))
    assert run.stats()["dropped"] == 7
    assert capsys.readouterr().err.count("media is logged faster") == 1


def test_a_slow_sink_loses_only_its_own_media(make_run, monkeypatch, capsys):
    item = Text("x" * 1_000_000)
    monkeypatch.setattr(worker, "MEDIA_BYTES", 3 * weigh(item))
    monkeypatch.setattr(worker, "_CAPACITY_BYTES", 100_000)
    run = make_run(None, sinks=[slow := Gated()])
    for _ in range(10):
        run.log({"t": item, "loss": 1.0})
        reach_the_sinks(run)
        assert slow.entered.wait(60)
    assert not run.flush(timeout_s=0.05)
    slow.gate.set()
    run.close()
    assert list(slow.points("loss")) == list(range(10))
    assert list(slow.media("t")) == [0, 1, 2]
    assert [row.step for row in slow.rows[-2:] if row.media] == [1, 2], "scalars go first"
    assert run.stats()["sinks"]["Gated"] == {"written": 13, "dropped": 7, "errors": 0}
    said = capsys.readouterr().err
    assert said.count("loses media") == 1
    assert "7 of 20 rows undelivered" in said


def test_media_that_is_left_at_the_end_does_not_cost_the_close(make_run, monkeypatch):
    monkeypatch.setattr(worker, "_LAST_MEDIA_S", 0)
    run = make_run(None, sinks=[slow := Gated()])
    run.log({"loss": 1.0})
    reach_the_sinks(run)
    assert slow.entered.wait(60)
    run.log({"t": Text("a"), "loss": 2.0})
    close = outlet.Outlet.close_unless_last

    def close_and_let_go(self):
        close(self)
        slow.gate.set()

    monkeypatch.setattr(outlet.Outlet, "close_unless_last", close_and_let_go)
    run.close()
    assert (slow.closed, slow.points("loss"), slow.media("t")) == (True, {0: 1, 1: 2}, {})
    assert run.stats()["dropped"] == 1


def test_a_histogram_leaves_out_masked_values():
    buckets = Histogram(np.ma.masked_equal([1, -100, 3], -100), bins=2).buckets()
    assert (buckets.edges, buckets.counts) == ([1, 2, 3], [1, 1])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.array([[-80.0, -60.0, 0.0]]), [0, 64, 255]),
        (np.array([[0, 1, 20]]), [0, 13, 255]),
        (np.array([[np.nan, 2, 4, np.inf]]), [0, 0, 255, 255]),
        (np.array([[7.0, 7.0]]), [0, 0]),
        (np.array([[np.nan]]), [0]),
        (np.array([[True, False]]), [255, 0]),
    ],
)
def test_an_image_can_take_its_range_from_its_data(values, expected):
    assert evbus.Image(values, value_range="auto").pixels().ravel().tolist() == expected


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_each_image_of_a_list_has_the_range_of_its_own_dtype(convert):
    images = [np.full((1, 1), 51, np.uint8), np.full((1, 1), 0.4), np.ones((1, 1), bool)]
    pixels = evbus.Image([*map(convert, [*images, np.ones((1, 1), int)])]).pixels()
    assert pixels[pixels > 0].tolist() == [51, 102, 255, 255]


@pytest.mark.parametrize(
    "values", [np.linspace(-1, 1, 64), np.linspace(0, 255, 64), np.arange(64) % 21]
)
def test_an_image_that_its_default_range_would_ruin_warns(values):
    with pytest.warns(RuntimeWarning, match="value_range='auto'"):
        evbus.Image(values.reshape(8, 8))
    evbus.Image(values.reshape(8, 8), value_range=(0, 1))


def test_a_little_clipping_gets_no_warning_and_much_does():
    evbus.Image(np.linspace(-0.2, 1.2, 64).reshape(8, 8))
    evbus.Audio(np.linspace(-1.15, 1.15, 800), 8000)
    with pytest.warns(RuntimeWarning, match="divide it by its peak"):
        evbus.Audio(np.linspace(-32768, 32767, 800), 8000)
