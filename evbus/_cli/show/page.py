"""The sections that `evbus show` prints."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from typing import Final, NamedTuple

from evbus._cli import choosing, loading, pace
from evbus._cli.attempts import since_restart
from evbus._cli.families import Family
from evbus._cli.overview import Overview
from evbus._cli.results import key_results
from evbus._cli.screen import Screen, status_style
from evbus._cli.show import curves
from evbus._core.breakdown import MOST_LISTED, longest_first
from evbus._core.events import Alert
from evbus._core.styles import BOLD, CYAN, DIM, GREEN, MAGENTA, PLAIN, RED, YELLOW, Line
from evbus._core.text import counted, duration, value_of
from evbus._rundir import summary
from evbus._subscribers.prominence import names_an_evaluation
from evbus._values import best
from evbus._values.names import ETA, STEP_TIME

_CHART_WIDTH: Final = 38
_SPARK_WIDTH: Final = 16
_BAR_WIDTH: Final = 30
_MOST_RANKS: Final = 8
_PHASE_WIDTH: Final = 12
_MOST_FAMILIES: Final = 12
_MOST_BESTS: Final = 6
_TROUBLE_LINES: Final = 8
_VERDICT_COLORS: Final = {"compute_bound": GREEN, "unknown": DIM, "failed": RED, "diverged": RED}


class _Room(NamedTuple):
    """How much of each section a page has room for."""

    charts: int
    chart_rows: int
    names: int
    alerts: int
    has_times: bool  # and the best values, and the ranks


def page(run: Overview, screen: Screen) -> list[Line]:
    names = len(run.names) if run.patterns else choosing.MOST_NAMES
    return _page(run, screen, _Room(6 if run.patterns else 4, 6, names, 10, has_times=True))


def frame(run: Overview, screen: Screen) -> list[Line]:
    """As much of the page as the terminal's height allows."""
    for room in (
        _Room(4, 6, 12, 5, has_times=True),
        _Room(2, 5, 8, 3, has_times=True),
        _Room(2, 4, 6, 2, has_times=False),
        _Room(2, 3, 3, 1, has_times=False),
        _Room(0, 0, 3, 1, has_times=False),
    ):
        if len(lines := _page(run, screen, room)) < screen.height:
            break
    return lines


def _facts(run: Overview) -> list[str]:
    found = [f"step {run.step:,}"]
    if run.elapsed_s is not None:
        found.append(f"{duration(run.elapsed_s)} elapsed")
    if run.step_s is not None:
        found.append(f"{duration(run.step_s)} a step")
    eta = run.last.get(ETA) if run.status == "running" else None
    if eta and not eta.time < run.main_attempt.get("started", 0):  # else it is an earlier attempt's
        found.append(f"ETA {duration(eta.value)}")
    world = run.main_attempt.get("environment", {}).get("world_size")
    if type(world) is int and world > 1:
        found.append(f"{world:,} ranks")
    if (attempts := len(loading.all_attempts(run.history))) > 1:
        found.append(f"attempt {run.main_attempt.get('attempt')} of {attempts}")
    if run.total_s and len(since_restart(run.attempts)) > 1:
        found.append(f"{duration(run.total_s)} in all")
    return found


def alert_lines(alerts: list[Alert], screen: Screen) -> list[Line]:
    rows = [[(f"step {a.step:,}", DIM), (screen.fit(a.kind, 16), YELLOW)] for a in alerts]
    leads = screen.table(rows, "><", shrink=[1])
    return [
        line
        for lead, alert in zip(leads, alerts, strict=True)
        for line in screen.paragraph([*lead, ("  ", PLAIN)], alert.text)
    ]


def trouble_lines(run: Overview, screen: Screen, lead: Line) -> list[Line]:
    if run.trouble is None:
        return []
    return _brief(screen.paragraph(lead, run.trouble.text, status_style(run.trouble.kind)), screen)


def _brief(lines: list[Line], screen: Screen) -> list[Line]:
    """Keep the first and last lines, as an exception's message can run to pages."""
    if len(lines) <= _TROUBLE_LINES:
        return lines
    gap = f"{screen.glyphs.ellipsis} --json has all of it"
    return [*lines[: _TROUBLE_LINES - 3], [(gap, DIM)], *lines[-2:]]


