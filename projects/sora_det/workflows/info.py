"""What a config, a weights file or an exported model holds."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from sora_det.inference.runtimes.loading import load_model, measure_model
from sora_det.weights.exports import export_file


def describe(source: str | Path | None = None) -> dict[str, Any]:
    """Parameter counts, GFLOPs at 640 x 640, input size and classes; by default of the bundled weights."""
    if source is None or export_file(source) or _is_weights(Path(source)):
        stored = load_model(source)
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
    return {**sizes, "size": spec.preprocessing.size, "classes": list(spec.classes)}


def _is_weights(path: Path) -> bool:
    return path.suffix != ".py" and bool(path.suffix or path.is_file())
