"""Our parts in MMDetection's registries.

Python-style configs import them from here. Other configs need `custom_imports = dict(imports=["sora_det.registry"])`.
"""

from __future__ import annotations

from typing import Any

from mmdet import registry as mmdet
from mmengine import registry as mmengine
from mmengine.registry import Registry

from sora_det.compat.amp import CpuAmpOptimWrapper
from sora_det.compat.repairs import repair_upstream
from sora_det.engine.data import AerialDataset, AerialTrainingSet
from sora_det.engine.detector import AerialDetector
from sora_det.engine.hooks.backbone import BackboneHook
from sora_det.engine.hooks.checkpoints import RunFilesHook
from sora_det.engine.hooks.deploy import DeployHook
from sora_det.engine.hooks.ema import StepEMAHook
from sora_det.engine.hooks.frozen_norms import FrozenNormHook
from sora_det.engine.hooks.reporting import ReportHook
from sora_det.engine.hooks.schedule import ScheduleHook
from sora_det.engine.hooks.transfer import TransferHook
from sora_det.engine.loops import TrainLoop
from sora_det.engine.metric import AerialMetric
from sora_det.engine.optim.groups import GroupingConstructor
from sora_det.engine.optim.muon import Muon
from sora_det.engine.optim.wrapper import SummingOptimWrapper
from sora_det.engine.parallel import AerialDDP
from sora_det.engine.validation import DetectorTestLoop, DetectorValLoop
from sora_det.models.blocks import PRepConvBlock
from sora_det.models.build import PARTS

repair_upstream()

_REGISTRIES: dict[str, Registry] = {}

for _registry, _parts in (
    (mmdet.MODELS, (AerialDetector, PRepConvBlock, *PARTS.values())),
    (mmdet.DATASETS, (AerialDataset, AerialTrainingSet)),
    (mmdet.METRICS, (AerialMetric,)),
    (mmdet.HOOKS, (DeployHook, ReportHook, RunFilesHook, ScheduleHook, StepEMAHook)),
    (mmdet.HOOKS, (BackboneHook, FrozenNormHook, TransferHook)),
    (mmdet.LOOPS, (TrainLoop, DetectorValLoop, DetectorTestLoop)),
    (mmdet.OPTIMIZERS, (Muon,)),
    (mmdet.OPTIM_WRAPPERS, (SummingOptimWrapper, CpuAmpOptimWrapper)),
    (mmdet.OPTIM_WRAPPER_CONSTRUCTORS, (GroupingConstructor,)),
    (mmengine.MODEL_WRAPPERS, (AerialDDP,)),  # the Runner looks for wrappers in the root registry only
):
    for _part in _parts:
        _REGISTRIES[_part.__name__] = _registry
        if _part.__name__ not in _registry.module_dict:  # else the user's replacement came first
            _registry.register_module(module=_part)
        globals().pop(_part.__name__, None)


def __getattr__(name: str) -> Any:
    """The class that is registered under this name now, so that a config follows `register_module(force=True)`."""
    if name not in _REGISTRIES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _REGISTRIES[name].module_dict[name]
