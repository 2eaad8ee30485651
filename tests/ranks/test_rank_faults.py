"""Real Gloo ranks that die, freeze, lag and flood.

The scenarios mostly wait, so they run side by side, and each is reported as a test of its own.
"""

import json
import re
import socket
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

import pytest

from evbus._ranks.pace import Pace
from tests.children import until
from tests.jobs import Jobs, forker  # noqa: F401
from tests.tensorboard_readers import accumulator

SCENARIOS = {}

# Rank r logs step + 100 r, so a row's value tells which ranks are in it.
PRELUDE = """
from evbus._ranks import collector, follower, roster

def go(run, steps):
    for _ in (loop := run.steps(range(steps))):
        run.log({"loss": run.step + 100 * rank})
    return loop

def meet():
    init()
    run = start()
    go(run, 5).result()
    while rank == 0 and len(getattr(evbus.read("run").get("train/loss"), "steps", ())) < 5:
        time.sleep(0.1)
    dist.barrier()
    mark(f"met{rank}")
    return run

def refusal(loop, **arguments):
    try:
        return loop.result(**arguments)
    except TimeoutError as error:
        return str(error)
"""


class SharedJobs(Jobs):
    _starting = threading.Lock()  # one pipe serves them all

    def start(self, source, *arguments, **options):
        with self._starting:
            return super().start(PRELUDE + textwrap.dedent(source), *arguments, **options)

    def torchrun(self, source, *arguments):
        with self._starting:
            return super().torchrun(PRELUDE + textwrap.dedent(source), *arguments)

    def met(self, source, ranks=2, **options):
        """A job whose `run` has five steps of every rank on disk."""
        job = self.start("run = meet()\n" + textwrap.dedent(source), ranks, **options)
        for rank in range(ranks):
            job.marked(f"met{rank}")
        return job


def scenario(function):
    SCENARIOS[function.__name__] = function


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory, forker):  # noqa: F811
    def play(name, folder):
        jobs = SharedJobs(folder, forker)
        try:
            SCENARIOS[name](jobs)
        finally:
            jobs.bury()

    items = [item for item in request.session.items if getattr(item, "obj", None) is test_ranks]
    chosen = [item.callspec.id for item in items]
    with ThreadPoolExecutor(5) as pool:
        yield {name: pool.submit(play, name, tmp_path_factory.mktemp("ranks")) for name in chosen}


def loss(job, directory="run"):
    series = job.read(directory).get("train/loss")
    return dict(zip(series.steps, series.values, strict=True)) if series else {}


def expected(first, last, offset):
    return {step: step + offset for step in range(first, last + 1)}


def kept_by_rank_1(job):
    """After the five steps, which it keeps too if their acknowledgement had yet to come."""
    return {step: value for step, value in loss(job, "run/ranks/1").items() if step > 5}


def lacking(job):
    """The steps whose newest row says how many ranks it has."""
    lines = (job.folder / "run" / "metrics.jsonl").read_text().split("\n")[:-1]
    newest = {row["_step"]: row for row in map(json.loads, lines) if "train/loss" in row}
    return {step: row["_ranks"] for step, row in newest.items() if "_ranks" in row}


def alerts(job):
    return [alert.text for alert in job.read().alerts]


def has_own_record(job):
    return (job.folder / "run" / "ranks" / "1" / "metrics.jsonl").exists()


def is_quiet(job):
    """No alert, nothing from torch's C++, and no record but the run's."""
    said = re.search(r"evbus \[|\[[WE]\d{3,4} |Traceback|terminate", job.out + job.err)
    return not (said or alerts(job) or (job.folder / "run" / "ranks").exists())


