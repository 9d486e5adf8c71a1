"""A pretrained backbone's weights, at the start of a run."""

from __future__ import annotations

from mmengine.hooks import Hook
from mmengine.runner import Runner

from sora_det.common.errors import UserError
from sora_det.engine.parallel import unwrap
from sora_det.models.backbones.pretrained import TimmBackbone
from sora_det.weights.backbones import find_backbone, load_backbone


class BackboneHook(Hook):
    """Loads `source` into the model's `TimmBackbone`. A resume skips it, and so needs neither file nor network."""

    priority = "HIGH"  # before the EMA is first copied

    def __init__(self, source: str) -> None:
        self.source = source

    def before_train(self, runner: Runner) -> None:
        if runner.iter:
            return
        model = unwrap(runner.model)
        if not isinstance(model.network.backbone, TimmBackbone):
            raise UserError(f"{self.source}: is for a TimmBackbone, and the model has none. Remove BackboneHook.")
        load_backbone(model.network.backbone, find_backbone(self.source), model.spec.preprocessing.bands)
