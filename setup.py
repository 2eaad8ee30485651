"""Compiles each module that has a `.pxd` file beside it. All else is in pyproject.toml."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# The C types come from the `.pxd` files. Annotations are for people and for mypy.
DIRECTIVES = {
    "annotation_typing": False,
    "infer_types": True,
    "auto_pickle": False,
    "binding": False,
}
FLAGS = [] if os.name == "nt" else ["-O2", "-g0", "-w", "-ffp-contract=off"]


class BuildIfPossible(build_ext):
    """With no working compiler the install still succeeds, and the source runs as it is."""

    def build_extension(self, extension):
        try:
            super().build_extension(extension)
        except Exception as error:
            if os.environ.get("EVBUS_COMPILED") == "1":
                raise
            # A file from an earlier build would no longer fit the other modules.
            built = Path(self.get_ext_fullpath(extension.name))
            for stale in built, Path(*extension.name.split(".")).with_name(built.name):
                stale.unlink(missing_ok=True)
            self.warn(f"{extension.name} is not compiled, so evbus will be slower ({error})")


def extensions():
    for folder, package in ("evbus", ""), ("sinks", "evbus."):
        for path in sorted(Path(folder).rglob("*.pxd")):
            name = package + ".".join(path.with_suffix("").parts)
            yield Extension(name, [path.with_suffix(".py").as_posix()], extra_compile_args=FLAGS)


modules, jobs = [], min(os.cpu_count() or 1, 8)
if os.environ.get("EVBUS_COMPILED") != "0":
    modules = cythonize(
        list(extensions()), build_dir="build/c", compiler_directives=DIRECTIVES, quiet=True
    )
    for module in modules:
        module.optional = True  # so that setuptools does not look for a file that was not built

setup(
    ext_modules=modules,
    cmdclass={"build_ext": BuildIfPossible},
    options={"build_ext": {"parallel": jobs}},
)
