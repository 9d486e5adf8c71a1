"""From a config's `model` to the architecture that weights store, and the input that its backbone expects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmdet.registry import MODELS
from mmengine.config.lazy import LazyAttr, LazyObject

from sora_det.engine.settings import plain
from sora_det.models.build import PARTS, network_kind
from sora_det.models.detectors.network import IMAGENET_MEAN, IMAGENET_STD
from sora_det.models.own_parts import LOADING_KEYS

# What published weights were trained on, in the terms of `DetDataPreprocessor`.
_IMAGENET = {"mean": [255 * x for x in IMAGENET_MEAN], "std": [255 * x for x in IMAGENET_STD], "bgr_to_rgb": True}
_CAFFE = {"mean": [103.53, 116.28, 123.675], "std": [1, 1, 1]}
_EXCEPTIONS: dict[str, dict[str, Any] | None] = {
    "CSPDarknet": {},
    "CSPNeXt": {"mean": [103.53, 116.28, 123.675], "std": [57.375, 57.12, 58.395]},
    "Darknet": None,
    "SSDVGG": {**_IMAGENET, "std": [1, 1, 1]},
}
_MMYOLO = {"CSPNeXt": _EXCEPTIONS["CSPNeXt"], "PPYOLOECSPResNet": _IMAGENET, "YOLOXCSPDarknet": {}}


def buildable(value: Any) -> Any:
    """Part of a config as dicts and lists. Our classes become their names, which the registry then resolves."""
    if isinstance(value, LazyObject | LazyAttr):
        value = value.build()
    if isinstance(value, Mapping):
        data = {key: buildable(item) for key, item in value.items()}
        if "type" in data and (name := plain({"type": data["type"]})["type"]) in PARTS:
            data["type"] = name
        return data
    return [buildable(item) for item in value] if isinstance(value, list | tuple) else value


def without(value: Any, keys: tuple[str, ...] = LOADING_KEYS) -> Any:
    """Plain data without these keys, at any depth. By default, those that say where the first weights come from."""
    if isinstance(value, Mapping):
        return {key: without(item, keys) for key, item in value.items() if key not in keys}
    return [without(item, keys) for item in value] if isinstance(value, list | tuple) else value


def same_layers(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two architectures have the same parts, whatever their settings for memory, input and testing."""
    a, b = (
        {**without(each, ("with_cp", "bgr", "test_cfg")), "network": network_kind(each)} for each in (first, second)
    )
    return a == b


def backbone_input(backbone: Mapping[str, Any]) -> dict[str, Any] | None:
    """The `data_preprocessor` that an MMDetection or MMYOLO backbone's published weights expect.

    None stands for RGB from 0 to 1, which most of MMYOLO's take, and ours, and the user's own.
    """
    scope, _, name = str(plain(backbone).get("type")).rpartition(".")
    if name in PARTS:
        return None
    MODELS.import_from_location()
    module = getattr(MODELS.module_dict.get(name), "__module__", "")
    if scope == "mmyolo" or not module:
        return _MMYOLO.get(name)
    if not module.startswith("mmdet."):
        return None
    return _CAFFE if backbone.get("style") == "caffe" else _EXCEPTIONS.get(name, _IMAGENET)


def read_preprocessor(config: Mapping[str, Any], bands: int) -> tuple[dict[str, Any], bool]:
    """A `DetDataPreprocessor`'s settings as `Preprocessing`'s mean and std, and whether the backbone takes BGR."""
    given = dict(config)
    if given.get("batch_augments"):
        raise ValueError("data_preprocessor.batch_augments is not run; put the augmentation into the pipeline")
    bgr = bands == 3 and not given.get("bgr_to_rgb")
    order = slice(None, None, -1 if bgr else 1)
    mean, std = (given.get(key) or [default] * bands for key, default in (("mean", 0), ("std", 1)))
    return {key: [round(x / 255, 7) for x in values[order]] for key, values in (("mean", mean), ("std", std))}, bgr
