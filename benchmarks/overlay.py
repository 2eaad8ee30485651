"""How long the report of many runs takes to write, and to open in Chromium.

    python -m benchmarks.overlay --runs 50 --steps 10000

The time to open includes starting the browser, and ends when the charts in view are drawn.
"""

from __future__ import annotations

import argparse
import math
import os
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import evbus


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--steps", type=int, default=10_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        folder, page = Path(temporary, "runs"), Path(temporary, "runs.html")
        for seed in range(arguments.runs):
            _record(folder / f"run{seed}", seed, arguments.steps)
        _timed("write", [sys.executable, "-m", "evbus", "report", str(folder), "-o", str(page)])
        megabytes = page.stat().st_size / 1e6
        print(f"{arguments.runs} runs of {arguments.steps:,} steps: {megabytes:.1f} MB")
        if chromium := shutil.which("chromium") or shutil.which("chromium-browser"):
            flags = ["--headless", "--disable-gpu", "--disable-background-networking"]
            flags += [
                "--host-resolver-rules=MAP * ~NOTFOUND",
                f"--user-data-dir={temporary}/profile",
            ]
            flags += ["--window-size=1280,1400", "--virtual-time-budget=5000", "--dump-dom"]
            flags += ["--no-sandbox"] * (os.geteuid() == 0)
            shown = _timed("open", [chromium, *flags, page.as_uri()])
            curves = shown.partition('<script id="data"')[0].count('class="js-line"')
            if curves < arguments.runs:
                sys.exit(f"only {curves} curves were drawn")
            print(f"{curves} curves were drawn")


def _record(directory: Path, seed: int, steps: int) -> None:
    noise = random.Random(seed)
    lr = 10 ** noise.uniform(-4, -2)
    with evbus.Run(directory, config={"lr": lr, "seed": seed}, sinks=[]) as run:
        for step in run.steps(range(1, steps + 1), size=32):
            loss = 0.2 + 2 * math.exp(-lr * step)
            run.log({"loss": loss * noise.uniform(0.8, 1.2), "grad_norm": noise.random(), "lr": lr})
            run.count({"tokens": noise.randrange(3_000, 4_000)})
            if step % 500 == 0:
                run.log({"val/loss": loss + 0.1, "val/acc": 1 - loss / 2.5})


def _timed(label: str, command: list[str]) -> str:
    def cpu_s() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    started_s, used_s = time.perf_counter(), cpu_s()
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    print(f"{label}: {time.perf_counter() - started_s:.1f} s, with {cpu_s() - used_s:.1f} s of CPU")
    return done.stdout


if __name__ == "__main__":
    main()
