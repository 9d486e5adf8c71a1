"""SAHI's side of whole_jobs.py: it drives our own network through its model interface."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from sahi.models.base import DetectionModel
from sahi.predict import get_sliced_prediction
from sahi.prediction import ObjectPrediction

from sora_det import Detector


class OurNetwork(DetectionModel):
    """One float32 pass over whatever SAHI gives it, resized to the weights' size as SAHI's own models do."""

    def load_model(self) -> None:
        self.model = Detector(self.model_path, tile="off", precision="float32", device="cpu")

    def perform_inference(self, image: np.ndarray) -> None:
        self._original_predictions = self.model(image)

    def _create_object_prediction_list_from_original_predictions(
        self, shift_amount_list: Any = None, full_shape_list: Any = None
    ) -> None:
        found = self._original_predictions
        place = {"shift_amount": np.ravel(shift_amount_list).tolist(), "full_shape": np.ravel(full_shape_list).tolist()}
        rows = zip(found.boxes.tolist(), found.labels.tolist(), found.names, found.scores.tolist(), strict=True)
        self._object_prediction_list_per_image = [
            [ObjectPrediction(box, label, name, score=value, **place) for box, label, name, value in rows]
        ]


def with_sahi(files: Sequence[Path], weights: str | None, out: Path) -> None:
    model, records = OurNetwork(weights, device="cpu", confidence_threshold=0.25), []
    for file in files:
        records += get_sliced_prediction(str(file), model, *[model.model.size] * 2, verbose=0).to_coco_predictions()
    out.mkdir()
    (out / "predictions.json").write_text(json.dumps(records))
