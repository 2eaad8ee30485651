"""Curves made of characters. A crowded column shows its points' mean, and reaches to a spike."""

from __future__ import annotations

from typing import Final, NamedTuple

import numpy as np

from evbus._cli.screen import Screen, length
from evbus._core.styles import BOLD, DIM, PLAIN, RED, Line
from evbus._core.text import value_of
from evbus._rundir.arrays import Floats, Ints, Mask

_BRAILLE: Final = 0x2800
_BRAILLE_BITS: Final = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])
_ASCII_CELLS: Final = " '.|"  # by the two dots of a cell: none, upper, lower, both
_LABEL_WIDTH: Final = 9
_CROWDED: Final = 4  # a column with more points than this shows their mean
_SPIKE: Final = 1.5  # a point this many usual ranges from its column's mean is drawn all the same
_ROUNDING: Final = 1e-9
_LARGEST: Final = 1e300  # beyond it, differences and sums overflow


_Curve = tuple[Ints, Floats, Floats]  # steps, values, and their weights in a mean


class _Columns(NamedTuple):
    low: Floats
    mean: Floats
    high: Floats
    is_broken: Mask  # it has a NaN or an infinity


def chart(
    screen: Screen, name: str, curve: _Curve, size: tuple[int, int], color: str
) -> list[Line]:
    """A title, the plot's rows, and the steps. Each line is exactly as wide as `size` says."""
    steps, (width, rows) = curve[0], size
    cells = width - _LABEL_WIDTH - 2
    bits = _BRAILLE_BITS if screen.is_unicode else np.array([[1], [2]])
    down, across = bits.shape
    columns = _columns(*curve, cells * across)
    low, high = np.fmin.reduce(columns.low), np.fmax.reduce(columns.high)
    if len(steps) > _CROWDED * len(columns.mean):
        columns = _without_noise(columns)
    dots = _dots(columns, low, high, rows * down).reshape(rows, down, cells, across)
    codes = (dots * bits[:, None, :]).sum((1, 3)).tolist()
    labels = {0: high, rows - 1: low} if _moves(low, high) else {rows // 2: low}
    labels = {} if np.isnan(low) else labels

    indent = (" " * (_LABEL_WIDTH + 2), PLAIN)
    lines: list[Line] = [[indent, (screen.fit(name, cells), BOLD)]]
    for row in range(rows):
        label = value_of(name, labels[row]) if row in labels else ""
        label = label if len(label) <= _LABEL_WIDTH else f"{labels[row]:.1e}"
        axis = screen.glyphs.tick if label else screen.glyphs.axis
        drawn = "".join(
            chr(_BRAILLE + code) if code and screen.is_unicode else _ASCII_CELLS[code]
            for code in codes[row]
        )
        lines.append([(f"{label:>{_LABEL_WIDTH}} {axis}", DIM), (drawn, color)])
    if columns.is_broken.any():
        marks = "".join("x" if cell.any() else " " for cell in columns.is_broken.reshape(cells, -1))
        lines.insert(1, [(f"{'NaN, inf':>{_LABEL_WIDTH}} {screen.glyphs.axis}", DIM), (marks, RED)])
    first, last = f"{steps[0]:,}", f"{steps[-1]:,}"
    lines.append(
        [indent, (screen.fit(f"{first} {last:>{max(cells - len(first) - 1, 0)}}", cells), DIM)]
    )
    return [[*line, (" " * (width - length(line)), PLAIN)] for line in lines]


def sparkline(screen: Screen, curve: _Curve, width: int) -> str:
    """Column means on the scale of all points, so that noise looks flat. `x` is NaN or inf."""
    if len(curve[0]) < 2:
        return ""
    columns, levels = _columns(*curve, width), screen.glyphs.levels
    low, high = np.fmin.reduce(columns.low), np.fmax.reduce(columns.high)
    heights = _scaled(columns.mean, low, high, len(levels)).tolist()
    return "".join(
        "x" if is_broken else levels[height] if height >= 0 else " "
        for height, is_broken in zip(heights, columns.is_broken.tolist(), strict=True)
    )


def _columns(steps: Ints, values: Floats, weights: Floats, count: int) -> _Columns:
    """Divide the curve into `count` columns of equally many steps.

    A column with no point lies on the line between its neighbours. It stays empty if a neighbour
    has no finite point.
    """
    edges = np.linspace(0, steps[-1] - steps[0], 2 * count - 1)[1:-1:2]
    starts = np.append(0, steps.searchsorted(steps[0] + np.floor(edges).astype(np.int64), "right"))
    sizes = np.diff(starts, append=len(steps))
    filled = sizes.nonzero()[0]
    starts, is_finite = starts[filled], np.isfinite(values)
    finite_counts = np.add.reduceat(is_finite, starts, dtype=np.int64)
    values = np.where(is_finite, values.clip(-_LARGEST, _LARGEST), np.nan)
    totals = np.add.reduceat(np.where(is_finite, values * weights, 0), starts)
    divisors = np.add.reduceat(is_finite * weights, starts)
    mean = np.interp(np.arange(count), filled, totals / np.where(finite_counts, divisors, np.nan))
    columns = _Columns(mean.copy(), mean, mean.copy(), np.zeros(count, bool))
    columns.low[filled] = np.fmin.reduceat(values, starts)
    columns.high[filled] = np.fmax.reduceat(values, starts)
    columns.is_broken[filled] = finite_counts < sizes[filled]
    return columns


def _without_noise(columns: _Columns) -> _Columns:
    """Keep only the means and the spikes. Full ranges would paint noise as a solid block."""
    low, mean, high, is_broken = columns
    reach = _SPIKE * np.sort(np.nan_to_num(high - low))[len(mean) // 2]
    low, high = np.where(mean - low > reach, low, mean), np.where(high - mean > reach, high, mean)
    return _Columns(low, mean, high, is_broken)


def _moves(low: float, high: float) -> bool:
    return bool(high - low > _ROUNDING * abs(high))


def _dots(columns: _Columns, low: float, high: float, height: int) -> Mask:
    """Rows of dots from the top. Each column reaches to the one before, so the line is unbroken."""
    bottom, top = (_scaled(edge, low, high, height) for edge in (columns.low, columns.high))
    is_joined = (bottom[1:] >= 0) & (bottom[:-1] >= 0)
    lowered, raised = np.minimum(bottom[1:], top[:-1] + 1), np.maximum(top[1:], bottom[:-1] - 1)
    bottom[1:][is_joined], top[1:][is_joined] = lowered[is_joined], raised[is_joined]
    level = np.arange(height)[::-1, None]
    return np.asarray((bottom <= level) & (level <= top))


def _scaled(values: Floats, low: float, high: float, levels: int) -> Ints:
    """Each value's level from 0 to `levels` - 1, or -1 for NaN. A flat curve is near the middle."""
    share = (values - low) / (high - low) if _moves(low, high) else values * 0 + 0.4
    return np.where(np.isnan(share), -1, np.rint(share * (levels - 1))).astype(np.int64)
