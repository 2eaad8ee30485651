"""Which of an image's values are black and white, and whether media fits its default range."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Final

if TYPE_CHECKING:
    from numpy.typing import NDArray

_SAMPLED: Final = 1000  # values, to see whether the data fits its default range
_FEW: Final = 64  # values, of which a share says nothing


def white_of(dtype: Any) -> int:
    """By default, for a dtype of NumPy's or of torch's."""
    name = str(getattr(dtype, "name", dtype))
    return 65535 if name.endswith("uint16") else 255 if "int" in name else 1


def on_one_scale(array: NDArray[Any], items: Any) -> NDArray[Any]:
    """Stacking has given them one dtype, such as a photo's bytes and a mask's booleans."""
    import numpy as np

    dtypes = [each.dtype if hasattr(each, "dtype") else np.asarray(each).dtype for each in items]
    whites = np.array([white_of(each) for each in dtypes], np.float32)
    if len(set(whites)) == 1:
        return array
    whites[[each.max() <= 1 for each in array]] = 1  # a mask of integers
    return (array.T.astype(np.float32) / whites).T


def _sample(array: NDArray[Any]) -> NDArray[Any]:
    return array.flat[:: array.size // _SAMPLED | 1]


def misfits(array: NDArray[Any]) -> bool:
    """Whether it is far outside its default range, or has small numbers such as classes."""
    sample, white = _sample(array), white_of(array.dtype)
    is_dark = white > 1 and array.itemsize > 1 and 0 < sample.max() < white / 8
    is_outside = ((sample < -0.1 * white) | (sample > 1.1 * white)).mean() > 1 / 3
    return bool(array.size >= _FEW and (is_dark or is_outside))


def is_loud(array: NDArray[Any]) -> bool:
    """Whether much of a clip would be clipped."""
    is_judged = array.dtype.kind == "f" and array.size >= _FEW
    return bool(is_judged and (abs(_sample(array)) > 1.1).mean() > 0.1)


def extremes(array: NDArray[Any]) -> tuple[float, float]:
    import numpy as np

    finite = array[np.isfinite(array)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    return low, high if high > low else math.inf


def checked(value_range: Any, dtype: Any) -> tuple[float, float] | None:
    """Black and white, or None to take them from the data."""
    if value_range is None:
        return 0, white_of(dtype)
    if isinstance(value_range, str) and value_range == "auto":
        return None
    try:
        low, high = map(float, value_range)
    except (TypeError, ValueError):
        low = high = math.nan
    if not 0 < high - low < math.inf:
        raise ValueError(
            f"value_range={value_range!r} is not a range; pass black and white, such as (-1, 1), "
            "or 'auto'"
        )
    return low, high
