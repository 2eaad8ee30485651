"""What ran: the commit and the packages."""

import importlib.metadata
import json
import os
import subprocess
import sys

import pytest

SCRIPT = """
import sys, evbus, numpy
with evbus.Run(sys.argv[1], sinks=[]):
    import pygments
"""


def git(folder, *words):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    done = subprocess.run(["git", *who, *words], cwd=folder, check=True, capture_output=True)
    return done.stdout.decode().strip()


def record(script, directory, **environment):
    command = [sys.executable, script, directory]
    done = subprocess.run(
        command, cwd=directory.parent, env=os.environ | environment, capture_output=True, check=True
    )
    assert done.stderr == b""
    return json.loads((directory / "run.json").read_bytes())


@pytest.fixture
def script(tmp_path):
    (tmp_path / "code" / "bin").mkdir(parents=True)
    script = tmp_path / "code" / "bin" / "train.py"
    script.write_text(SCRIPT)
    git(tmp_path / "code", "init", "-b", "wider")
    git(tmp_path / "code", "add", ".")
    git(tmp_path / "code", "commit", "-m", "First")
    return script


def test_the_commit_is_that_of_the_script_and_each_attempt_has_its_own(script, tmp_path):
    commit = git(script.parent, "rev-parse", "HEAD")
    (script.parent / "untracked.txt").touch()
    record(script, tmp_path / "run")
    script.write_text(SCRIPT + "# changed\n")
    git(script.parent, "checkout", "--detach")
    found = record(script, tmp_path / "run")
    assert [attempt["git"] for attempt in found["attempts"]] == [
        {"commit": commit, "branch": "wider", "dirty": False},
        {"commit": commit, "branch": None, "dirty": True},
    ]
    assert found["git"] == found["attempts"][1]["git"]


def test_no_git_is_no_fault_and_the_packages_are_those_imported(script, tmp_path):
    found = record(script, tmp_path / "run", PATH=str(tmp_path))
    assert found["git"] is None
    for name in "numpy", "pygments", "anyio", "orjson":  # anyio has no __version__
        assert found["packages"][name] == importlib.metadata.version(name)
    assert not {"torch", "json", "pytest"} & found["packages"].keys()


def test_a_token_in_a_branch_name_is_redacted(script, tmp_path):
    git(script.parent, "checkout", "-b", "try/hf_" + "a" * 34)
    assert record(script, tmp_path / "run")["git"]["branch"] == "try/[redacted]"
