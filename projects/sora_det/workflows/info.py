"""What a config, a weights file or an exported model holds."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from sora_det.inference.runtimes.loading import load_model, measure_model
from sora_det.weights.exports import export_file
from sora_det.weights.spec import weights_path
from sora_det.weights.zoo import DEFAULT, ZOO


def describe(source: str | Path | None = None) -> dict[str, Any]:
    """Parameter counts, GFLOPs at 640 x 640, input and classes; by default of the bundled weights."""
    # sora_det_visdrone names a config as well, and then means that.
    named = str(source) in ("bundled", *ZOO) and source != DEFAULT
    if source is None or named or export_file(source) or _is_weights(Path(source)):
        stored = load_model(weights_path(source))
        sizes, spec = measure_model(stored), stored.spec
    else:
        from mmdet.registry import MODELS

        from sora_det.engine.config import load_config
        from sora_det.engine.session import building
        from sora_det.models.size import measure

        config = load_config(source)
        with building(config):
            model = MODELS.build(config.model)
        sizes, spec = measure(model.network), model.spec
    inputs = spec.preprocessing
    return {
        **sizes,
        "size": inputs.size,
        "bands": list(inputs.bands),
        "gsd": inputs.scale and inputs.scale.gsd,
        "geometry": spec.geometry,
        "classes": list(spec.classes),
        "thresholds": spec.thresholds and list(spec.thresholds),
    }


def _is_weights(path: Path) -> bool:
    return path.suffix != ".py" and bool(path.suffix or path.is_file())
