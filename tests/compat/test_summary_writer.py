"""The drop-in writer leaves what torch's leaves, and survives what torch's does not."""

import copy
import errno
import inspect
import math
import os
import signal
import threading
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.graph_pb2 import GraphDef
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from torch.utils.tensorboard import SummaryWriter as TorchWriter
from torch.utils.tensorboard.summary import hparams

from evbus._bus import retry, worker
from evbus.compat import SummaryWriter, _event_stream
from evbus.sinks import _files
from tests.children import programs, until
from tests.tensorboard_readers import accumulator, server

ADDERS = sorted(name for name in dir(TorchWriter) if name.startswith("add_"))
STEPS = [3, 3, 1, None, -1, -(2**63), 2**63 - 1, 2**56, 2**35, 2.9, True, np.int64(7), "8"]
VALUES = [0.1, 2, True, 1e39, 1e-46, -math.inf, math.nan, "1.5", np.float16(3), np.ones((1, 1))]


@pytest.fixture
def writer(tmp_path):
    with SummaryWriter(tmp_path) as opened:
        yield opened


@pytest.fixture
def full_disk(monkeypatch):
    """Writes fail, half done, until the returned list is emptied."""
    write, is_full = _files.write_all, [True]

    def failing(fd, data):
        if not is_full:
            return write(fd, data)
        write(fd, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(_files, "write_all", failing)
    return is_full


def script(w, model_path):
    from matplotlib.figure import Figure

    torch.manual_seed(0)
    for step in [*STEPS, torch.tensor(5), torch.tensor(6.5)]:
        for value in [*VALUES, torch.rand(1, requires_grad=True) * 2]:
            w.add_scalar("loss", value, step)
        w.add_scalar("loss", 0.1, step, new_style=True)
        w.add_scalar("wide", 0.1, step, 12.5, True, True)
        w.add_scalar("narrow", 0.1, step, double_precision=True)
        w.add_scalars("a/b", {"x": 1.0, "y/z": torch.tensor(2)}, step, walltime=3)
        w.add_text("between", f"step {step}", step)
    for tag in ["", "/lead", "_step", "ü 猫\n", "long" * 5000]:
        w.add_scalar(tag, 1.0, 1, walltime=0)
        w.add_scalar(tag=tag, scalar_value=2.0, global_step=2, walltime=0)
    w.add_hparams({"lr": 0.1, "on": True}, {"acc": 0.5}, {"lr": [0.1, 1.0]}, "trial", 4)
    for summary in hparams({"by": "hand"}, {"loss": 0}):
        w.file_writer.add_summary(summary)
    w.add_tensor("tensor", torch.rand(2, 3), 1, 2.0)
    w.add_histogram("histogram", torch.randn(100), 1)
    w.add_histogram("few", torch.randn(100), 1, "auto", 2.0, 3)
    w.add_histogram_raw("raw", 0, 1, 3, 2, 1.5, [0.5, 1], [1, 2], 1, 2.0)
    w.close()
    w.add_image("image", torch.rand(4, 5, 3), 1, 2.0, "HWC")
    w.add_scalars("a/b", {"x": 5.0}, 9)
    w.add_images("images", torch.rand(2, 3, 4, 4), 1)
    w.add_image_with_boxes("boxes", torch.rand(3, 20, 20), torch.tensor([[1, 1, 9, 9]]), labels="a")
    figure = Figure((1, 1))
    figure.figimage(np.eye(9))
    w.add_figure("figure", figure, 1, close=False)
    w.add_video("video", torch.rand(1, 2, 3, 4, 4), 1, 2)
    w.add_audio("audio", torch.rand(1, 50), 1, 8000)
    w.add_graph(torch.nn.ReLU(), torch.rand(2))
    w.add_onnx_graph(model_path)
    w.add_embedding(torch.rand(4, 2), list("abcd"), torch.rand(4, 3, 2, 2), 1, "e/1")
    w.add_embedding(torch.rand(2, 2), [(1, 2), (3, 4)], metadata_header=["p", "q"])
    w.add_pr_curve("pr", torch.rand(20) > 0.5, torch.rand(20), 1, 5)
    w.add_pr_curve_raw("pr_raw", *np.arange(12.0).reshape(6, 2), 1, 2)
    w.add_custom_scalars_multilinechart(["a", "b"], "c", "t")
    w.add_custom_scalars_marginchart(["a", "b", "c"])
    w.add_custom_scalars({"c": {"t": ["Multiline", ["a"]]}})
    w.add_mesh("mesh", torch.rand(1, 3, 3), faces=torch.tensor([[[0, 1, 2]]]), global_step=1)
    w.add_scalar("loss", 1.0, 100)
    w.close()


def events(path):
    """All in a file, less the time of writing and the writer's name."""
    for event in LegacyEventFileLoader(str(path)).Load():
        event.wall_time = min(event.wall_time, 1e9)
        event.ClearField("source_metadata")
        for value in event.summary.value:
            if value.metadata.plugin_data.plugin_name == "hparams":
                data = HParamsPluginData.FromString(value.metadata.plugin_data.content)
                value.metadata.plugin_data.content = str(data).encode()
        yield str(GraphDef.FromString(event.graph_def) if event.graph_def else event)


def tree(root):
    """Event files, in the order they were made, by directory and suffix; other files by name."""

    def made(path):
        return int(path.name.removesuffix("-x").rpartition(".")[2]) if "tfev" in path.name else 0

    found = {}
    for path in sorted(root.rglob("*"), key=made):
        name = path.relative_to(root)
        if "tfevents" in path.name:
            found.setdefault((name.parent, path.name.endswith("-x")), []).append([*events(path)])
        else:
            found[name] = path.is_dir() or path.read_bytes()
    return found


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")  # torch's own
def test_one_script_leaves_the_same_data_as_with_torch(tmp_path):
    from onnx import TensorProto, helper, save

    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [2])] for name in "xy"]
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "g", *ends)
    save(helper.make_model(graph), model := str(tmp_path / "model.onnx"))
    for name, kind in [("torch", TorchWriter), ("ours", SummaryWriter)]:
        script(kind(tmp_path / name, purge_step=2, filename_suffix="-x"), model)
    theirs, ours = tree(tmp_path / "torch"), tree(tmp_path / "ours")

    assert [name for name in ADDERS if f"w.{name}(" not in inspect.getsource(script)] == []
    assert ours.keys() == theirs.keys()
    for key in theirs:
        assert ours[key] == theirs[key], key
    assert len(ours[Path("."), True][0]) > 200
    tags = [EventAccumulator(str(tmp_path / name)).Reload().Tags() for name in ("torch", "ours")]
    assert tags[0] == tags[1]