@scenario
def elastic_restart_mixes_in_no_old_data(jobs):
    job = jobs.torchrun(
        """
        again = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        mark(f"up{again}{rank}")
        wait_for(f"up{again}{1 - rank}")
        if again and rank == 0:  # rank 1 first looks at the store with only the old keys in it
            wait_for("looked")
        run = start()
        for _ in (loop := run.steps(range(10))):
            run.log({"loss": run.step + 100 * rank} if again else {"loss": -1, "old": 1})
        if again and rank == 1:
            run.flush()
            mark("looked")
        mark(f"result{again}{rank}", loop.result())
        if not again:
            for _ in run.steps(range(10)):
                run.log({"stale": 1})
            run.flush()
            mark(f"doomed{rank}")
            wait_for(f"doomed{1 - rank}")
            os.kill(os.getpid(), signal.SIGKILL)
        """,
        2,
        "--max-restarts=1",
    ).succeeds()
    second = job.folder / "run"
    rows = map(json.loads, (second / "metrics.jsonl").read_text().splitlines())
    assert not [r for r in rows if r.get("_attempt") == 2 and {"train/old", "train/stale"} & {*r}]
    assert loss(job) == expected(1, 10, 50)
    assert job.marked("result10") == job.marked("result11") == {"loss": 55.5}
    assert job.read().status == "finished"


@scenario
def killed_rank_is_named_and_holds_up_no_row(jobs):
    job = jobs.met(
        """
        wait_for("killed")
        mark(f"refusal{rank}", refusal(go(run, 5), timeout_s=4))
        """,
        3,
    )
    job.ranks[2].send(SIGKILL)
    job.mark("killed")
    assert [process.wait() for process in job.ranks] == [0, 0, -SIGKILL]
    for rank in (0, 1):
        assert "and rank 2 did not answer" in job.marked(f"refusal{rank}")
    assert loss(job) == expected(1, 5, 100) | expected(6, 10, 50)
    assert lacking(job) == dict.fromkeys(range(6, 11), 2)
    assert alerts(job) == ["rank 2 fell silent at step 5, so later rows have 2 of 3 ranks"]
    assert job.log().count("rank 2 fell silent") == 1


@scenario
def stopped_rank_revises_the_rows_exactly(jobs):
    job = jobs.met(
        """
        wait_for("stopped")
        go(run, 5)
        wait_for("revised")
        """
    )
    job.ranks[1].send(SIGSTOP)
    job.mark("stopped")
    until(lambda: len(loss(job)) == 10)
    assert loss(job) == expected(1, 5, 50) | expected(6, 10, 0)
    assert lacking(job) == dict.fromkeys(range(6, 11), 1)
    job.ranks[1].send(SIGCONT)
    until(lambda: loss(job) == expected(1, 10, 50))
    job.mark("revised")
    job.succeeds()
    assert (loss(job), lacking(job)) == (expected(1, 10, 50), {})
    assert not has_own_record(job)


@scenario
def rows_that_pile_up_for_a_slow_disk_still_say_that_they_lack_a_rank(jobs):
    job = jobs.start(
        """
        from evbus._rundir.record import Record
        from evbus.testing import CaptureSink
        write, batches = Record.write, []

        def write_slowly(self, rows):
            batches.append([row.step for row in rows])
            mark("stalled")
            wait_for("piled")
            write(self, rows)

        Record.write = write_slowly
        init()
        with start("run", quick := CaptureSink()) as run:
            for step in range(1, 9):  # each goes out as a batch of its own
                if rank and step == 4:
                    raise KeyError
                go(run, 1)
                while rank == 0 and step not in [row.step for row in quick.rows]:
                    time.sleep(0.01)
                wait_for("stalled")
                mark(f"out{step}") if rank == 0 else wait_for(f"out{step}")
            mark("piled")
        mark("batches", batches)
        """,
        agent=True,
    )
    assert [process.wait() for process in job.ranks] == [0, 1], job.err
    assert any(len(steps) > 1 and steps[-1] > 4 for steps in job.marked("batches"))
    assert loss(job) == expected(1, 3, 50) | expected(4, 8, 0)
    assert lacking(job) == dict.fromkeys(range(4, 9), 1)


