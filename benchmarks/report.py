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
_TORCH_WORKLOADS = {
    "torch-log": "1 ms, log only",
    "torch-full": "1 ms, full step",
    "torch-20-log": "20 ms, log only",
    "torch-20-full": "20 ms, full step",
}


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
    slowdowns = {
        name: {title: results.slowdown_percent(name, w) for w, title in _TORCH_WORKLOADS.items()}
        for name in names
    }
    yield "Added to a torch step, % (95% interval)", slowdowns


def _evbus_tables(results: Results, plan: Plan) -> Iterator[Table]:
    batches = {
        title: {"measured": (name, "cpu_us"), 'stats()["overhead_s"]': (name, "own_estimate_us")}
        for name, title in _BATCHES.items()
    }
    shares = {
        f"{ms} ms": {
            "%": (f"share-{ms}", "percent"),
            "calls, µs": (f"share-{ms}", "calls_us"),
            "background, µs": (f"share-{ms}", "background_us"),
            "plain step, ms": (f"share-{ms}", "plain_step_ms"),
        }
        for ms in (1, 20)
    }
    others = {
        **{
            f"torch step ({t}), plain, ms": (w, "plain_step_ms")
            for w, t in _TORCH_WORKLOADS.items()
        },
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
        "evbus: its own share of a torch step, full step": shares,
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
