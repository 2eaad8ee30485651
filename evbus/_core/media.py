"""Images, audio, histograms and text, as values for `log`.

Making one checks and copies its data. All arithmetic is left to the methods, which sinks call on
their own threads.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Final, Literal, NamedTuple

from evbus._core import arrays, checks, ranges
from evbus._core.text import encodable
from evbus._core.warn import warn

if TYPE_CHECKING:
    from numpy.typing import NDArray

_LAYOUTS: Final = ("HW", "CHW", "HWC", "NHW", "NCHW", "NHWC")  # in the order they are guessed
_CHANNELS: Final = (1, 3, 4)
_GAP: Final = 2  # pixels between a grid's tiles
_MAX_BINS: Final = 10_000
_MAX_SAMPLE_RATE: Final = 10_000_000
_BLOCK: Final = 1 << 18  # values of a histogram that are widened to float64 at a time


class Media:
    """What the four kinds have in common."""

    __slots__ = ()

    @property
    def _nbytes(self) -> int:
        """The size of the data that it keeps."""
        raise NotImplementedError


class Image(Media):
    """A tensor or array, a PIL image or a matplotlib figure. A batch becomes a grid.

    `layout` is `HW`, `CHW`, `HWC`, `NHW`, `NCHW` or `NHWC`, by default the first that fits.
    `value_range` is the values of black and white: by default 0 and 1, or 0 and 255 for integers.
    `"auto"` takes the lowest and highest of the data.
    """

    __slots__ = ("_batch", "_range", "caption")

    def __init__(
        self,
        data: Any,
        *,
        caption: str | None = None,
        layout: str | None = None,
        value_range: tuple[float, float] | Literal["auto"] | None = None,
    ) -> None:
        self.caption = _caption(caption)
        if isinstance(data, (list, tuple)) and data and not arrays.is_a(data[0], "torch", "Tensor"):
            drawn = list(map(_drawn, data))
            data = data if any(item is None for item in drawn) else drawn
            if data is drawn:
                layout = "NHWC" if _has_bands(drawn[0]) else "NHW"
        elif (picture := _drawn(data)) is not None:
            data, layout = picture, "HWC" if _has_bands(picture) else "HW"
        wanted = "a tensor, an array, a PIL image, a matplotlib figure, or a list of one size"
        array = arrays.snapshot(data, "Image", wanted)
        if value_range is None and _is_list_with(data, "dtype", "mode"):
            array = ranges.on_one_scale(array, data)
        if layout is None and array.ndim == 3 and _is_list_with(data, "shape"):
            layout = "NHW"  # three or four of them are no colours
        self._batch = _as_nhwc(array, layout)
        self._range = ranges.checked(value_range, array.dtype)
        if value_range is None and ranges.misfits(array):
            white = ranges.white_of(array.dtype)
            warn(
                f"Image() shows {array.dtype} from 0 to {white}, so much of this one "
                "is plain black or white; pass value_range='auto', or black and white, as (-1, 1)"
            )

    @property
    def _nbytes(self) -> int:
        return self._batch.nbytes + len(self.caption or "")

    @property
    def _shape(self) -> tuple[int, int, int]:
        """Of `pixels()`."""
        count, height, width, channels = self._batch.shape
        columns = math.ceil(math.sqrt(count))
        rows = math.ceil(count / columns)
        return rows * (height + _GAP) - _GAP, columns * (width + _GAP) - _GAP, channels

    def pixels(self) -> NDArray[Any]:
        """Height by width by 1, 3 or 4 channels, as uint8. NaN is black."""
        import numpy as np

        batch, (low, high) = self._batch, self._range or ranges.extremes(self._batch)
        if batch.dtype != np.uint8 or (low, high) != (0, 255):
            with np.errstate(all="ignore"):
                scaled = batch.astype(np.promote_types(batch.dtype, np.float32))
                scaled -= low
                scaled *= 255 / (high - low)
                batch = np.fmin(np.fmax(scaled, 0), 255).round().astype(np.uint8)
        count, height, width, _ = batch.shape
        if count == 1:
            return np.ascontiguousarray(batch[0])
        grid, tall, wide = np.zeros(self._shape, np.uint8), height + _GAP, width + _GAP
        columns = (grid.shape[1] + _GAP) // wide
        for index, tile in enumerate(batch):
            top, left = index // columns * tall, index % columns * wide
            grid[top : top + height, left : left + width] = tile
        return grid

    def __repr__(self) -> str:
        count, height, width, channels = self._batch.shape
        return f"<evbus.Image: {count} of {height}x{width}x{channels}>"


class Audio(Media):
    """One clip, mono or stereo, with time on its longer axis: floats in [-1, 1], or PCM."""

    __slots__ = ("_frames", "caption", "sample_rate")

    def __init__(self, data: Any, sample_rate: int, *, caption: str | None = None) -> None:
        self.caption = _caption(caption)
        self.sample_rate = checks.whole("sample_rate", sample_rate, least=1, most=_MAX_SAMPLE_RATE)
        array = arrays.snapshot(data, "Audio", "a tensor or an array of samples")
        if array.dtype.kind != "f" and array.dtype.name not in ("int16", "int32", "uint8"):
            raise TypeError(
                f"Audio() cannot tell how loud {array.dtype} is; pass floats in [-1, 1], or int16"
            )
        if ranges.is_loud(array):
            warn("Audio() clips floats to [-1, 1], which distorts this one; divide it by its peak")
        frames = array.squeeze()
        if frames.ndim > 2 or (frames.ndim == 2 and min(frames.shape) > 2):
            raise ValueError(
                f"Audio() got the shape {array.shape}, which is not one mono or stereo clip; "
                "pass (frames,) or (channels, frames), and log a batch's clips one by one"
            )
        if frames.ndim < 2:
            frames = frames.reshape(-1, 1)
        self._frames = frames if frames.shape[1] <= 2 else frames.T

    @property
    def _nbytes(self) -> int:
        return self._frames.nbytes + len(self.caption or "")

    @property
    def _shape(self) -> tuple[int, ...]:
        """Of `samples()`."""
        return tuple(self._frames.shape)

    def samples(self) -> NDArray[Any]:
        """Frames by channels, as int16. What is too loud is clipped, and NaN is silence."""
        import numpy as np

        frames = self._frames
        if frames.dtype.kind == "f":
            frames = (np.nan_to_num(frames.clip(-1, 1)).astype(np.float32) * 32767).round()
        elif frames.itemsize == 1:
            frames = (frames.astype(np.int16) - 128) * 256
        elif frames.itemsize == 4:
            frames = frames >> 16
        return np.ascontiguousarray(frames, np.int16)

    def __repr__(self) -> str:
        frames, channels = self._frames.shape
        return f"<evbus.Audio: {frames}x{channels} at {self.sample_rate} Hz>"


class Buckets(NamedTuple):
    """A histogram's finite values. There is one more edge than counts, or none of either."""

    edges: list[float]
    counts: list[int]
    total: float
    total_of_squares: float


