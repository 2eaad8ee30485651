"""The results as tables for people."""

from collections.abc import Iterator, Mapping

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from benchmarks import display
from benchmarks.display import cell, number
from benchmarks.document import Document
from benchmarks.plan import Plan
from benchmarks.results import Estimate, Key, Results
from benchmarks.targets import targets
from benchmarks.workloads import OWN, YARDSTICKS

Cells = Mapping[str, Mapping[str, Estimate | None]]
Columns = Mapping[str, tuple[str, str]]  # each with its workload and figure

_COMPARISONS: dict[str, Columns] = {
    "Time in the call, µs": {
        "p50": ("call", "p50_us"),
        "p99": ("call", "p99_us"),
        "max": ("call", "max_us"),
        "paced, p50": ("paced", "p50_us"),
        "paced, p99": ("paced", "p99_us"),
    },
    "CPU per step by number of floats, µs": {
        "1": ("log-1", "cpu_us"),
        "10": ("log", "cpu_us"),
        "100": ("log-100", "cpu_us"),
        "1,000": ("log-1000", "cpu_us"),
    },
    "CPU per step in other loops, µs": {
        "tensors": ("tensors", "cpu_us"),
        "paced": ("paced", "cpu_us"),
        "full step": ("full", "cpu_us"),
    },
    "A 5 ms step on a disk that stalls for 200 ms, in ms": {
        "p99, no stalls": ("stalled-disk", "p99_ms"),
        "p99, stalls": ("stalled-disk", "stalled_p99_ms"),
        "max, stalls": ("stalled-disk", "stalled_max_ms"),
    },
    "Added to a torch step, %": {
        "1 ms, log only": ("log-1ms", "percent"),
        "1 ms, full step": ("full-1ms", "percent"),
        "20 ms, full step": ("full-20ms", "percent"),
    },
    "Idling": {"% of a core": ("idle", "core_percent")},
}
_BATCHES = {
    "log": "log only",
    "loop": "steps and log",
    "events": "three published events",
    "full": "full step",
    "accumulate": "accumulate=4",
    "count": "with count()",
    "alternate": "alternating keys",
}
_SUMMARY: Columns = {
    "time in the call, µs": ("call", "p50_us"),
    "CPU per step, µs": ("log", "cpu_us"),
    "with 100 floats": ("log-100", "cpu_us"),
    "with 1,000": ("log-1000", "cpu_us"),
    "as a full step": ("full", "cpu_us"),
    "added to 1 ms, %": ("log-1ms", "percent"),
    "as a full step, %": ("full-1ms", "percent"),
    "p99 on a stalling disk, ms": ("stalled-disk", "stalled_p99_ms"),
}


def summary(document: Document) -> list[RenderableType]:
    """What a user needs: one table of medians, with evbus first."""
    results = document.results
    names = sorted(document.titles.keys() - {"none"}, key=[*OWN, *document.titles].index)
    table = display.table("Logging ten floats a step", *_SUMMARY)
    for name in names:
        if any((row := _row(results, name, _SUMMARY)).values()):
            cells = [number(each.value) if each else "-" for each in row.values()]
            table.add_row(Text(document.titles[name]), *cells)
    return [table, Text(f"{document.setting}.")]


def render(document: Document) -> Iterator[RenderableType]:
    results, plan = document.results, document.plan
    yield Text(
        f"{document.setting}\n"
        "Ten floats a step unless stated. CPU counts all threads, helper processes and closing. "
        f"Rounds: {plan.repeats}. Brackets hold their range; a figure without is from one round.\n"
    )
    if document.not_installed:
        yield Text(f"Not installed, so left out: {', '.join(document.not_installed)}.\n")

    wins = display.table("Where a peer beats evbus", "evbus", "peers")
    for title, cells in _comparisons(document):
        yield from _table(title, {document.titles[name]: row for name, row in cells.items()})
        for column, own in cells.get("evbus", {}).items():
            ahead = [
                f"{document.titles[name]}: {number(theirs.value)}"
                for name, row in cells.items()
                if name not in OWN + YARDSTICKS
                if own and (theirs := row[column]) and theirs.value < own.value
            ]
            if own and ahead:
                wins.add_row(Text(f"{title}: {column}"), number(own.value), Text("; ".join(ahead)))
    if wins.row_count:
        yield wins
    yield from _evbus_tables(results, plan)

    points = sum(sample.points_verified for sample in results.samples)
    yield Text(f"Read back and found right: {points:,} points.\n")
    yield display.targets_table(targets(results, plan))
    for failure in document.failures:
        yield Text(f"FAILED {failure}", "red")


def _comparisons(document: Document) -> Iterator[tuple[str, Cells]]:
    """The tables with a row for each contender's name. Less is better in all of them."""
    results, names = document.results, document.titles
    for title, columns in _COMPARISONS.items():
        yield title, {name: _row(results, name, columns) for name in names}


def _evbus_tables(results: Results, plan: Plan) -> Iterator[Table]:
    batches = {
        title: {"measured": (name, "cpu_us"), 'stats()["overhead_s"]': (name, "own_estimate_us")}
        for name, title in _BATCHES.items()
    }
    shares = {
        f"{ms} ms": {
            "%": (f"full-{ms}ms", "percent"),
            "calls, µs": (f"full-{ms}ms", "calls_us"),
            "background, µs": (f"full-{ms}ms", "background_us"),
            "plain step, ms": (f"full-{ms}ms", "plain_step_ms"),
        }
        for ms in (1, 20)
    }
    others = {
        "p99 of a 5 ms step, with a sink that keeps up, ms": ("stalled-sink", "p99_ms"),
        "p99 of a 5 ms step, with a sink that stalls, ms": ("stalled-sink", "stalled_p99_ms"),
        "evbus.span with no run, ns": ("no-run", "span_ns"),
        "an empty context manager, ns": ("no-run", "empty_context_ns"),
        "@evbus.timed with no run, ns": ("no-run", "timed_ns"),
        "an empty wrapper, ns": ("no-run", "empty_wrapper_ns"),
        f"peak MiB with torch, {plan.short_run_steps:,} steps": ("memory-short", "peak_mib"),
        f"peak MiB with torch, {plan.long_run_steps:,} steps": ("memory-long", "peak_mib"),
    }
    for title, rows in {
        "evbus: CPU per batch, µs": batches,
        "evbus: added to a torch step, full step": shares,
        "evbus: other figures": {label: {"measured": source} for label, source in others.items()},
    }.items():
        yield from _table(
            title, {label: _row(results, "evbus", row) for label, row in rows.items()}
        )


def _row(results: Results, contender: str, columns: Columns) -> dict[str, Estimate | None]:
    return {title: results.figure(Key(contender, *source)) for title, source in columns.items()}


def _table(title: str, cells: Cells) -> Iterator[Table]:
    """A table of the rows and columns that hold something, or no table."""
    rows = {label: row for label, row in cells.items() if any(row.values())}
    if rows:
        columns = [c for c in next(iter(rows.values())) if any(row[c] for row in rows.values())]
        table = display.table(title)
        for column in columns:
            table.add_column(Text(column), justify="right")
        for label, row in rows.items():
            table.add_row(Text(label), *(cell(row[column]) for column in columns))
        yield table
