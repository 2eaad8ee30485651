"""The ways in which a user builds on a built-in sink."""

import evbus


class Wrapper(evbus.Sink):
    """Passes each call on, with the rows in a plain list."""

    def __init__(self, *sinks):
        self.sinks = sinks

    def open(self, info):
        for sink in self.sinks:
            sink.open(info)

    def write(self, rows):
        for sink in self.sinks:
            sink.write(list(rows))

    def note(self, note):
        for sink in self.sinks:
            sink.note(note)

    def close(self):
        for sink in self.sinks:
            sink.close()


def subclass(kind):
    class Own(kind):
        def open(self, info):
            super().open(info)

        def write(self, rows):
            super().write(rows)

        def note(self, note):
            super().note(note)

        def close(self):
            super().close()

    return Own


FORMS = {
    "original": lambda kind, **arguments: kind(**arguments),
    "wrapper": lambda kind, **arguments: Wrapper(kind(**arguments)),
    "subclass": lambda kind, **arguments: subclass(kind)(**arguments),
}
