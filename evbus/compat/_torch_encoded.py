"""The `add_*` methods that torch's own code encodes, in the call. evbus does their writing."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from evbus._bus.bus import print_alert
from evbus._core import text

if TYPE_CHECKING:
    from evbus.compat._event_stream import FileWriter


@functools.cache
def _encoder_class() -> Any:
    from torch.utils.tensorboard import SummaryWriter

    class Encoder(SummaryWriter):
        """torch's writer with no file and no thread: all it makes goes to `_get_file_writer`."""

        def __init__(self, owner: TorchEncodedMethods) -> None:
            self._owner = owner
            base: Any = super()
            base.__init__("unused")

        def _get_file_writer(self) -> FileWriter:
            return self._owner._get_file_writer()

    return Encoder


class TorchEncodedMethods:
    _encoder: Any = None
    _has_lost_embedding = False

    def _get_file_writer(self) -> FileWriter:
        raise NotImplementedError

    def _torch(self) -> Any:
        if self._encoder is None:
            self._encoder = _encoder_class()(self)
        return self._encoder

    @property
    def default_bins(self) -> Any:
        return self._torch().default_bins

    @default_bins.setter
    def default_bins(self, bins: Any) -> None:
        self._torch().default_bins = bins

    def add_embedding(
        self,
        mat: Any,
        metadata: Any = None,
        label_img: Any = None,
        global_step: Any = None,
        tag: str = "default",
        metadata_header: Any = None,
    ) -> None:
        """The projector's files are written in the call, as torch does."""
        add = self._torch().add_embedding
        try:
            add(mat, metadata, label_img, global_step, tag, metadata_header)
        except OSError as error:
            if not self._has_lost_embedding:
                self._has_lost_embedding = True
                what = f"SummaryWriter cannot write the embedding {tag!r}: {text.describe(error)}"
                print_alert("sink_failed", f"{what}. Training goes on.")

    def add_tensor(
        self, tag: str, tensor: Any, global_step: Any = None, walltime: float | None = None
    ) -> None:
        self._torch().add_tensor(tag, tensor, global_step, walltime)

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Any = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        self._torch().add_histogram(tag, values, global_step, bins, walltime, max_bins)

    def add_histogram_raw(
        self,
        tag: str,
        min: Any,
        max: Any,
        num: Any,
        sum: Any,
        sum_squares: Any,
        bucket_limits: Any,
        bucket_counts: Any,
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        self._torch().add_histogram_raw(
            tag,
            min,
            max,
            num,
            sum,
            sum_squares,
            bucket_limits,
            bucket_counts,
            global_step,
            walltime,
        )

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        self._torch().add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        self._torch().add_images(tag, img_tensor, global_step, walltime, dataformats)

    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: Any,
        box_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        rescale: float = 1,
        dataformats: str = "CHW",
        labels: Any = None,
    ) -> None:
        self._torch().add_image_with_boxes(
            tag, img_tensor, box_tensor, global_step, walltime, rescale, dataformats, labels
        )

    def add_figure(
        self,
        tag: str,
        figure: Any,
        global_step: Any = None,
        close: bool = True,
        walltime: float | None = None,
    ) -> None:
        self._torch().add_figure(tag, figure, global_step, close, walltime)

    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: Any = None,
        fps: float = 4,
        walltime: float | None = None,
    ) -> None:
        self._torch().add_video(tag, vid_tensor, global_step, fps, walltime)

    def add_audio(
        self,
        tag: str,
        snd_tensor: Any,
        global_step: Any = None,
        sample_rate: int = 44100,
        walltime: float | None = None,
    ) -> None:
        self._torch().add_audio(tag, snd_tensor, global_step, sample_rate, walltime)

    def add_text(
        self, tag: str, text_string: str, global_step: Any = None, walltime: float | None = None
    ) -> None:
        self._torch().add_text(tag, text_string, global_step, walltime)

    def add_onnx_graph(self, prototxt: Any) -> None:
        self._torch().add_onnx_graph(prototxt)

    def add_graph(
        self,
        model: Any,
        input_to_model: Any = None,
        verbose: bool = False,
        use_strict_trace: bool = True,
    ) -> None:
        self._torch().add_graph(model, input_to_model, verbose, use_strict_trace)

    def add_pr_curve(
        self,
        tag: str,
        labels: Any,
        predictions: Any,
        global_step: Any = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: float | None = None,
    ) -> None:
        self._torch().add_pr_curve(
            tag, labels, predictions, global_step, num_thresholds, weights, walltime
        )

    def add_pr_curve_raw(
        self,
        tag: str,
        true_positive_counts: Any,
        false_positive_counts: Any,
        true_negative_counts: Any,
        false_negative_counts: Any,
        precision: Any,
        recall: Any,
        global_step: Any = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: float | None = None,
    ) -> None:
        self._torch().add_pr_curve_raw(
            tag,
            true_positive_counts,
            false_positive_counts,
            true_negative_counts,
            false_negative_counts,
            precision,
            recall,
            global_step,
            num_thresholds,
            weights,
            walltime,
        )

    def add_custom_scalars_multilinechart(
        self, tags: Any, category: str = "default", title: str = "untitled"
    ) -> None:
        self._torch().add_custom_scalars_multilinechart(tags, category, title)

    def add_custom_scalars_marginchart(
        self, tags: Any, category: str = "default", title: str = "untitled"
    ) -> None:
        self._torch().add_custom_scalars_marginchart(tags, category, title)

    def add_custom_scalars(self, layout: Any) -> None:
        self._torch().add_custom_scalars(layout)

    def add_mesh(
        self,
        tag: str,
        vertices: Any,
        colors: Any = None,
        faces: Any = None,
        config_dict: Any = None,
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        self._torch().add_mesh(tag, vertices, colors, faces, config_dict, global_step, walltime)
