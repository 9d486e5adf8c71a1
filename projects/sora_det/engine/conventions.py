"""What MMDetection's users write into a config, put into the terms of our loop, hooks and data sets.

A config on top of ours may name mmengine's loops and hooks, whose entries then hold a mix of both's arguments. Each
such entry becomes our part that does the same. A config that uses none of our training parts is left as it is.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mmengine.config import Config

from sora_det.common.errors import UserError
from sora_det.engine.settings import type_name

STOCK = "sora_det_stock"
_OUR_HOOKS = ("RunFilesHook", "ReportHook", "ScheduleHook", "StepEMAHook")
_STOCK_DATASETS = ("CocoDataset", "VOCDataset", "XMLDataset", "BaseDetDataset")
_SHUFFLING = {"type": "DefaultSampler", "shuffle": True}


def uses_our_loop(config: Config) -> bool:
    """Whether the config has any part that needs `TrainLoop`."""
    entries = [config.get("train_cfg"), dataset_of(config, "train"), *(config.get("default_hooks") or {}).values()]
    return any(type_name(entry) in ("TrainLoop", "AerialTrainingSet", *_OUR_HOOKS) for entry in entries)


def dataset_of(config: Config, role: str) -> Any:
    """The entry of the train, val or test data set, inside any wrappers such as `RepeatDataset`; None without one."""
    dataset = (config.get(f"{role}_dataloader") or {}).get("dataset")
    while dataset is not None and "dataset" in dataset:
        dataset = dataset["dataset"]
    return dataset


def metrics_of(config: Config, role: str, name: str) -> list[Any]:
    """The entries of the val or test evaluator that are of this type."""
    return [entry for entry in _entries(config.get(f"{role}_evaluator")) if type_name(entry) == name]


def reads_any_format(config: Config, role: str) -> bool:
    """Whether the train, val or test data set is one of ours, and not one of MMDetection's."""
    return type_name(dataset_of(config, role)) in ("AerialDataset", "AerialTrainingSet")


def adapt(config: Config) -> None:
    """Change `config` in place. Raises UserError for what has no counterpart."""
    if uses_our_loop(config):
        _adapt_datasets(config)
        _adapt_loops(config)
        _adapt_hooks(config)
        if config.get("optim_wrapper"):
            config.optim_wrapper.setdefault("constructor", "GroupingConstructor")
    elif config.get("train_cfg") and config.train_cfg.pop("minutes", None) is not None:
        raise UserError(f"{config.filename}: mmengine's loops cannot count minutes. Give --epochs.")


def rescale_pipelines(config: Config, factor: float) -> None:
    """Multiply every size that a pipeline resizes, crops or pads to."""
    for role in ("train", "val", "test"):
        for entry in _entries(config.get(f"{role}_dataloader")):
            for key in {"scale", "img_scale", "crop_size", "size"} & set(entry) if "type" in entry else ():
                if isinstance(entry[key], list | tuple) and all(isinstance(side, int) for side in entry[key]):
                    entry[key] = tuple(round(side * factor) for side in entry[key])


def drop_keys(section: Any, keys: Sequence[str]) -> None:
    """Delete these keys from a part of a config, at any depth."""
    for entry in _entries(section):
        for key in keys:
            entry.pop(key, None)


