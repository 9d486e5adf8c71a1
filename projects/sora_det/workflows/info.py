"""What a config or a weights file holds."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from sora_det.common.errors import UserError
from sora_det.models.size import measure
from sora_det.models.weights import load_weights


def describe(source: str | Path | None = None) -> dict[str, Any]:
    """Parameter counts, GFLOPs at 640 x 640, input size and classes; by default of the bundled weights."""
    if source is None or (Path(source).suffix != ".py" and (Path(source).suffix or Path(source).is_file())):
        weights = load_weights(source)
        network, spec = weights.build(), weights.spec
    else:
        from mmdet.registry import MODELS

        from sora_det.engine.config import load_config

        config = load_config(source)
        try:
            model = MODELS.build(config.model)
        except (TypeError, ValueError, KeyError) as error:
            raise UserError(f"{config.filename}: its model cannot be built ({error}). Correct it.") from error
        network, spec = model.network, model.spec
    return {**measure(network), "size": spec.preprocessing.size, "classes": list(spec.classes)}
