"""Rescoring detections with the crop classifier."""

from __future__ import annotations

import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from sora_det.common.errors import UserError
from sora_det.datasets.annotations import class_places
from sora_det.geometry.detections import Detections, best_first, concatenate, suppress
from sora_det.inference.runtimes.torch_runtime import choose_dtype, for_inference, gpu_turn
from sora_det.weights.classifier import cut_crops, load_classifier


class Rescorer:
    """Applies the classifier in a file to a detector's `classes`. Those that it does not know keep their scores.

    An oriented box is cropped by its bounds, which is what the classifier was trained on.
    """

    def __init__(
        self, path: str | os.PathLike[str], classes: tuple[str, ...], nms_iou: float, device: str, precision: str | None
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise UserError(f"classifier {path!r}: is not a path. Give a file that `sora-det train-classifier` wrote.")
        classifier = load_classifier(Path(path))
        self._spec, self._nms_iou = classifier.spec, nms_iou
        # ONNX Runtime may have a GPU that this PyTorch cannot use.
        self._device = torch.device(device if torch.cuda.is_available() else "cpu")
        if (class_places(classes, self._spec.classes) < 0).all():
            raise UserError(
                f"{path}: knows {', '.join(self._spec.classes)}, and none of the detector's classes. "
                "Train it on the detector's data set."
            )
        self._classifier = for_inference(classifier, self._device, choose_dtype(precision, self._device))
        self._chunk = 256 if self._device.type == "cuda" else 16

    def __call__(self, image: np.ndarray, detections: Detections) -> Detections:
        if not len(detections):
            return detections
        boxes, places = np.unique(detections.bounds, axis=0, return_inverse=True)  # one box often has several labels
        chunks = [self._probabilities(image, boxes[i : i + self._chunk]) for i in range(0, len(boxes), self._chunk)]
        probabilities = np.concatenate(chunks)[places.ravel()]
        return rescore(detections, probabilities, self._spec.classes, self._spec.mix, self._nms_iou)

    @torch.inference_mode()
    def _probabilities(self, image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """Every pass is filled up to one size, so that one set of kernels serves."""
        crops = np.pad(cut_crops(image, boxes), ((0, self._chunk - len(boxes)), (0, 0), (0, 0), (0, 0)))
        with gpu_turn if self._device.type == "cuda" else nullcontext():  # another stream may be capturing a graph
            logits = self._classifier(torch.from_numpy(crops).to(self._device))
            return logits[: len(boxes)].float().softmax(1).cpu().numpy()


def rescore(
    detections: Detections, probabilities: np.ndarray, known: tuple[str, ...], mix: float, nms_iou: float
) -> Detections:
    """Mix in `(N, len(known))` probabilities p.

    A score s becomes s (1 - mix + mix p). Where another class is likelier, the box is added under it with s mix p.
    """
    own = class_places(detections.classes, known)[detections.labels]
    rows, top = np.arange(len(detections)), probabilities.argmax(1)
    scores = np.where(own >= 0, detections.scores * (1 - mix + mix * probabilities[rows, own]), detections.scores)
    others = class_places(known, detections.classes)[top]
    added = replace(detections, scores=detections.scores * mix * probabilities[rows, top], labels=others)
    parts = [replace(detections, scores=scores), added[(own >= 0) & (own != top) & (others >= 0)]]
    return suppress(best_first(concatenate(parts, detections.classes)), nms_iou)
