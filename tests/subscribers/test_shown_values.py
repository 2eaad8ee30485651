"""Which values the console and `train.log` show, and that each of them really occurred."""

import math
import re

import pytest

from evbus.sinks import Console, LogFile
from evbus.testing import CaptureSink
from tests.subscribers.test_progress import Notes


@pytest.fixture
def shown(make_run):
    """Trains for one window of 10 steps, and gives its progress line and the summary."""

    def train(each_step, steps=10):
        notes = Notes()
        with make_run(sinks=[notes], window=10) as run:
            for _ in run.steps(range(steps)):
                each_step(run)
        return notes.texts()[-1], " ".join(notes.texts("summary")[0].split())

    return train


def number(said, name):
    return re.search(rf"[ /]{re.escape(name)} (\S+?),? ", said)[1]


def recent_loss(notes):
    return re.search(r"recent .*?train/loss ([^\s,]+)", notes.texts("summary")[0])[1]


def test_the_summary_gives_a_results_last_value_beside_its_mean(make_run):
    notes = Notes()
    with make_run(sinks=[notes]) as run:
        for epoch, loss in enumerate([4, 3, 2, 1], 1):
            run.log({"loss": loss, "val_loss": loss + 1, "acc": 0.5, "noise": epoch % 2}, epoch)
    expected = "recent loss 2.5 (last 1), val_loss 2, acc 0.5, noise 0.5\n"
    assert expected in notes.texts("summary")[0]


@pytest.mark.parametrize("name", ["val/loss", "val_loss", "reward", "anything"])
def test_what_is_logged_now_and_then_is_shown_as_it_last_was(shown, name):
    def each_step(run):
        run.log({"loss": run.step % 2})
        if run.step in (3, 6, 9):
            run.log({name: {3: 6, 6: 9, 9: 2}[run.step]})

    for said in shown(each_step):
        assert (number(said, "loss"), number(said, name)) == ("0.5", "2")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("iter", range(10)),
        ("epoch", [0] * 5 + [1] * 5),
        ("batch_idx", [5, 6, 7, 8, 0, 1, 2, 3, 4, 5]),
        ("lr-SGD", [1, 2, 3, 4, 5, 6, 5, 4, 3, 2]),
        ("loss_scale", [8, 8, 4, 4, 4, 8, 8, 8, 16, 16]),
        ("anything", range(10, 0, -1)),
        ("best_loss", [9, 7, 7, 4, 4, 4, 3, 3, 2, 2]),
    ],
)
def test_counters_and_schedules_are_shown_as_they_last_were(shown, name, values):
    for said in shown(lambda run: run.log({name: values[run.step - 1]})):
        assert number(said, name) == str(values[-1])


@pytest.mark.parametrize("name", ["epoch_loss", "grad_norm_total", "step_time", "anything"])
def test_what_is_measured_at_each_step_is_a_mean(shown, name):
    for said in shown(lambda run: run.log({name: run.step % 2})):
        assert number(said, name) == "0.5"


def test_with_no_loop_a_value_at_every_tenth_step_is_no_mean(make_run):
    notes = Notes()
    with make_run(sinks=[notes]) as run:
        for step, loss in zip(range(10, 51, 10), [9, 1, 7, 3, 4], strict=True):
            run.log({"loss": loss}, step)
    assert notes.texts() == ["[train] step 50  loss 4"]


def test_each_fold_is_shown_by_itself_and_gets_no_warning(make_run):
    notes = Notes()
    with make_run(sinks=[notes]) as run:
        for fold in (1, 2, 3):
            run.step = 0
            for _ in run.steps(range(30)):
                run.log({"loss": fold})
            for _ in run.steps(range(5), split="val"):
                run.log({"loss": 10 * fold})
    passes = [said for said in notes.texts() if said.startswith("[val]")]
    assert [number(said, "loss") for said in passes] == ["10", "20", "30"]
    assert recent_loss(notes) == "3"


def test_a_best_of_several_samples_is_averaged(shown):
    for said in shown(lambda run: run.log({"reward_best_of_4": run.step % 2})):
        assert number(said, "reward_best_of_4") == "0.5"


def test_a_shorter_second_fold_is_summed_up_by_itself(make_run):
    notes = Notes()
    with make_run(sinks=[notes]) as run:
        for loss, steps in [(100, 30), (1, 20)]:
            run.step = 0
            for _ in run.steps(range(steps)):
                run.log({"loss": loss + run.step % 2})
    assert recent_loss(notes) == "1.5"


@pytest.mark.parametrize(
    ("back_to", "new", "last"), [(20, None, None), (0, None, None), (0, 7, 7), (30, None, 9)]
)
def test_a_result_that_a_rollback_has_hidden_is_not_recent(make_run, back_to, new, last):
    def train(steps):
        for _ in run.steps(range(steps)):
            run.log({"loss": 1})

    with make_run(sinks=[notes := CaptureSink()]) as run:
        for score in 5, 4, 9:
            train(10)
            run.log({"val/score": score})
        train(5)
        run.load_state_dict({"step": back_to})
        run.log({} if new is None else {"val/score": new})
        run.flush()
        train(15)
    [numbers] = [note.data["numbers"] for note in notes.notes if note.kind == "summary"]
    assert numbers.get("val/score") == last


def test_a_value_loss_of_training_is_no_evaluation(shown):
    for said in shown(lambda run: run.log({"val_loss": run.step % 2})):
        assert number(said, "val_loss") == "0.5"


