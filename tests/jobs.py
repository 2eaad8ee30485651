"""Jobs of several ranks on 127.0.0.1, for tests to start, signal and bury.

Importing torch costs seconds, so one process does it and every other is a fork of that one:

    def test_two_ranks(jobs):  # from tests.jobs import forker, jobs
        job = jobs.start("init(); train(start())", ranks=2).succeeds()
        assert job.read().status == "finished"

A script begins with `children.PRELUDE` and the one below, and runs in the job's folder.
"""

import json
import os
import secrets
import signal
import socket
import subprocess
import textwrap
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import evbus
from tests import children
from tests.children import until

PRELUDE = """\
import json, torch, torch.distributed as dist
rank, world = int(os.environ.get("TEST_RANK", os.environ.get("RANK", 0))), {world}

def init():
    dist.init_process_group("gloo")

def mark(name, value=None):
    with open(f"{{name}}.{{os.getpid()}}", "w") as file:
        json.dump(value, file)
    os.rename(file.name, f"{{name}}.mark")

def wait_for(name):
    while not os.path.exists(f"{{name}}.mark"):
        time.sleep(0.01)

"""

# A keeper stands between it and each script, to write down the pid and the exit code.
FORKER = """\
import gc, json, os, runpy, signal, sys
import torch, torch.distributed.run, evbus._run.wiring
torch.set_num_threads(1)
gc.freeze()

def write(path, number):
    with open(f"{path}.part", "w") as file:
        file.write(str(number))
    os.rename(file.name, path)

signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for line in sys.stdin:
    if os.fork() == 0:
        break
else:
    os._exit(0)
stem, sys.argv, variables = json.loads(line)
signal.signal(signal.SIGCHLD, signal.SIG_DFL)
os.setsid()
if pid := os.fork():
    write(f"{stem}.pid", pid)
    write(f"{stem}.code", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)
os.chdir(os.path.dirname(stem))
os.environ.update(variables)
for number, path in enumerate([os.devnull, f"{stem}.out", f"{stem}.err"]):
    os.dup2(os.open(path, os.O_RDWR), number)
sys.path.insert(0, os.getcwd())
runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
"""

STORE = """\
import os, socket, time, torch, torch.distributed as dist
port = int(os.environ["MASTER_PORT"])
listener = socket.create_server(("127.0.0.1", port))
options = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
if "2.4" <= torch.__version__ < "2.7":  # whose default server takes no socket
    options["use_libuv"] = False
store = dist.TCPStore("127.0.0.1", port, is_master=True, **options)
open("store.mark", "w").close()
time.sleep(600)
"""

# Once its ranks have ended, a node's launcher may complain that another node's store went first.
TORCHRUN = """
import os
from torch.distributed.elastic.agent.server.api import SimpleElasticAgent as Agent
from torch.distributed.run import main

def part_quietly(agent, part=Agent._exit_barrier):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    part(agent)

Agent._exit_barrier = part_quietly
main()
"""


