"""Private copies of tensors, arrays, PIL images and figures, for media to keep.

torch, Pillow and matplotlib are never loaded here: a value of theirs proves that they are.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from evbus._core import text

if TYPE_CHECKING:
    from numpy.typing import NDArray


def is_a(value: object, module: str, *names: str) -> bool:
    """`isinstance` with no import: a library that is not loaded has no instances."""
    classes = (getattr(sys.modules.get(module), name, None) for name in names)
    return any(isinstance(cls, type) and isinstance(value, cls) for cls in classes)


def snapshot(data: Any, caller: str, wanted: str) -> NDArray[Any]:
    """A read-only array of real numbers that shares no memory with `data`."""
    import numpy as np

    kind = type(data).__name__
    is_array = hasattr(data, "__array__") or is_a(data, "PIL.Image", "Image")
    if not (is_array or isinstance(data, (list, tuple, range))):
        raise TypeError(f"{caller}() cannot take a {kind}; pass {wanted}")
    try:
        if is_a(data, "torch", "Tensor"):
            array = _to_host(data)
        elif isinstance(data, (list, tuple)) and data and is_a(data[0], "torch", "Tensor"):
            array = _to_host(sys.modules["torch"].stack([item.detach() for item in data]))
        else:
            array = np.asarray(data).copy(order="K")
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(
            f"{caller}() cannot read this {kind} as one array ({text.describe(error)}); "
            f"pass {wanted}"
        ) from None
    if array.dtype.name.startswith(("bfloat", "float8")):  # as JAX makes them
        array = array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{caller}() cannot take the dtype {array.dtype}; pass real numbers")
    if not array.size:
        raise ValueError(f"{caller}() got the empty shape {array.shape}; pass some values")
    array.flags.writeable = False
    return array


def _to_host(tensor: Any) -> NDArray[Any]:
    """The one place where media waits: a copy from an accelerator follows all its queued work."""
    torch, tensor = sys.modules["torch"], tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    # NumPy has no bfloat16 or float8, and float16 would turn their large values into infinity.
    is_exotic = tensor.is_floating_point() and tensor.dtype not in (torch.half, torch.double)
    copy = tensor.to("cpu", torch.float32 if is_exotic else tensor.dtype, copy=True)
    array: NDArray[Any] = copy.numpy()
    return array


def from_pil(image: Any) -> Any:
    """`image` in a mode whose array is its pixels, unlike a palette's or CMYK's."""
    if image.mode in ("1", "L", "RGB", "RGBA", "F") or image.mode.startswith("I"):
        return image
    has_alpha = image.mode.endswith(("A", "a")) or "transparency" in image.info
    return image.convert("RGBA" if has_alpha else "RGB")


def from_figure(figure: Any) -> Any:
    """Its RGBA pixels. matplotlib is not thread-safe, so only the figure's owner may draw it."""
    import importlib

    import numpy as np

    own = figure.canvas
    try:
        canvas = importlib.import_module("matplotlib.backends.backend_agg").FigureCanvasAgg(figure)
        canvas.draw()
        return np.asarray(canvas.buffer_rgba())
    finally:
        figure.set_canvas(own)
