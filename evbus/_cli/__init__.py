"""The `evbus` command. Each subcommand is a package with a `register` function."""

from __future__ import annotations

import argparse
import errno
import os
import sys
from collections.abc import Sequence

from evbus._cli import compare, demo, export, ls, report, show
from evbus._cli.errors import CommandError
from evbus._cli.output import discard_stdout
from evbus._compiled import IS_COMPILED
from evbus._core.text import one_line
from evbus._core.version import VERSION

_INTERRUPTED = 130  # what a shell reports for Ctrl-C
_PIPE_CLOSED = 141  # and for SIGPIPE
_CLOSED_PIPE_ERRNO = errno.EINVAL if os.name == "nt" else errno.EPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help()
        return 0
    try:
        arguments.execute(arguments)
        print(end="", flush=True)  # so that a closed pipe is found here, and not at exit
    except OSError as error:
        if error.errno != _CLOSED_PIPE_ERRNO or error.filename:
            raise
        discard_stdout()
        return _PIPE_CLOSED
    except CommandError as error:
        print(f"evbus {arguments.command}: {one_line(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="evbus", description="Log every step of a PyTorch training loop for almost nothing."
    )
    build = "compiled" if IS_COMPILED else "pure Python"
    parser.add_argument("--version", action="version", version=f"evbus {VERSION} ({build})")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    demo.register(commands)
    ls.register(commands)
    show.register(commands)
    compare.register(commands)
    report.register(commands)
    export.register(commands)
    return parser