@pytest.mark.parametrize("name", ["__init__", "get_logdir", "flush", "close", *ADDERS])
def test_the_signature_is_torchs(name):
    def shape(kind):
        parameters = inspect.signature(getattr(kind, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters]

    assert shape(SummaryWriter) == shape(TorchWriter)


def test_the_rust_reader_takes_the_padded_steps(writer, tmp_path):
    steps = [-5, 0, 300, 2**40]
    for step in steps:
        writer.add_scalar("plain", 0.5, step)
        writer.add_scalar("new", 0.5, step, new_style=True)
    writer.flush()

    points = [(step, 0.5) for step in steps]
    assert server(tmp_path, rust=True) == {".": {"plain": points, "new": points}}


def test_the_default_directory_is_torchs_and_stays_put(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with SummaryWriter(comment="-lr") as ours, TorchWriter(comment="-lr") as theirs:
        assert ours.get_logdir() == ours.log_dir
        assert ours.log_dir[:5] + ours.log_dir[19:] == "runs/" + theirs.log_dir[19:]
        theirs.close()
        monkeypatch.chdir("runs")
        ours.add_scalars("m", {"k": 1}, 1)

    assert accumulator(tmp_path / ours.log_dir / "m_k") == {"m": [(1, 1)]}


def test_a_value_is_read_in_the_call_and_arrives_without_a_flush(writer, tmp_path):
    value = torch.tensor(2.0**20, dtype=torch.bfloat16)
    writer.add_scalar("loss", value, 1)
    value.zero_()

    until(lambda: accumulator(tmp_path) == {"loss": [(1, 2**20)]})


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("loss", torch.ones(2)), r"'loss': it has shape \(2,\)"),
        (("loss", None), "'loss': None is a NoneType"),
        (("loss", "high"), "'loss': it cannot be read as a float"),
        ((["loss"], 1.0), r"tag \['loss'\] is not text"),
        (("loss", 1.0, 2**63), "global_step=9223372036854775808"),
        (("loss", 1.0, 1, "noon"), "walltime='noon'"),
    ],
)
def test_bad_input_raises_in_the_call_and_spoils_nothing(writer, tmp_path, arguments, complaint):
    writer.add_scalar("loss", 1.0, 1)
    with pytest.raises((TypeError, ValueError), match=complaint):
        writer.add_scalar(*arguments)
    writer.close()

    assert accumulator(tmp_path) == {"loss": [(1, 1)]}


def test_a_directory_that_cannot_be_made_raises_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        SummaryWriter(tmp_path / "file" / "logs")


def test_a_url_goes_through_tensorboards_file_systems(tmp_path, monkeypatch):
    import fsspec

    monkeypatch.chdir(tmp_path)
    with SummaryWriter(url := f"memory://{uuid.uuid4().hex}") as writer:
        writer.add_scalar("loss", 1.0, 1)

    assert not list(tmp_path.iterdir())
    (content,) = fsspec.filesystem("memory").cat(url, recursive=True, on_error="omit").values()
    (tmp_path / "events.out.tfevents.1").write_bytes(content)
    assert accumulator(tmp_path) == {"loss": [(1, 1)]}


