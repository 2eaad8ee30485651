"""Compiles each module that has a `.pxd` file beside it. All else is in pyproject.toml."""

import os
import shutil
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

WANTED = os.environ.get("EVBUS_COMPILED", "")
if WANTED not in ("", "0", "1"):
    raise SystemExit(f"EVBUS_COMPILED={WANTED!r} is not a choice; set it to 0 or 1, or unset it")

# The C types come from the `.pxd` files. Annotations are for people and for mypy.
DIRECTIVES = {
    "annotation_typing": False,
    "infer_types": True,
    "auto_pickle": False,
    "binding": False,
}
FLAGS = [] if os.name == "nt" else ["-g0", "-w", "-ffp-contract=off", "-fno-plt"]
if FLAGS and "-O" not in os.environ.get("CFLAGS", ""):
    FLAGS.append("-O2")

GENERATED = Path("build", "c")
SOURCES = {
    package + ".".join(path.with_suffix("").parts): path.with_suffix(".py")
    for folder, package in [("evbus", ""), ("sinks", "evbus.")]
    for path in sorted(Path(folder).rglob("*.pxd"))
}


class BuildIfPossible(build_ext):
    """With no working compiler the install still succeeds, and the source runs as it is."""

    def build_extensions(self):
        try:
            self.try_compiler()
            self.translate()
            super().build_extensions()
        except (CCompilerError, ExecError, PlatformError) as error:
            if WANTED == "1":
                raise
            for extension in self.extensions:
                extension.optional = True  # so that setuptools does not look for its file
                Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
            self.warn(f"evbus is not compiled, so it will be slower ({error})")

    def copy_extensions_to_source(self):
        """A file from an earlier build would hide its source, even if this build has failed."""
        for extension in self.extensions:
            Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
        super().copy_extensions_to_source()

    def try_compiler(self):
        """Before Cython spends its time."""
        probe = Path(self.build_temp, "probe.c")
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.write_text("#include <Python.h>\n")
        self.compiler.compile([str(probe)], output_dir=self.build_temp)

    def translate(self):
        # Cython finds a `.pxd` by its module's name, and an sdist lacks the link evbus/sinks.
        declarations = GENERATED / "include"
        shutil.rmtree(declarations, ignore_errors=True)
        for name, source in SOURCES.items():
            copy = declarations.joinpath(*name.split(".")).with_suffix(".pxd")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source.with_suffix(".pxd"), copy)
        translated = cythonize(
            self.extensions,
            build_dir=str(GENERATED),
            include_path=[".", str(declarations)],
            compiler_directives=DIRECTIVES,
            quiet=True,
        )
        sources = {extension.name: extension.sources for extension in translated}
        for extension in self.extensions:
            extension.sources = sources[extension.name]


setup(
    ext_modules=[
        Extension(name, [source.as_posix()], extra_compile_args=FLAGS)
        for name, source in SOURCES.items()
        if WANTED != "0"
    ],
    cmdclass={"build_ext": BuildIfPossible},
    options={"build_ext": {"parallel": min(os.cpu_count() or 1, 8)}},
)
