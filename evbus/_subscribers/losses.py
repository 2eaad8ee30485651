"""Faults and losses on stderr, whatever the run's sinks are, so that nothing is lost silently."""

from __future__ import annotations

import sys

from evbus._bus.internal import Handlers
from evbus._bus.worker import Job, Worker
from evbus._core.streams import write_line
from evbus._core.text import printable
from evbus.sinks._base import Note, tells_of_lost_data


class LossesToStderr:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker

    def handlers(self) -> Handlers:
        return {Note: self._note}

    def say(self, line: str) -> None:
        self.worker.offer(Job("write", _print, line, nbytes=256 + len(line)))

    def _note(self, note: Note) -> None:
        if tells_of_lost_data(note):
            self.say(note.text)


def _print(line: str) -> None:
    write_line(sys.stderr, printable(line))