def _entries(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        yield value
    for item in value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ():
        yield from _entries(item)


def _adapt_datasets(config: Config) -> None:
    for role in ("train", "val", "test"):
        dataset = dataset_of(config, role)
        if dataset is None:
            continue
        ours = reads_any_format(config, role)
        if ours and (keys := [key for key in ("ann_file", "data_prefix", "metainfo") if key in dataset]):
            raise UserError(
                f"{config.filename}: {role}_dataloader.dataset has {keys[0]}, but {type_name(dataset)} finds files "
                "and classes by itself. Give only data_root, or write type='CocoDataset' with _delete_=True."
            )
        if type_name(dataset) in _STOCK_DATASETS:  # what a merge left of our entry
            for key in ("roles", "augmentation", "crops", *(["split"] if dataset.get("split") == "val" else [])):
                dataset.pop(key, None)
    loader, dataset = config.get("train_dataloader"), dataset_of(config, "train")
    if type_name(dataset) == "AerialTrainingSet" and (dataset.get("pipeline") or dataset is not loader.dataset):
        if not dataset.get("pipeline"):
            raise UserError(f"{config.filename}: a wrapped data set needs a pipeline. See {STOCK}, or add epochs.")
        for key in ("augmentation", "crops", "cache_gib"):
            dataset.pop(key, None)
        dataset.update(type="AerialDataset", split="train", roles=dataset.get("roles") or {})
    if type_name(dataset) != "AerialTrainingSet":
        if loader:
            loader.setdefault("sampler", dict(_SHUFFLING))
    elif type_name(loader.get("sampler")) == "DefaultSampler" and loader.sampler.get("shuffle", True):
        del loader["sampler"]  # ours shuffles too
    elif loader.get("sampler"):
        raise UserError(f"{config.filename}: AerialTrainingSet draws its own samples. Remove the sampler.")
    if (
        type_name(dataset) == "AerialTrainingSet"
        and type_name(loader.get("batch_sampler")) == "AspectRatioBatchSampler"
    ):
        del loader["batch_sampler"]  # all its samples are square


def _adapt_loops(config: Config) -> None:
    if loop := config.get("train_cfg"):
        if type_name(loop) == "IterBasedTrainLoop" or not loop.pop("by_epoch", True) or "max_iters" in loop:
            raise UserError(
                f"{config.filename}: the fast path counts epochs or minutes. Write train_cfg.max_epochs or "
                f"train_cfg.minutes, or build on {STOCK} to count iterations."
            )
        if type_name(loop) in (None, "EpochBasedTrainLoop"):
            loop.type = "TrainLoop"
        if loop.get("minutes") is None and loop.get("max_epochs") is None:
            loop.minutes = loop.get("default_minutes")
    for key, name in (("val_cfg", "ValLoop"), ("test_cfg", "TestLoop")):
        if config.get(key) is not None and type_name(config[key]) in (None, name):
            config[key].type = f"Detector{name}"


def _adapt_hooks(config: Config) -> None:
    config.default_hooks = config.get("default_hooks") or {}
    hooks = config.default_hooks
    for key, ours in (("checkpoint", "RunFilesHook"), ("param_scheduler", "ScheduleHook"), ("report", "ReportHook")):
        hooks[key] = hooks.get(key) or {"type": ours}
    hooks.setdefault("deploy", {"type": "DeployHook"})
    if hooks.get("visualization"):
        hooks.visualization.setdefault("type", "DetVisualizationHook")
    if type_name(hooks.param_scheduler) == "ParamSchedulerHook":
        hooks.param_scheduler.update(type="ScheduleHook", final=1, warmup_iterations=0)  # no schedule of its own
    checkpoint = hooks.checkpoint
    if type_name(checkpoint) in (None, "CheckpointHook"):
        checkpoint.type = "RunFilesHook"
        checkpoint.setdefault("max_keep_ckpts", -1)
    for key in ("by_epoch", "save_last", "save_optimizer", "save_param_scheduler"):
        if type_name(checkpoint) == "RunFilesHook" and not checkpoint.pop(key, True):
            raise UserError(
                f"{config.filename}: default_hooks.checkpoint.{key} is always true on the fast path, whose every "
                f"checkpoint can be resumed. Leave it out, or build on {STOCK}."
            )
    for hook in [each for each in config.get("custom_hooks") or () if type_name(each) == "EMAHook"]:
        config.custom_hooks = [each for each in config.custom_hooks if each != hook]
        hooks.ema = _step_ema(config, hook)


def _step_ema(config: Config, hook: Mapping[str, Any]) -> dict[str, Any]:
    """The `StepEMAHook` with the decay of this `EMAHook`."""
    kind = type_name({"type": hook.get("ema_type", "ExponentialMovingAverage")})
    if kind not in ("ExponentialMovingAverage", "ExpMomentumEMA") or hook.get("begin_iter") or hook.get("begin_epoch"):
        raise UserError(f"{config.filename}: the fast path keeps its own EMA. Set default_hooks.ema, not EMAHook.")
    ramp = hook.get("gamma", 2000) if kind == "ExpMomentumEMA" else 1e-9
    return {"type": "StepEMAHook", "decay": 1 - hook.get("momentum", 0.0002), "ramp": ramp}