@pytest.mark.parametrize("name", ["val_acc", "valid/acc", "Accuracy/test", "evalLoss"])
def test_a_result_that_is_logged_by_epoch_is_no_mean_of_the_epochs(make_run, name):
    with make_run(sinks=[notes := Notes()]) as run:
        for epoch, value in enumerate([1, 5, 3, 9], 1):
            run.log({"loss": value, name: value}, epoch)
    said = " ".join(notes.texts("summary")[0].split())
    assert (number(said, "loss"), number(said, name)) == ("4.5", "9")


def test_a_late_point_is_one_of_the_recent_ones(make_run):
    notes = Notes()
    with make_run(sinks=[notes]) as run:
        for _ in run.steps(range(10)):
            run.log({"loss": 10 * (run.step % 2)})
        run.flush()
        run.log({"train/loss": 0}, step=2)
    assert recent_loss(notes) == "5"


def test_a_value_that_is_logged_after_the_validation_is_in_its_steps_line(make_run):
    notes = Notes()
    with make_run(sinks=[notes], window=10) as run:
        for lr in (1, 2):
            for _ in run.steps(range(10)):
                run.log({"loss": 1, "auxiliary": math.nan})
            for _ in run.steps(range(2), split="val"):
                run.log({"loss": 1})
            run.log({"lr": lr})
    lines = [said for said in notes.texts() if said.startswith("[train]")]
    assert [number(said, "lr") for said in lines] == ["1", "2"]


def test_an_amount_does_not_look_like_a_total(shown):
    def each_step(run):
        run.count({"tokens": 100 + 200 * (run.step % 2)})
        run.log({"loss": 1.0}, reduce="sum")
        if run.step in (2, 7):
            run.count({"skipped": 1})

    for said in shown(each_step):
        assert (number(said, "tokens"), number(said, "loss")) == ("200/step", "1")
        assert "skipped 1 (step 7)" in said


def test_a_rare_value_is_in_the_next_line_when_its_own_was_left_out(clock, make_run):
    notes = Notes()
    with make_run(sinks=[notes], window=2) as run:
        for _ in run.steps(range(100)):
            run.log({"loss": 1.0, **({"val/loss": 6.0} if run.step == 61 else {})})
            if run.step == 70:
                run.flush()
    assert [line.split("  ")[:3] for line in notes.texts() if "val/" in line] == [
        ["[train] step 100", "loss 1", "val/loss 6 (step 61)"]
    ]


@pytest.mark.parametrize("many", ["norm_{}", "loss/layer{}", "val/acc/{}", "layers/{}"])
def test_losses_and_results_keep_their_place_among_many_names(shown, many):
    def each_step(run):
        run.log({many.format(index): 1.0 for index in range(100)})
        run.log({"lr": 0.1, "acc": 0.7, "val/score": 3, "val/acc": 0.5, "loss": 2.0})

    line, summary = shown(each_step)
    assert "step 10  loss 2  val/acc 0.5  acc 0.7  val/score 3  lr 0.1  " in line
    assert "(+81 more)" in line
    assert "recent train/loss 2, val/acc 0.5, train/acc 0.7, val/score 3," in summary


def train(make_run, sinks):
    with make_run(sinks=sinks, window=2) as run:
        for _ in run.steps(range(2)):
            run.log({f"/layers/grad_norm/{index}": index * run.step for index in range(100)})
            run.log({"loss": 2.0, "lr": 0.1})
        for _ in run.steps(range(1), split="val"):
            run.log({"acc": 0.5, "error": 0.5})


def test_layers_are_left_out_unless_asked_for(make_run, capsys, tmp_path):
    train(make_run, [Console(), LogFile(names="layers/*/99")])
    out, log = capsys.readouterr().out, (tmp_path / "train.log").read_text()
    assert "loss 2" in out
    assert "layers/" not in out
    assert "more" not in out
    assert log.count("layers/grad_norm/99 198") == 2
    assert "loss" not in log.replace(str(tmp_path), "")


def test_names_choose_for_one_sink_in_their_order(clock, make_run, capsys, tmp_path):
    train(
        make_run, [Console(names=["lr", "val/a*", "*/loss", "time/train/data", "los5"]), LogFile()]
    )
    out = capsys.readouterr().out
    assert "[train] step 2  lr 0.1  loss 2  time/train/data 0 s" in out
    assert "[val] step 2  acc 0.5" in out
    assert "recent train/lr 0.1, val/acc 0.5, train/loss 2, time/train/data 0 s\n" in out
    assert "error" not in out
    assert "names= has 'los5', which matched no value" in out
    assert "acc 0.5  error 0.5" in (tmp_path / "train.log").read_text()


@pytest.mark.parametrize("sink", [Console, LogFile])
@pytest.mark.parametrize("names", [3, [3], [["loss"]], b"loss"])
def test_names_must_be_strings(sink, names):
    with pytest.raises(TypeError, match=r"names=.* such as \['loss'"):
        sink(names=names)


def test_the_summary_and_the_verdict_give_the_same_figures(clock, make_run):
    def loader():
        for index in range(40):
            clock.sleep(20 if index == 0 else 0.3)
            yield [0] * 4

    notes = Notes()
    with make_run(sinks=[notes]) as run:
        clock.sleep(7)
        for _ in run.steps(loader()):
            run.count({"tokens": 100})
            clock.sleep(0.1)
    summary = " ".join(notes.texts("summary")[0].split())
    assert "data 31.7 s (74%)" in summary
    assert "300 ms of each 400 ms step, and 74% of the run's time" in summary
    assert "pace 400 ms/step, 10 samples/s, 250 tokens/s" in summary


def test_a_last_value_that_is_not_finite_is_not_hidden(shown):
    def each_step(run):
        if run.step % 5 == 0:
            run.log({"val/loss": 1.0 if run.step == 5 else math.nan})

    for said in shown(each_step):
        assert "val/loss NaN" in said
