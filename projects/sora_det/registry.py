"""Our parts in MMDetection's registries.

Python-style configs import them from here. Other configs need `custom_imports = dict(imports=["sora_det.registry"])`.
"""

from __future__ import annotations

from mmdet import registry as mmdet
from mmengine import registry as mmengine

from sora_det.engine.data import AerialDataset, AerialTrainingSet
from sora_det.engine.detector import AerialDetector
from sora_det.engine.head import DFLHead
from sora_det.engine.hooks.checkpoints import RunFilesHook
from sora_det.engine.hooks.deploy import DeployHook
from sora_det.engine.hooks.ema import StepEMAHook
from sora_det.engine.hooks.reporting import ReportHook
from sora_det.engine.hooks.schedule import ScheduleHook
from sora_det.engine.hooks.transfer import TransferHook
from sora_det.engine.loops import DetectorTestLoop, DetectorValLoop, TrainLoop
from sora_det.engine.metric import AerialMetric
from sora_det.engine.optim.muon import Muon
from sora_det.engine.optim.wrapper import GroupingConstructor, SummingOptimWrapper
from sora_det.engine.parallel import AerialDDP
from sora_det.models.backbones.gelan import SORABackbone, YOLOv9Backbone
from sora_det.models.blocks import PRepConvBlock
from sora_det.models.losses.assigner import PairListAssigner
from sora_det.models.losses.task_aligned import TaskAlignedLoss
from sora_det.models.necks.pgi import PGI
from sora_det.models.necks.pyramid import SBFPN, YOLOv9Neck

for _registry, _parts in (
    (mmdet.MODELS, (AerialDetector, SORABackbone, YOLOv9Backbone, PRepConvBlock, SBFPN, YOLOv9Neck, PGI, DFLHead)),
    (mmdet.MODELS, (PairListAssigner, TaskAlignedLoss)),
    (mmdet.DATASETS, (AerialDataset, AerialTrainingSet)),
    (mmdet.METRICS, (AerialMetric,)),
    (mmdet.HOOKS, (DeployHook, ReportHook, RunFilesHook, ScheduleHook, StepEMAHook, TransferHook)),
    (mmdet.LOOPS, (TrainLoop, DetectorValLoop, DetectorTestLoop)),
    (mmdet.OPTIMIZERS, (Muon,)),
    (mmdet.OPTIM_WRAPPERS, (SummingOptimWrapper,)),
    (mmdet.OPTIM_WRAPPER_CONSTRUCTORS, (GroupingConstructor,)),
    (mmengine.MODEL_WRAPPERS, (AerialDDP,)),  # the Runner looks for wrappers in the root registry only
):
    for _part in _parts:
        _registry.register_module(module=_part)