@scenario
def slow_rank_is_waited_for_at_the_end(jobs):
    job = jobs.met(
        """
        for _ in run.steps(range(10)):
            time.sleep(0.45 * rank)
            run.log({"loss": run.step + 100 * rank})
        """
    ).succeeds()
    assert (loss(job), lacking(job)) == (expected(1, 15, 50), {})
    assert is_quiet(job), job.err


def without_rank_0(jobs, number, agent):
    job = jobs.met(
        """
        follower._LEADER_PATIENCE_S = follower._LAST_WAIT_S = 1
        wait_for("gone")
        mark("refusal", refusal(go(run, 5), timeout_s=5))
        go(run, 5)
        """,
        agent=agent,
    )
    job.ranks[0].send(number)
    job.mark("gone")
    assert job.ranks[1].wait() == 0, job.err
    assert "and rank 0 did not answer" in job.marked("refusal")
    assert loss(job) == expected(1, 5, 50)
    assert kept_by_rank_1(job) == expected(6, 15, 100)
    assert job.read("run/ranks/1").status == "finished"
    (said,) = re.findall(r"evbus \[rank_lost\] rank 1 keeps its own record in .*", job.err)
    return said


@scenario
def dead_rank_0_leaves_the_others_their_own_record(jobs):
    assert "rank 0 does not answer" in without_rank_0(jobs, SIGKILL, agent=True)


@scenario
def dead_rank_0_takes_the_store_with_it(jobs):
    assert "store is out of reach" in without_rank_0(jobs, SIGKILL, agent=False)


@scenario
def frozen_rank_0_freezes_the_store_too(jobs):
    without_rank_0(jobs, SIGSTOP, agent=False)


def without_store(job):
    job.succeeds()
    assert "and rank 1 did not answer; the job's store is out of reach" in job.marked("refusal0")
    assert "and rank 0 did not answer; the job's store is out of reach" in job.marked("refusal1")
    assert loss(job) == expected(1, 5, 50) | expected(6, 10, 0)
    assert lacking(job) == dict.fromkeys(range(6, 11), 1)
    assert kept_by_rank_1(job) == expected(6, 10, 100)
    (alert,) = alerts(job)
    assert alert.startswith("rank 1 went out of reach at step 5")
    assert job.ranks[1].err.count("keeps its own record") == 1


@scenario
def dead_store_holds_up_nobody(jobs):
    source = "wait_for('gone'); mark(f'refusal{rank}', refusal(go(run, 5), timeout_s=5))"
    job = jobs.met(source, agent=True)
    job.store.bury()
    job.mark("gone")
    without_store(job)


class Cable:
    """Stands between a rank and the store, on loopback, and can be pulled."""

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port, self.store_port = self._listener.getsockname()[1], None
        self.is_out, self._ends = False, []

    def plug(self, store_port):
        self.store_port = store_port
        threading.Thread(target=self._accept, daemon=True).start()

    def reset(self):
        while self._ends:
            with suppress(OSError):
                self._ends.pop().shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                if self.is_out:
                    near.close()
                    continue
                far = socket.create_connection(("127.0.0.1", self.store_port))
                self._ends += [near, far]
                for ends in (near, far), (far, near):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    @staticmethod
    def _copy(source, target):
        with suppress(OSError), source:
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)


def through_a_cable(jobs, cut_rank, source):
    cable = Cable()

    def variables(rank, port):
        if rank == cut_rank:
            cable.plug(port)
        given = {"RANK": rank, "WORLD_SIZE": 2, "TORCHELASTIC_USE_AGENT_STORE": "True"}
        port = cable.port if rank == cut_rank else port
        return given | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}

    start = "run = evbus.Run('run'); go(run, 5).result(); mark(f'met{rank}')\n"
    job = jobs.start(start + textwrap.dedent(source), agent=True, variables=variables)
    job.marked("met0"), job.marked("met1")
    return job, cable


def after_a_reset(jobs, cut_rank):
    source = "wait_for('reset'); mark(f'result{rank}', go(run, 5).result())"
    job, cable = through_a_cable(jobs, cut_rank, source)
    cable.reset()
    job.mark("reset")
    job.succeeds()
    cable.close()
    assert job.marked("result0") == job.marked("result1") == {"loss": 58}
    assert (loss(job), lacking(job), alerts(job)) == (expected(1, 10, 50), {}, [])