def free_port():
    """Below those that the system gives out, which another socket may get before the job binds."""
    while True:
        port = 10_000 + secrets.randbelow(22_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Process:
    """One fork, in a session of its own. It prints to files."""

    def __init__(self, stem):
        self._stem = stem

    def _file(self, suffix):
        return Path(f"{self._stem}.{suffix}")

    @property
    def pid(self):
        until(self._file("pid").exists)
        return int(self._file("pid").read_text())

    @property
    def out(self):
        lines = self._file("out").read_text().splitlines(keepends=True)
        return "".join(line for line in lines if not line.startswith("[Gloo] Rank"))

    @property
    def err(self):
        lines = self._file("err").read_text().splitlines(keepends=True)
        return "".join(line for line in lines if "hostname of the client socket" not in line)

    @property
    def code(self):
        """None while it runs. Negative for a signal."""
        return int(self._file("code").read_text()) if self._file("code").exists() else None

    def wait(self):
        until(lambda: self.code is not None)
        return self.code

    def send(self, number):
        assert self.code is None, self.err
        os.kill(self.pid, number)

    def bury(self):
        """Its descendants too, since torchrun gives each rank a session of its own."""
        doomed = [self.pid] if self.code is None else []
        for pid in doomed:
            for listing in Path(f"/proc/{pid}/task").glob("*/children"):
                with suppress(OSError):
                    doomed += map(int, listing.read_text().split())
        for pid in doomed:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.wait()


class Job:
    def __init__(self, folder, port):
        self.folder, self.port = folder, port
        self.ranks = []  # processes: under torchrun, its agents
        self.store = None  # the process that stands in for torchrun's agent

    @property
    def out(self):
        return "".join(process.out for process in self.ranks)

    @property
    def err(self):
        return "".join(process.err for process in self.ranks)

    def succeeds(self):
        until(lambda: any(p.code for p in self.ranks) or all(p.code == 0 for p in self.ranks))
        assert all(process.code == 0 for process in self.ranks), self.err
        return self

    def mark(self, name):
        """Ends the scripts' `wait_for(name)`."""
        (self.folder / f"{name}.mark").write_text("null")

    def marked(self, name):
        """Waits for a script's `mark(name, value)`, and gives the value."""
        path = self.folder / f"{name}.mark"
        until(lambda: path.exists() or all(p.code is not None for p in self.ranks))
        assert path.exists(), self.err
        return json.loads(path.read_text())

    def read(self, directory="run"):
        return evbus.read(self.folder / directory)

    def log(self, directory="run"):
        return (self.folder / directory / "train.log").read_text()


class Jobs:
    def __init__(self, folder, forker):
        self._folder, self._forker, self._started = folder, forker, []

    def start(self, source, ranks=2, *, name="job", agent=False, variables=None):
        """Forks the ranks, with the variables of `env://` or else with `variables(rank, port)`.

        With `agent`, the store is in a process of its own, as under torchrun. Pass an earlier job
        for it to restart on that job's store.
        """
        job = self._prepare(source, ranks, name)
        if isinstance(agent, Job):
            job.port, job.store = agent.port, agent.store
        elif agent:
            (job.folder / "store.py").write_text(STORE)
            (job.folder / "store.mark").unlink(missing_ok=True)
            job.store = self._fork(job, ["store.py"], {"MASTER_PORT": job.port})
            until((job.folder / "store.mark").exists)
        for rank in range(ranks):
            given = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks}
            given |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": job.port}
            given |= {"TORCHELASTIC_USE_AGENT_STORE": "True"} if agent else {}
            given |= {"TORCHELASTIC_RESTART_COUNT": 0} if agent else {}  # which torch 2.1 reads
            given = variables(rank, job.port) if variables else given
            given |= {"TEST_RANK": rank, "TEST_PORT": job.port}
            job.ranks.append(self._fork(job, ["program.py"], given))
        return job

    def torchrun(self, source, ranks=2, *arguments, nodes=1, name="job"):
        """The real launcher, with `ranks` on each node. Every rank imports torch anew."""
        job = self._prepare(source, ranks * nodes, name)
        (job.folder / "torchrun.py").write_text(TORCHRUN)
        for node in range(nodes):
            argv = ["torchrun.py", f"--nproc-per-node={ranks}", f"--nnodes={nodes}"]
            argv += [f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={job.port}"]
            job.ranks.append(self._fork(job, [*argv, *arguments, "program.py"], {}))
        return job

    def alone(self, source, *arguments, name="job", variables=None):
        """One process, which runs `source` as it is, with no prelude."""
        job = Job(self._folder / name, None)
        job.folder.mkdir(exist_ok=True)
        (job.folder / "program.py").write_text(source)
        job.ranks.append(self._fork(job, ["program.py", *arguments], variables or {}))
        return job

    def bury(self):
        for process in self._started:
            process.bury()

    def _prepare(self, source, world, name):
        job = Job(self._folder / name, free_port())
        job.folder.mkdir(exist_ok=True)
        script = children.PRELUDE + PRELUDE.format(world=world) + textwrap.dedent(source)
        (job.folder / "program.py").write_text(script)
        return job

    def _fork(self, job, argv, variables):
        stem = job.folder / f"process{len(self._started)}"
        for suffix in ("out", "err"):
            Path(f"{stem}.{suffix}").touch()
        variables = {name: str(value) for name, value in variables.items()}
        print(json.dumps([str(stem), argv, variables]), file=self._forker.stdin, flush=True)
        self._started.append(Process(stem))
        return self._started[-1]


@contextmanager
def _forking(source):
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    env |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    env["GLOO_SOCKET_IFNAME"] = next(n for _, n in socket.if_nameindex() if n.startswith("lo"))
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # compiling would be most of each start
    command = [children.PYTHON, "-c", source]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, text=True) as process:
        yield process


@pytest.fixture(scope="module")
def forker():
    with _forking(FORKER) as process:
        yield process


@pytest.fixture(scope="module", name="forker")
def training_forker():
    """Import it in place of `forker` where scripts make an optimizer, which loads the compiler."""
    with _forking(f"import torch._dynamo\n{FORKER}") as process:
        yield process


@pytest.fixture
def jobs(tmp_path, forker):
    """No process that it starts outlives the test."""
    started = Jobs(tmp_path, forker)
    yield started
    started.bury()