def _page(run: Overview, screen: Screen, room: _Room) -> list[Line]:
    status, style = screen.fit(run.outcome, 16), status_style(run.outcome)
    title = screen.fit(run.title, screen.width - len(status) - 2)
    lines: list[Line] = [[(title, BOLD), ("  ", PLAIN), (status, style)]]
    lines += trouble_lines(run, screen, [])
    lines += screen.paragraph([], screen.glyphs.dot.join(_facts(run))) + _commit(run, screen)
    lines += _charts(run, screen, room) + _values(run, screen, room.names)
    lines += _families(run, screen, min(room.names // 2, _MOST_FAMILIES))
    if room.has_times:
        lines += _bests(run, screen) + _times(run, screen) + _ranks(run, screen)
    return lines + _alerts(run, screen, room.alerts) + _verdict(run, screen)


def _commit(run: Overview, screen: Screen) -> list[Line]:
    said = loading.commit_words(run.history)
    return [[(screen.fit(said, screen.width), DIM)]] if said else []


def _charts(run: Overview, screen: Screen, room: _Room) -> list[Line]:
    def with_curves(names: list[str], most: int) -> list[str]:
        return list(itertools.islice((name for name in names if _has_curve(run, name)), most))

    if run.patterns:
        names = with_curves(run.names, room.charts)
    else:
        step_time = with_curves([STEP_TIME], room.charts)
        # Members of families are drawn only if the program has logged nothing else.
        logged = choosing.logged(run.singles) or choosing.logged(run.names)
        names = with_curves(logged, room.charts - len(step_time)) + step_time
    across = 2 if len(names) > 1 and _is_wide(screen) else 1
    size = (screen.width // across, room.chart_rows)
    charts = [
        curves.chart(screen, name, pace.weighted_curve(run.history, name), size, _color(name))
        for name in names
    ]
    lines: list[Line] = []
    for start in range(0, len(charts), across):
        lines += [[], *_side_by_side(charts[start : start + across], size[0])]
    return lines


def _side_by_side(charts: list[list[Line]], width: int) -> list[Line]:
    """A chart with a row for NaNs is taller, so the other gets a blank row under its title."""
    height, blank = max(map(len, charts)), [(" " * width, PLAIN)]
    padded = [[chart[0], *[blank] * (height - len(chart)), *chart[1:]] for chart in charts]
    return [[piece for part in row for piece in part] for row in zip(*padded, strict=True)]


def _has_curve(run: Overview, name: str) -> bool:
    return name in run.history and len(loading.curve(run.history, name)[0]) > 1


def _values(run: Overview, screen: Screen, most: int) -> list[Line]:
    lines = screen.heading("Values")
    if not run.names:
        return [*lines, [("  None match." if run.last else "  Nothing has been logged.", DIM)]]
    if not run.singles:
        return []
    rows = [[(title, DIM) for title in ("", "last", "min", "max", "")]]
    for name in run.singles[:most]:
        steps, values, _ = curve = pace.weighted_curve(run.history, name)
        last, step, low, _, high, _ = summary.of_series(steps, values)
        ends = ["" if end is None else value_of(name, end) for end in (low, high)]
        rows.append(
            [
                (name + run.incomplete.mark(name, step), PLAIN),
                (value_of(name, last), BOLD if math.isfinite(last) else f"{BOLD};{RED}"),
                *((end, DIM) for end in ends),
                (curves.sparkline(screen, curve, _SPARK_WIDTH), _color(name)),
            ]
        )
    align = "<>>><" if _is_wide(screen) else "<>"
    lines += screen.table([row[: len(align)] for row in rows], align, shrink=[0])
    return lines + more_names(len(run.singles) - most, screen)


def _families(run: Overview, screen: Screen, most: int) -> list[Line]:
    if not run.families:
        return []
    rows = [[(title, DIM) for title in ("", "names", "lowest", "highest", "")]]
    rows += [_family(run, family) for family in run.families[:most]]
    align, shrink = ("<>>><", [0, 4]) if _is_wide(screen) else ("<>>>", [0])
    table = screen.table([row[: len(align)] for row in rows], align, shrink)
    more = sum(len(family.members) for family in run.families[most:])
    return screen.heading("Families, by their last values") + table + more_names(more, screen)


def _family(run: Overview, family: Family) -> Line:
    """A family's row. Its last cell names the highest member, or says which are not finite."""
    last = {name: run.last[name].value for name in family.members}
    finite = {name: value for name, value in last.items() if math.isfinite(value)}
    top = max(finite, key=finite.__getitem__, default="")
    ends = [value_of(top, f(finite.values())) if finite else "" for f in (min, max)]
    if broken := [name for name in last if name not in finite]:
        first = broken[0]
        where = f"{len(broken):,} of them" if broken[1:] else family.members[first]
        note = f"{value_of(first, last[first])} in {where}", f"{BOLD};{RED}"
    else:
        note = f"in {family.members[top]}", DIM
    return [(family.pattern, PLAIN), (f"{len(last):,}", DIM), *((e, BOLD) for e in ends), note]


def _bests(run: Overview, screen: Screen) -> list[Line]:
    rows = []
    for name in filter(best.direction, run.names if run.patterns else key_results(run.singles)):
        if point := summary.of_series(*loading.curve(run.history, name)).best(name):
            value, step = point
            when = f"at step {step:,}{run.incomplete.mark(name, step)}"
            rows.append([(name, PLAIN), (value_of(name, value), BOLD), (when, PLAIN)])
    if not rows:
        return []
    shown = rows if run.patterns else rows[:_MOST_BESTS]
    table = screen.table(shown, "<><", shrink=[0])
    return screen.heading("Best") + table + more_names(len(rows) - len(shown), screen)


def more_names(count: int, screen: Screen) -> list[Line]:
    hint = f"and {count:,} more; choose with --names, or list all with --names '*'"
    return screen.paragraph([("  ", PLAIN)], hint, DIM) if count > 0 else []


def _times(run: Overview, screen: Screen) -> list[Line]:
    parts, spans, own_s = run.diagnosis.parts, run.diagnosis.spans, run.diagnosis.overhead_s
    if not (wall_s := run.wall_s) or not (parts or spans):
        return []
    entries = [(name, parts[name], CYAN) for name in longest_first(parts)]
    entries += [
        (f"span {name}", spans[name], MAGENTA) for name in longest_first(spans)[:MOST_LISTED]
    ]
    entries += [("evbus itself", own_s, DIM)] if own_s and "evbus" not in parts else []
    width = min(_BAR_WIDTH, screen.width - 36)
    rows = [
        [
            (name, PLAIN),
            (duration(seconds), PLAIN),
            (f"{seconds / wall_s:.1%}", BOLD),
            (screen.bar(seconds / wall_s, width), color),
        ]
        for name, seconds, color in entries
    ]
    lines = screen.heading(f"Where {duration(wall_s)} went") + screen.table(rows, "<>><", [0])
    if len(spans) > MOST_LISTED:
        lines.append([(f"  and {counted(len(spans) - MOST_LISTED, 'shorter span')}", DIM)])
    return lines


def _ranks(run: Overview, screen: Screen) -> list[Line]:
    ranks, blamed = run.diagnosis.ranks, run.verdict.rank
    longest: dict[str, float] = {}
    for each in ranks:
        for name, seconds in each.phases.items():
            longest[name] = max(seconds, longest.get(name, 0))
    phases = longest_first(longest)[: screen.width // _PHASE_WIDTH - 1]
    if len(ranks) < 2 or not phases:
        return []
    shown = sorted(ranks, key=lambda each: each.rank != blamed)[:_MOST_RANKS]
    rows = [[(title, DIM) for title in ("", *phases)]]
    for each in sorted(shown, key=lambda each: each.rank):
        times = [duration(each.phases[p]) if p in each.phases else "-" for p in phases]
        style = YELLOW if each.rank == blamed else PLAIN
        rows.append([(cell, style) for cell in (f"rank {each.rank}", *times)])
    table = screen.table(rows, "<" + ">" * len(phases), range(1, len(phases) + 1))
    more = [[(f"  and {len(ranks) - len(shown):,} more", DIM)]] if len(ranks) > len(shown) else []
    return screen.heading("Ranks") + table + more


def _alerts(run: Overview, screen: Screen, most: int) -> list[Line]:
    alerts = sorted(run.history.alerts, key=lambda alert: alert.step)
    lines = screen.heading("Alerts")
    if not alerts:
        return [*lines, [("  None.", DIM)]]
    if len(alerts) > most:
        kinds = Counter(alert.kind for alert in alerts[:-most]).most_common(5)
        earlier = f"{len(alerts) - most:,} earlier: {', '.join(f'{n:,} {k}' for k, n in kinds)}"
        lines += screen.paragraph([("  ", PLAIN)], earlier, DIM)
    return lines + alert_lines(alerts[-most:], screen)


def _verdict(run: Overview, screen: Screen) -> list[Line]:
    kind = screen.fit(run.verdict.kind, 16)
    lead = [("  ", PLAIN), (kind, f"{BOLD};{_VERDICT_COLORS.get(kind, YELLOW)}"), ("  ", PLAIN)]
    lines = screen.paragraph(lead, run.verdict.text)
    return screen.heading("Verdict") + (_brief(lines, screen) if run.trouble else lines)


def _is_wide(screen: Screen) -> bool:
    """Whether two charts fit side by side. Tables then show all of their columns too."""
    return screen.width >= 2 * _CHART_WIDTH


def _color(name: str) -> str:
    if choosing.is_measured(name):
        return GREEN
    return MAGENTA if names_an_evaluation(name) else CYAN