@scenario
def reset_connection_of_rank_0_is_made_again(jobs):
    after_a_reset(jobs, 0)


@scenario
def reset_connection_of_another_rank_is_made_again(jobs):
    after_a_reset(jobs, 1)


@scenario
def rank_that_is_back_is_named_and_every_curve_is_put_right(jobs):
    job, cable = through_a_cable(
        jobs,
        1,
        """
        roster._LOST_S = 3
        wait_for("cut")
        go(run, 50)
        wait_for("back")
        mark(f"result{rank}", go(run, 5).result())
        """,
    )
    cable.is_out = True
    cable.reset()
    job.mark("cut")
    until(lambda: alerts(job) and 55 in lacking(job))
    cable.is_out = False
    until(lambda: len(alerts(job)) == 2)
    job.mark("back")
    job.succeeds()
    cable.close()
    assert re.fullmatch(r"rank 1 fell silent.*, so later rows have 1 of 2 ranks", alerts(job)[0])
    assert alerts(job)[1:] == ["rank 1 is back, so later rows have 2 of 2 ranks"]
    assert job.marked("result0") == job.marked("result1") == {"loss": 108}
    assert (loss(job), lacking(job)) == (expected(1, 60, 50), {})
    shown = accumulator(job.folder / "run" / "tensorboard")["train/loss"]
    assert shown == [*expected(1, 60, 50).items()]


HOLD_THE_GIL = """
import ctypes
loop = go(run, 5)
if rank == {slow}:
    ctypes.PyDLL(None).sleep(6)
mark(f"first{{rank}}", refusal(loop, timeout_s={timeout_s}))
dist.barrier()
mark(f"second{{rank}}", go(run, 5).result())
"""


@scenario
def result_waits_for_a_rank_that_holds_the_gil(jobs):
    source = "collector._SILENT_S = roster._LOST_S = 2" + HOLD_THE_GIL.format(slow=1, timeout_s=600)
    job = jobs.met(source).succeeds()
    assert job.marked("first0") == job.marked("first1") == {"loss": 58}


def all_raise(jobs, slow):
    job = jobs.met(HOLD_THE_GIL.format(slow=slow, timeout_s=1), 3).succeeds()
    for rank in range(3):
        assert f" {slow}" in job.marked(f"first{rank}").partition("did not answer")[0]
        assert job.marked(f"second{rank}") == {"loss": 113}


@scenario
def rank_0_that_comes_after_a_time_out_raises_too(jobs):
    all_raise(jobs, 0)


@scenario
def another_rank_that_comes_after_a_time_out_raises_too(jobs):
    all_raise(jobs, 2)


@scenario
def result_does_not_wait_for_a_rank_that_has_ended(jobs):
    job = jobs.met("rank == 2 or mark(f'refusal{rank}', refusal(go(run, 5), timeout_s=600))", 3)
    job.succeeds()
    for rank in (0, 1):
        assert re.search(r"ranks? (1, )?2 did not answer", job.marked(f"refusal{rank}"))


@scenario
def frozen_store_that_thaws_during_the_exit_aborts_nobody(jobs):
    job = jobs.met(
        """
        class Last:
            def __del__(self, os=os, sleep=time.sleep, name=f"exiting{rank}.mark"):
                os.close(os.open(name, os.O_CREAT))
                while not os.access("thawed.mark", os.F_OK):
                    sleep(0.01)
                sleep(0.5)

        sys.modules["last"] = Last()  # dropped when Python has begun to shut down
        wait_for("gone")
        mark(f"refusal{rank}", refusal(go(run, 5), timeout_s=4.5))
        """,
        agent=True,
    )
    job.store.send(SIGSTOP)
    job.mark("gone")
    until(lambda: all((job.folder / f"exiting{rank}.mark").exists() for rank in (0, 1)))
    if sys.platform == "linux":
        job.store.send(SIGCONT)
    job.mark("thawed")
    without_store(job)


