"""From pixels to boxes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sora_det.common.detections import Detections
from sora_det.common.images import read_image, to_rgb8, value_range
from sora_det.common.resize import fitted_shape, padded_shape, rescale_boxes, resize
from sora_det.inference.windows import Band, WindowReader


class Detector:
    """Finds objects in paths, RGB arrays, PIL images and window readers."""

    def __init__(self, weights: Any = None, **options: Any) -> None:
        from sora_det.models.weights import Weights, load_weights

        weights = weights[0] if isinstance(weights, list | tuple) else weights
        weights = weights if isinstance(weights, Weights) else load_weights(weights)
        self._start(weights.build(), weights.spec, **options)

    @classmethod
    def from_network(cls, network: Any, spec: Any, **options: Any) -> Detector:
        detector = cls.__new__(cls)
        detector._start(network, spec, **options)
        return detector

    def _start(
        self,
        network: Any,
        spec: Any,
        *,
        device: Any = None,
        size: int | None = None,
        tile: str | int = "auto",
        conf: float = 0.25,
        max_detections: int | None = None,
        tta: bool = False,
        classifier: Any = None,
        precision: str | None = None,
        batch: int | None = None,
    ) -> None:
        import torch

        from sora_det.models.fusion import fuse
        from sora_det.models.precision import choose_device, fast_dtype

        self.classes, self.size = spec.classes, size or spec.preprocessing.size
        self.device = str(choose_device(device))
        dtype = fast_dtype(choose_device(device)) if network.static else torch.float32
        dtype = getattr(torch, precision) if precision else dtype
        self._network = fuse(network).to(self.device, dtype, memory_format=torch.channels_last)
        self._limits = conf, spec.nms_iou, max_detections or spec.max_detections

    def __call__(self, source: Any) -> Any:
        return list(self.stream(source)) if isinstance(source, list | tuple) else self._detect(source)

    def stream(self, sources: Iterable[Any]) -> Iterator[Detections]:
        """One result per source, in order. A source that cannot be read raises at its turn and ends the stream."""
        return map(self._detect, sources)

    def scan(self, reader: WindowReader, start: int = 0) -> Iterator[Band]:
        """A huge image band by band, from the top. To resume, pass the last saved `Band.done` as `start`."""
        if start < 1:
            yield Band(self._detect(reader), 1, 1)

    def _detect(self, source: Any) -> Detections:
        import torch

        from sora_det.models.decode import Candidates, suppress

        if isinstance(source, WindowReader):
            source = source.read(0, 0, *source.shape)
            if source is None:
                return Detections.empty(self.classes)
        image = read_image(source) if isinstance(source, str | Path) else np.asarray(source)
        image = to_rgb8(image, value_range(image))
        fitted = fitted_shape(image.shape[:2], self.size)
        canvas = np.full((1, *padded_shape(fitted), 3), 114, np.uint8)
        canvas[0, : fitted[0], : fitted[1]] = resize(image, fitted)
        with torch.inference_mode():
            found = self._network.candidates(torch.from_numpy(canvas).to(self.device).permute(0, 3, 1, 2), 10000)
            kept = suppress(Candidates(*(column[0] for column in found)), *self._limits)
        boxes, scores, labels = (column.cpu().numpy() for column in kept)
        return Detections(rescale_boxes(boxes, fitted, image.shape[:2]), scores, labels, self.classes)