def test_threads_share_a_writer_with_more_tags_than_it_remembers(tmp_path, monkeypatch):
    monkeypatch.setattr(_event_stream, "_MAX_SERIES", 2)
    (writer := SummaryWriter(tmp_path)).close()

    def work(tag):
        for step in range(200):
            writer.add_scalar(tag, step, step)

    threads = [threading.Thread(target=work, args=(tag,)) for tag in "abcd"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    writer.close()

    assert accumulator(tmp_path) == {tag: [(n, n) for n in range(200)] for tag in "abcd"}
    assert len(list(tmp_path.iterdir())) == 2


def test_a_point_that_another_thread_adds_during_close_is_kept(writer, tmp_path, monkeypatch):
    write, adder = _files.write_all, threading.Thread(target=writer.add_scalar, args=("a", 2, 2))

    def write_as_the_thread_adds(fd, data):
        if b"last" in data:  # which the bus keeps until `close` asks for it
            adder.start()
            adder.join()
        return write(fd, data)

    monkeypatch.setattr(_files, "write_all", write_as_the_thread_adds)
    writer.add_scalar("last", 1, 1)
    writer.close()
    assert accumulator(tmp_path) == {"last": [(1, 1)], "a": [(2, 2)]}


def test_files_sort_in_the_order_they_were_made(writer, tmp_path):
    for step in range(12):
        with copy.deepcopy(writer) as other:
            other.add_scalar("loss", 0, step)

    assert accumulator(tmp_path) == {"loss": [(step, 0) for step in range(12)]}


def test_a_full_disk_is_reported_once_and_nothing_is_lost(tmp_path, full_disk, monkeypatch, capsys):
    monkeypatch.setattr(retry, "_LONGEST_DISK_WAIT_S", 0.01)
    with SummaryWriter(tmp_path) as writer:
        for step in range(3):
            writer.add_scalar("loss", step, step)
            writer.flush()
        full_disk.clear()
        until(lambda: accumulator(tmp_path) == {"loss": [(0, 0), (1, 1), (2, 2)]})

    assert capsys.readouterr().err.count("No space left on device") == 1


def test_the_backlog_is_bounded_and_losses_are_counted(tmp_path, full_disk, monkeypatch, capsys):
    monkeypatch.setattr(worker, "_CAPACITY_BYTES", 2000)
    with SummaryWriter(tmp_path) as writer:
        for step in range(100):
            writer.add_scalar("loss", step, step)
            writer.flush()
        full_disk.clear()

    kept = len(accumulator(tmp_path)["loss"])
    assert 0 < kept < 40
    assert f"left {100 - kept} events unwritten" in capsys.readouterr().err


def test_a_subdirectory_that_fails_holds_up_no_other(writer, tmp_path, capsys):
    for name in ("m_bad", "00000"):
        (tmp_path / name).touch()
    writer.add_scalars("m", {"bad": 1, **{str(key): key for key in range(40)}}, 1)
    writer.add_embedding(torch.rand(2, 2))
    writer.close()

    assert [accumulator(tmp_path / f"m_{key}")["m"] for key in (0, 39)] == [[(1, 0)], [(1, 39)]]
    said = capsys.readouterr().err
    assert "left 1 event unwritten" in said
    assert "cannot write the embedding 'default'" in said


OPENING = """
from evbus.compat import SummaryWriter
writer = SummaryWriter("logs")
for step in range(500):
    writer.add_scalar("loss", step, step)
"""
LOSS = [(step, step) for step in range(500)]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGTERM")
def test_nothing_is_lost_or_doubled_at_exit_on_sigterm_or_by_a_fork(tmp_path):
    forks = """
if not os.fork():
    writer.add_scalar("child", 1, 1)
    sys.exit()
os.wait()
assert "torch" not in sys.modules
"""
    late = """
import atexit
def after_evbus():
    writer.add_scalar("late", 1, 1)
    writer.close()
    writer.add_scalar("late", 2, 2)
from evbus._exit import endings
atexit.unregister(endings._at_exit)
atexit.register(after_evbus)
atexit.register(endings._at_exit)
"""
    with programs(tmp_path) as launch:
        forked = launch(OPENING + forks, "forked")
        killed = launch(OPENING + "os.kill(os.getpid(), signal.SIGTERM)\nidle()", "killed")
        exited = launch(OPENING + late, "exited")

        assert killed.wait() == -signal.SIGTERM
        assert forked.succeeds().err == exited.succeeds().err == killed.err == ""

    assert accumulator(killed.folder / "logs") == {"loss": LOSS}
    assert accumulator(exited.folder / "logs") == {"loss": LOSS, "late": [(1, 1), (2, 2)]}
    files = {
        f".{forked.process.pid}." in path.name: accumulator(path)
        for path in (forked.folder / "logs").iterdir()
    }
    assert files == {True: {"loss": LOSS}, False: {"child": [(1, 1)]}}


def test_writers_that_are_let_go_unclosed_keep_no_threads_and_lose_nothing(tmp_path):
    with SummaryWriter(tmp_path):
        with_one = threading.active_count()
    for step in range(20):
        SummaryWriter(tmp_path).add_scalar("loss", step, step)
    with SummaryWriter(tmp_path):
        assert threading.active_count() <= with_one
    assert accumulator(tmp_path) == {"loss": [(step, step) for step in range(20)]}