@scenario
def store_that_never_answers_is_not_taken_for_a_run_on_rank_0_only(jobs):
    job = jobs.start(
        """
        wait_for("frozen")
        with start() as run:
            mark(f"refusal{rank}", refusal(go(run, 5), timeout_s=4.5))
        """,
        agent=True,
    )
    job.store.send(SIGSTOP)
    job.mark("frozen")
    job.succeeds()
    assert "and rank 1 did not answer" in job.marked("refusal0")
    assert (loss(job), loss(job, "run/ranks/1")) == (expected(1, 5, 0), expected(1, 5, 100))
    assert alerts(job)[0].startswith("rank 1 went out of reach")
    assert "store is out of reach (no answer)" in job.ranks[1].err


@scenario
def rank_that_cannot_connect_says_so_and_keeps_its_own_record(jobs):
    job = jobs.start(
        """
        if rank == 2:
            import socket
            refusing = socket.socket()
            refusing.bind(("127.0.0.1", 0))
            os.environ["MASTER_PORT"] = str(refusing.getsockname()[1])
        with start() as run:
            go(run, 5)
            wait_for("done")
        """,
        3,
        agent=True,
    )
    until(lambda: "rank 2 keeps its own record" in job.ranks[2].err)
    job.mark("done")
    job.succeeds()
    assert "store is out of reach" in job.ranks[2].err
    assert (loss(job), loss(job, "run/ranks/2")) == (expected(1, 5, 50), expected(1, 5, 200))
    assert lacking(job) == dict.fromkeys(range(1, 6), 2)
    assert alerts(job) == ["rank 2 never joined the run, so later rows have 2 of 3 ranks"]


@scenario
def sigkill_loses_at_most_five_seconds_even_with_a_rank_frozen(jobs):
    job = jobs.met(
        """
        wait_for("stopped")
        go(run, 5)
        mark(f"logged{rank}")
        idle()
        """,
        3,
    )
    job.ranks[2].send(SIGSTOP)
    job.mark("stopped")
    job.marked("logged0"), job.marked("logged1")
    time.sleep(5)
    for process in job.ranks:
        process.bury()
    assert loss(job) == expected(1, 5, 100) | expected(6, 10, 50)
    assert job.read().status == "killed"


@scenario
def sigterm_loses_nothing_even_in_a_collective(jobs):
    job = jobs.met(
        """
        go(run, 500)
        mark(f"logged{rank}")
        dist.barrier() if rank == 0 else idle()
        """
    )
    job.marked("logged0"), job.marked("logged1")
    for process in job.ranks[::-1]:
        process.send(SIGTERM)
    assert [process.wait() for process in job.ranks] == [-SIGTERM] * 2
    assert (loss(job), lacking(job)) == (expected(1, 505, 50), {})
    assert job.read().status == "interrupted"
    assert alerts(job) == []


@scenario
def exception_and_alert_reach_the_log_once(jobs):
    job = jobs.met(
        """
        run.publish(evbus.Alert(kind="mine", text=f"odd{rank}", step=run.step))
        if rank == 1:
            raise KeyError("no such " + "shard")
        wait_for("failed")
        """,
        agent=True,
    )
    assert job.ranks[1].wait() == 1
    job.mark("failed")
    assert job.ranks[0].wait() == 0
    log = job.log()
    for once in ("rank 1 raised", "  KeyError: 'no such shard'", "rank 0: odd0", "rank 1: odd1"):
        assert log.count(once) == 1, log
    assert job.read().status == "failed"
    assert (job.read().error["rank"], job.read().error["type"]) == (1, "KeyError")
    assert not has_own_record(job)


@scenario
def failure_of_rank_0_waits_for_no_rank_in_a_collective(jobs):
    job = jobs.met(
        """
        go(run, 5)
        run.flush()
        dist.barrier()
        for _ in run.steps(range(1)):
            dist.barrier() if rank else 1 / 0
        """
    )
    assert [process.wait() for process in job.ranks] == [1, 1]
    assert loss(job) == expected(1, 10, 50)
    assert job.log().count("rank 0 raised") == job.log().count("Traceback (most") == 1
    assert "ZeroDivisionError: division by zero" in job.log()
    assert job.read().status == "failed"


