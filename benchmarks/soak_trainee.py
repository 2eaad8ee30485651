"""The program that `benchmarks.soak` kills: a loop with checkpoints that resumes by itself.

After each step it appends the step and the time to a witness file, which evbus never sees.
"""

import json
import os
import resource
import signal
import sys
import time
from pathlib import Path

import evbus

CHECKPOINT_EVERY = 40
VALIDATE_EVERY = 25
_STEP_S = 0.004


def loss(attempt: int, step: int) -> float:
    """Exact in float32, and different for each attempt that trains a step."""
    return step + attempt % 128 / 128


def checkpoint_step(scratch: Path) -> int:
    path = scratch / "checkpoint.json"
    return json.loads(path.read_text())["step"] if path.exists() else 0


def offset(rank: int, world: int) -> int:
    """What a rank adds to the loss. It cancels out in the mean of all ranks, and only there."""
    return 8 * (2 * rank - world + 1)


def witness(scratch: Path, rank: int) -> Path:
    return scratch / f"witness-{rank}.txt"


def train(scratch: Path, attempt: int, steps: int) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # SIGXCPU would leave a core file
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if world > 1:
        import torch.distributed  # noqa: F401  # which has the store's client
    checkpoint, draft = scratch / "checkpoint.json", scratch / "checkpoint.tmp"
    with witness(scratch, rank).open("wb", 0) as own, evbus.Run(scratch / "run") as run:
        if checkpoint.exists():
            run.load_state_dict(json.loads(checkpoint.read_text()))
        for _ in run.steps(range(steps)):
            time.sleep(_STEP_S)
            value = loss(attempt, run.step) + offset(rank, world)
            run.log({"loss": value})
            own.write(f"{run.step} {time.time():.6f}\n".encode())
            while any(witness(scratch, r).stat().st_size < own.tell() for r in range(world)):
                time.sleep(0.001)  # in place of a collective, which a dead rank would break
            if run.step % VALIDATE_EVERY == 0:
                for _ in run.steps(range(2), split="val"):
                    run.log({"loss": value})
            if run.step % CHECKPOINT_EVERY == 0 and rank == 0:
                with run.paused("checkpoint"):
                    draft.write_text(json.dumps(run.state_dict()))
                    draft.replace(checkpoint)


if __name__ == "__main__":
    train(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
