"""What a config, a weights file or an exported model holds."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec

from sora_det.common.names import one_line
from sora_det.inference.runtimes.loading import load_model, measure_model
from sora_det.weights.exports import Export, export_file
from sora_det.weights.quantisation import Quantisation
from sora_det.weights.skipping import Skipping
from sora_det.weights.spec import ModelSpec, weights_path
from sora_det.weights.zoo import DEFAULT, ZOO


def describe(source: str | Path | None = None) -> dict[str, Any]:
    """Parameter counts, GFLOPs at 640 x 640, input, classes and shortcuts; by default of the bundled weights."""
    # sora_det_visdrone names a config as well, and then means that.
    named = str(source) in ("bundled", *ZOO) and source != DEFAULT
    if source is None or named or export_file(source) or _is_weights(Path(source)):
        stored = load_model(weights_path(source))
        sizes, spec = measure_model(stored), stored.spec
        shortcuts = {} if isinstance(stored, Export) else shortcut_facts(spec)
    else:
        from mmdet.registry import MODELS

        from sora_det.engine.config import load_config
        from sora_det.engine.session import building
        from sora_det.models.size import measure

        config = load_config(source)
        with building(config):
            model = MODELS.build(config.model)
        sizes, spec, shortcuts = measure(model.network), model.spec, {}
    inputs = spec.preprocessing
    return {
        **sizes,
        "size": inputs.size,
        "bands": list(inputs.bands),
        "gsd": inputs.scale and inputs.scale.gsd,
        "geometry": spec.geometry,
        "classes": list(spec.classes),
        "thresholds": spec.thresholds and list(spec.thresholds),
        **shortcuts,
    }


def shortcut_facts(spec: ModelSpec) -> dict[str, Any]:
    """What `calibrate` found, as plain data."""
    return msgspec.to_builtins({"int8": spec.int8, "skipping": spec.skipping})


def shortcut_lines(facts: dict[str, Any]) -> list[str]:
    """`shortcut_facts` in words; nothing for facts without them."""
    if "int8" not in facts:
        return []
    int8, gate = (
        msgspec.convert(facts["int8"], Quantisation | None),
        msgspec.convert(facts["skipping"], Skipping | None),
    )
    findings: dict[str, Any] = {
        "INT8": (int8, int8 and int8.finding),
        "Skipping": (gate, gate and (gate.reason or f"it lost {gate.lost:,} of {gate.found:,} objects in validation")),
    }
    return [
        f"{name:12}{'on by default on a CPU' if stored.enabled else 'off by default'}: {one_line(finding)}"
        if stored
        else f"{name:12}not calibrated"
        for name, (stored, finding) in findings.items()
    ]


def _is_weights(path: Path) -> bool:
    return path.suffix != ".py" and bool(path.suffix or path.is_file())