@scenario
def cause_is_the_first_exception_and_not_the_broken_collective(jobs):
    job = jobs.met("with run: dist.barrier() if rank == 0 else int('out of memory')", agent=True)
    assert [process.wait() for process in job.ranks] == [1, 1]
    assert (job.read().error["rank"], job.read().error["type"]) == (1, "ValueError")


@scenario
def rank_0_that_hosts_the_store_may_end_first(jobs):
    job = jobs.met(
        """
        go(run, 5)
        dist.destroy_process_group()
        if rank:
            wait_for("ended")
            time.sleep(1)
        """
    )
    assert job.ranks[0].wait() == 0
    job.mark("ended")
    job.succeeds()
    assert (loss(job), lacking(job)) == (expected(1, 10, 50), {})
    assert is_quiet(job), job.err
    assert job.read().status == "finished"


@scenario
def suspended_job_blames_nobody(jobs):
    job = jobs.met("collector._SILENT_S = roster._LOST_S = 4; wait_for('resumed'); go(run, 5)")
    for process in job.ranks:
        process.send(SIGSTOP)
    time.sleep(5)
    job.mark("resumed")
    for process in job.ranks:
        process.send(SIGCONT)
    job.succeeds()
    assert (loss(job), lacking(job)) == (expected(1, 10, 50), {})
    assert is_quiet(job), job.err


@scenario
def full_outbox_goes_to_the_own_record_and_rank_0_is_told(jobs):
    job = jobs.met(
        """
        follower._OUTBOX_BYTES = 10_000
        wait_for("frozen")
        for _ in range(3):
            go(run, 1000)
            run.flush(0.5)
        mark(f"logged{rank}")
        wait_for("thawed")
        while rank and run._parts._ranks.role.link.backlog_bytes:
            time.sleep(0.01)
        dist.barrier()
        """,
        agent=True,
    )
    job.ranks[0].send(SIGSTOP)
    job.mark("frozen")
    job.marked("logged1")
    job.ranks[0].send(SIGCONT)
    job.mark("thawed")
    job.succeeds()
    assert kept_by_rank_1(job) == expected(6, 3005, 100)
    assert "logs faster than rank 0 takes its points" in job.ranks[1].err
    assert re.search(r"rank 1: [\d,]+ points did not reach rank 0", job.log())


@scenario
def outbox_that_fills_within_a_batch_loses_none_of_it(jobs):
    source = """
        follower._OUTBOX_BYTES, follower._LETTER_POINTS = 10_000, 200
        with start() as run:
            go(run, 3000)
        """
    job = jobs.start(source, 1, variables=lambda *_: {"RANK": 1, "WORLD_SIZE": 2}).succeeds()
    assert loss(job, "run/ranks/1") == expected(1, 3000, 0)


@scenario
def own_record_has_an_earlier_alert_once(jobs):
    source = """
        with start() as run:
            run.log({"loss": float("nan")}, step=1)
            run.flush()
        """
    job = jobs.start(source, 1, variables=lambda *_: {"SLURM_PROCID": 1, "SLURM_NTASKS": 2})
    assert job.succeeds().log().count("[nonfinite]") == 1


@scenario
def letters_stay_small_however_many_rows_come_at_once(jobs):
    source = """
        from evbus._ranks.sender import Sender
        follower._LETTER_POINTS, sizes, post = 200, [], Sender.post
        Sender.post = lambda self, letter: (sizes.append(len(letter.body)), post(self, letter))
        with start() as run:
            go(run, 3000)
        mark("largest", max(sizes))
        """
    job = jobs.start(source, 1, variables=lambda *_: {"RANK": 1, "WORLD_SIZE": 2}).succeeds()
    assert 200 * 16 < job.marked("largest") < 200 * 64


