"""Media as Comet's SDK takes it."""

from __future__ import annotations

import importlib
import io
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from evbus._core.media import Audio, Histogram, Image, Text
from evbus.sinks._media import png, wav

_SMALLEST, _LARGEST = 1e-12, 1e19  # beyond these the SDK's bins miscount, or drop a value


def send(experiment: Any, name: str, media: object, step: int) -> None:
    if isinstance(media, Image):
        image = io.BytesIO(png(media))
        experiment.log_image(image, name=name, step=step, metadata=_caption(media))
    elif isinstance(media, Audio):
        with tempfile.TemporaryDirectory() as folder:  # the SDK copies the file at once
            path = Path(folder, "clip.wav")
            path.write_bytes(wav(media))
            experiment.log_audio(
                str(path), file_name=f"{name}.wav", step=step, metadata=_caption(media)
            )
    elif isinstance(media, Histogram):
        histogram = _binned(media)
        if not histogram.is_empty():
            experiment.log_histogram_3d(histogram, name=name, step=step)
    elif isinstance(media, Text):
        experiment.log_text(media.text, step=step, metadata={"name": name})


def _caption(media: Image | Audio) -> dict[str, str] | None:
    return {"caption": media.caption} if media.caption else None


def _binned(media: Histogram) -> Any:
    """Comet has bins of its own, which grow with the distance from zero."""
    histogram = importlib.import_module("comet_ml").Histogram()
    for block in media._blocks():
        histogram.add(np.where(np.abs(block) < _SMALLEST, 0.0, block.clip(-_LARGEST, _LARGEST)))
    return histogram
