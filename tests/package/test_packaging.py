import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest

import evbus

ROOT = Path(__file__).parents[2]
NOT_SOURCE = shutil.ignore_patterns(
    ".*", "__pycache__", "*.egg-info", "*.so", "*.pyd", "build", "dist", "runs"
)
BUILD = sys.executable, "-m", "build", "--no-isolation"

pytestmark = pytest.mark.timeout(600)  # the first test to need the wheel waits for the compiler
needs_cc = pytest.mark.skipif(os.name == "nt", reason="names the compiler with CC")


def outcome(*command, cwd, **variables):
    """It does not inherit the choice between compiled code and source that the suite runs with."""
    env = {name: value for name, value in os.environ.items() if name != "EVBUS_COMPILED"}
    return subprocess.run(command, cwd=cwd, env=env | variables, capture_output=True, text=True)


def output_of(*command, cwd, **variables):
    process = outcome(*command, cwd=cwd, **variables)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def unpacked(sdist, folder):
    with tarfile.open(sdist) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    [source] = folder.iterdir()
    return source


def wheel_from(sdist, folder, **variables):
    source = unpacked(sdist, folder)
    output_of(*BUILD, "--wheel", cwd=source, **variables)
    [path] = (source / "dist").iterdir()
    return path


def shipped(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


def source_files():
    """By their paths in a wheel."""

    def files(folder):
        paths = (path for path in (ROOT / folder).rglob("*") if path.is_file())
        kept = (
            p for p in paths if "__pycache__" not in p.parts and p.suffix not in (".so", ".pyd")
        )
        return {path.relative_to(ROOT).as_posix() for path in kept}

    return files("evbus") | {f"evbus/{name}" for name in files("sinks")}


class Installed:
    """A wheel in a virtual environment of its own."""

    def __init__(self, wheel, folder):
        venv.create(folder, symlinks=os.name != "nt")
        scripts = folder / ("Scripts" if os.name == "nt" else "bin")
        self.python = shutil.which("python", path=scripts)
        pip = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--python", self.python)
        output_of(*pip, "install", "--no-index", "--no-deps", "--no-compile", wheel, cwd=folder)
        self.evbus = shutil.which("evbus", path=scripts)

        # Lend it our dependencies. A folder named in a .pth file does not have its own .pth files
        # run, so the editable install of the checkout stays out of reach.
        [site_packages] = folder.rglob("site-packages")
        (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        code = "import evbus.sinks; print(evbus.sinks.__file__)"
        assert Path(output_of(self.python, "-c", code, cwd=folder).strip()).is_relative_to(folder)


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    """Of a clean copy of the checkout, built with no network."""
    source = tmp_path_factory.mktemp("packaging") / "source"
    shutil.copytree(ROOT, source, symlinks=True, ignore=NOT_SOURCE)
    output_of(*BUILD, "--sdist", cwd=source)
    [path] = (source / "dist").glob("evbus_ml-*.tar.gz")
    return path


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    """The suite's only compilation. Without optimisation it is several times quicker."""
    return wheel_from(sdist, tmp_path_factory.mktemp("wheel"), CFLAGS="-O0", EVBUS_COMPILED="1")


@pytest.fixture(scope="module")
def pure_wheel(sdist, tmp_path_factory):
    return wheel_from(sdist, tmp_path_factory.mktemp("pure_wheel"), CC="false")


@pytest.fixture(scope="module")
def compiled(wheel, tmp_path_factory):
    return Installed(wheel, tmp_path_factory.mktemp("compiled"))


@pytest.fixture(scope="module")
def pure(pure_wheel, tmp_path_factory):
    return Installed(pure_wheel, tmp_path_factory.mktemp("pure"))


@pytest.fixture(params=["compiled", pytest.param("pure", marks=needs_cc)])
def installed(request):
    return request.getfixturevalue(request.param)


def test_the_wheel_holds_every_source_file_its_compiled_modules_and_nothing_else(wheel):
    sources = source_files()
    stems = {name.removesuffix(".pxd") for name in sources if name.endswith(".pxd")}
    expected = sources | {stem + EXTENSION_SUFFIXES[0] for stem in stems}

    assert shipped(wheel) == expected, "list new packages and data files in pyproject.toml"
    assert stems >= {"evbus/_loop/recorder", "evbus/sinks/_tensorboard/scalars"}
    assert sources >= {
        "evbus/py.typed",
        "evbus/sinks/__init__.py",
        "evbus/_cli/demo/CREDIT.md",
        "evbus/_cli/demo/digits.csv.gz",
    }
    assert not wheel.name.endswith("-any.whl")


@needs_cc
def test_with_no_compiler_the_wheel_holds_the_source_alone(pure_wheel):
    assert shipped(pure_wheel) == source_files()


@needs_cc
@pytest.mark.parametrize(
    ("wanted", "complaint"), [("1", "false"), ("yes", "EVBUS_COMPILED='yes' is not a choice")]
)
def test_a_build_that_cannot_do_as_it_is_told_fails(sdist, tmp_path, wanted, complaint):
    source = unpacked(sdist, tmp_path)
    command = sys.executable, "setup.py", "--quiet", "build_ext"
    process = outcome(*command, cwd=source, CC="false", EVBUS_COMPILED=wanted)
    assert process.returncode != 0
    assert complaint in process.stderr


@needs_cc
def test_a_failed_build_in_place_leaves_no_stale_module(sdist, tmp_path):
    source = unpacked(sdist, tmp_path)
    for stem in ("evbus/_loop/recorder", "sinks/_tensorboard/scalars"):
        (source / (stem + EXTENSION_SUFFIXES[0])).touch()
    output_of(sys.executable, "setup.py", "build_ext", "--inplace", cwd=source, CC="false")
    assert list(source.rglob("*.so")) == []


def test_installing_never_replaces_torch(wheel):
    with zipfile.ZipFile(wheel) as archive:
        [name] = (name for name in archive.namelist() if name.endswith("/METADATA"))
        metadata = archive.read(name).decode().splitlines()
    heavy = [line for line in metadata if line.startswith("Requires-Dist: torch")]
    assert heavy
    assert all("extra ==" in line for line in heavy)


def test_the_sdist_carries_the_licence_the_tests_and_what_the_compiler_needs(sdist):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names >= {"LICENSE", "Makefile", "sinks/__init__.py", "tests/tensorboard_readers.py"}
    declarations = [*(ROOT / "evbus").rglob("*.pxd"), *(ROOT / "sinks").rglob("*.pxd")]
    assert names >= {"setup.py", *(path.relative_to(ROOT).as_posix() for path in declarations)}
    assert not [name for name in names if name.endswith((".c", ".so"))]


@pytest.mark.parametrize(
    ("wanted", "build"), [("", "compiled"), ("1", "compiled"), ("0", "pure Python")]
)
def test_a_compiled_install_runs_either_way_and_says_which(compiled, tmp_path, wanted, build):
    said = output_of(compiled.evbus, "--version", cwd=tmp_path, EVBUS_COMPILED=wanted)
    assert said == f"evbus {evbus.__version__} ({build})\n"

    code = "import evbus._loop.recorder as a, evbus.sinks._tensorboard.scalars as b\n"
    code += "print(a.__file__.endswith('.py'), b.__file__.endswith('.py'))"
    are_source = output_of(compiled.python, "-c", code, cwd=tmp_path, EVBUS_COMPILED=wanted)
    assert are_source.split() == [str(build == "pure Python")] * 2


@needs_cc
def test_an_install_with_no_compiler_says_so_and_cannot_be_forced(pure, tmp_path):
    assert output_of(pure.evbus, "--version", cwd=tmp_path).endswith(" (pure Python)\n")
    forced = outcome(pure.evbus, "--version", cwd=tmp_path, EVBUS_COMPILED="1")
    assert forced.returncode != 0
    assert "EVBUS_COMPILED=1, but this evbus was not compiled" in forced.stderr


def test_the_installed_wheel_runs_the_readmes_first_example(installed, tmp_path):
    example = re.search(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.M | re.S)[1]
    process = outcome(installed.python, "-c", example, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert not re.search(r"evbus:|evbus \[(dropped|sink_failed)", process.stderr)
    run = evbus.read(tmp_path / "runs" / "first")
    assert run.status == "finished"
    assert run["train/loss"].steps == list(range(1, 101))


def test_the_installed_wheel_runs_the_demo(installed, tmp_path):
    output_of(installed.evbus, "demo", "run", "--epochs", "1", cwd=tmp_path)
    run = evbus.read(tmp_path / "run")
    assert run.status == "finished"
    assert len(run["val/loss"].values) == 1


def test_importing_the_drop_ins_loads_no_torch(tmp_path):
    code = "import sys; from evbus.compat import *; print(*sys.modules)"
    loaded = set(output_of(sys.executable, "-c", code, cwd=tmp_path).split())
    assert "evbus.compat" in loaded
    assert "torch" not in loaded


def test_importing_evbus_loads_nothing_heavy(tmp_path):
    code = "import sys, evbus; evbus.AverageMeter().update(1); print(*sys.modules)"
    loaded = set(output_of(sys.executable, "-c", code, cwd=tmp_path).split())
    assert "evbus" in loaded
    assert not loaded & {"comet_ml", "numpy", "rich", "tensorboard", "torch"}