@scenario
def alert_just_after_a_late_group_reaches_both_logs(jobs):
    source = """
        run = evbus.Run(f"run{rank}")
        address = f"tcp://127.0.0.1:{os.environ['TEST_PORT']}"
        dist.init_process_group("gloo", address, rank=rank, world_size=2)
        if rank:
            run.publish(evbus.Alert(kind="mine", text="look", step=0))
        go(run, 5).result()
        run.close()
        """
    job = jobs.start(source, variables=lambda *_: {}).succeeds()
    assert job.log("run0").count("rank 1: look") == job.log("run1").count("look") == 1


@scenario
def rank_0_that_was_told_another_rank_says_that_it_records_nothing(jobs):
    source = """
        run = start()
        mark(f"opened{rank}")
        wait_for(f"opened{1 - rank}")
        address = f"tcp://127.0.0.1:{os.environ['TEST_PORT']}"
        dist.init_process_group("gloo", address, rank=rank, world_size=2)
        go(run, 5).result()
        run.close()
        """
    job = jobs.start(source, variables=lambda r, _: {"SLURM_PROCID": 1 - r, "SLURM_NTASKS": 2})
    assert "rank 0 records nothing" in job.succeeds().ranks[0].err


@scenario
def nothing_leaks_and_a_fork_stays_out(jobs):
    job = jobs.start(
        """
        import gc
        init()
        store = dist.distributed_c10d._get_default_store()

        def census():
            dist.barrier()
            gc.collect()
            threads = [thread.name for thread in threading.enumerate()]
            found = threads, len(os.listdir("/dev/fd")), store.num_keys()
            dist.barrier()
            return found

        counts = []
        for index in range(3):
            with start(f"run{index}") as run:
                loop = go(run, 5)
                if not (child := os.fork()):
                    os._exit(isinstance(refusal(loop), str))
                assert os.waitpid(child, 0)[1] == 0
                loop.result()
            counts.append(census())
        mark(f"counts{rank}", counts)
        """,
        agent=True,
    ).succeeds()
    for rank in (0, 1):
        (threads, descriptors, keys), _, last = job.marked(f"counts{rank}")
        assert threads == ["MainThread"]
        assert last == [threads, descriptors, keys + 2]  # one empty key per run
    assert [loss(job, f"run{index}") for index in range(3)] == [expected(1, 5, 50)] * 3


@scenario
def flood_loses_nothing_and_stays_bounded(jobs):
    job = jobs.start(
        """
        import resource
        peak_mb = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        init()
        run, before = start(), peak_mb()
        values = {f"m{index}": 100 * rank for index in range(20)}
        for _ in run.steps(range(50_000)):
            run.log(values)
        run.close()
        mark(f"end{rank}", [run.stats()["dropped"], peak_mb() - before])
        """
    ).succeeds()
    for rank in (0, 1):
        dropped, grown_mb = job.marked(f"end{rank}")
        assert dropped == 0
        assert grown_mb < 400 or sys.platform != "linux"
    series = job.read()["train/m19"]
    assert (len(series.steps), set(series.values)) == (50_000, {50})
    assert is_quiet(job), job.err


@pytest.mark.parametrize("name", SCENARIOS)
def test_ranks(outcomes, name):
    outcomes[name].result()


def test_only_a_rank_that_floods_holds_back_the_others():
    pace = Pace()
    for step in range(1, 7):
        pace.take(0, step, 50_000, now=0)
    pace.take(1, 1, 20, now=0)
    pace.review(now=0)
    assert not pace.ahead
    pace.take(1, 1, 50_000, now=0)
    pace.review(now=1)
    assert pace.ahead == {0}
    pace.review(now=3)  # rank 1 has stopped
    assert not pace.ahead


def test_a_flood_in_small_batches_is_a_flood():
    pace = Pace()
    for step in range(1, 3001):
        pace.take(0, step, 100, now=0)
    pace.take(1, 500, 50_000, now=0)
    pace.review(now=1)
    assert pace.ahead == {0}