class Histogram(Media):
    """The distribution of a tensor's or array's finite values, in `bins` of equal width."""

    __slots__ = ("_bins", "_values")

    def __init__(self, data: Any, *, bins: int = 64) -> None:
        self._bins = checks.whole("bins", bins, least=1, most=_MAX_BINS)
        array = arrays.snapshot(data, "Histogram", "a tensor, an array or a list of numbers")
        if arrays.is_a(data, "numpy.ma", "MaskedArray"):
            array = data.compressed().copy()
        self._values: NDArray[Any] = array.ravel("K")

    @property
    def _nbytes(self) -> int:
        return self._values.nbytes

    def _blocks(self) -> Iterator[Any]:
        """The finite values."""
        import numpy as np

        for start in range(0, len(self._values), _BLOCK):
            block = self._values[start : start + _BLOCK].astype(np.float64)
            if len(block := block[np.isfinite(block)]):
                yield block

    def buckets(self) -> Buckets:
        import numpy as np

        with np.errstate(all="ignore"):
            parts = [(b.min(), b.max(), b.sum(), np.square(b).sum()) for b in self._blocks()]
            if not parts:
                return Buckets([], [], 0.0, 0.0)
            lows, highs, totals, squares = np.array(parts).T
            low, high = lows.min(), highs.max()
            # `np.histogram` refuses a range that is too narrow for its bins, or that overflows.
            share = np.linspace(0, 1, self._bins + 1)
            edges = np.unique((low * (1 - share) + high * share).clip(low, high))
            edges = np.repeat(edges, 2) if len(edges) == 1 else edges
            counts = np.sum([np.histogram(block, edges)[0] for block in self._blocks()], axis=0)
            return Buckets(
                edges.tolist(), counts.tolist(), float(totals.sum()), float(squares.sum())
            )

    def __repr__(self) -> str:
        return f"<evbus.Histogram: {len(self._values)} values>"


class Text(Media):
    """A string, such as a generated sample. TensorBoard shows it as Markdown."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"Text() cannot take a {type(text).__name__}; pass a string")
        self.text = encodable(text)

    @property
    def _nbytes(self) -> int:
        return len(self.text) * (1 if self.text.isascii() else 4)

    def __repr__(self) -> str:
        return f"<evbus.Text: {len(self.text)} characters>"


def _caption(caption: object) -> str | None:
    if caption is not None and not isinstance(caption, str):
        raise TypeError(f"caption is a {type(caption).__name__}; pass a string")
    return None if caption is None else encodable(caption)


def _drawn(data: Any) -> Any:
    """A PIL image or a figure as something with an array of pixels, else None."""
    if arrays.is_a(data, "PIL.Image", "Image"):
        return arrays.from_pil(data)
    return arrays.from_figure(data) if arrays.is_a(data, "matplotlib.figure", "Figure") else None


def _has_bands(picture: Any) -> bool:
    return getattr(picture, "mode", "RGBA").startswith("RGB")


def _is_list_with(data: Any, *attributes: str) -> bool:
    return isinstance(data, (list, tuple)) and any(hasattr(data[0], each) for each in attributes)


def _as_nhwc(array: NDArray[Any], layout: str | None) -> NDArray[Any]:
    if layout is not None and layout not in _LAYOUTS:
        raise ValueError(f"layout={layout!r} is not known; pass one of {', '.join(_LAYOUTS)}")
    for axes in [layout] if layout else _LAYOUTS:
        if len(axes) == array.ndim and (
            "C" not in axes or array.shape[axes.find("C")] in _CHANNELS
        ):
            missing = "".join(axis for axis in "NC" if axis not in axes)
            order = [(axes + missing).index(axis) for axis in "NHWC"]
            return array[(..., *[None] * len(missing))].transpose(order)
    raise ValueError(
        f"Image() got the shape {array.shape}, which is not {layout or 'an image or a batch'}; "
        f"pass one of {', '.join(_LAYOUTS)}, with 1, 3 or 4 channels"
    )


def weigh(item: Media) -> int:
    """The bytes that a queue counts for an item. Tiny ones count too, so that they are bounded."""
    return item._nbytes + 4096
