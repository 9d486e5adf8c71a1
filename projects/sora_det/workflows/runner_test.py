"""Testing through the Runner, with a config's hooks and in any number of processes."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
from mmengine.config import Config
from mmengine.dist import all_gather_object, is_main_process
from mmengine.evaluator import DumpResults

from sora_det.common.errors import UserError
from sora_det.common.files import atomic_path
from sora_det.datasets.dataset import DataOptions, open_dataset
from sora_det.engine.architecture import same_layers
from sora_det.engine.config import Data, load_config, set_data
from sora_det.engine.conventions import dataset_of, metrics_of, reads_any_format, rescale_pipelines
from sora_det.engine.hooks.checkpoints import as_checkpoint
from sora_det.engine.initialisation import local_file
from sora_det.engine.metric import metric_of
from sora_det.engine.parallel import unwrap
from sora_det.engine.session import build_runner, building, console, processes
from sora_det.engine.settings import config_name, dotted, type_name
from sora_det.evaluation.names import POINTS
from sora_det.evaluation.points import with_gsd
from sora_det.evaluation.results import PREDICTIONS
from sora_det.evaluation.scores import Scores
from sora_det.inference.exclusive import one_per_object
from sora_det.models.build import network_kind
from sora_det.weights.files import Weights, load_weights
from sora_det.workflows.config_data import give_as_coco
from sora_det.workflows.test import check_classes, only_classes, output_folder, write_test_outputs

logger = logging.getLogger("sora_det")

_PICKLES = (".pkl", ".pickle")
_PARTS = tuple(f"model.{name}" for name in ("backbone", "neck", "bbox_head", "auxiliary", "rpn_head", "roi_head"))


def test_with_runner(
    config: str | Path,
    weights: str | Path | None = None,
    data: Data | None = None,
    *,
    data_options: DataOptions | Mapping[str, Any] | None = None,
    split: str | None = None,
    protocol: str | None = None,
    radius: float | None = None,
    work_dir: str | Path | None = None,
    out: str | Path | None = None,
    show: bool = False,
    wait_time: float = 2,
    show_dir: str | Path | None = None,
    name: str | None = None,
    command: str | None = None,
    launcher: str = "none",
    cfg_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Scores | dict[str, float] | None:
    """As `workflows.test.test`. Our model is the one that the weights describe; only the main process gets scores.

    Args:
        out: a file for a copy of the predictions: COCO results as .json, or MMDetection's samples as .pkl.
        show: show each image for `wait_time` seconds. Without a display they are drawn into a folder.

    Returns the metrics' own dictionary if the config has no `AerialMetric`.
    """
    if out is not None and Path(out).suffix not in (".json", *_PICKLES):
        raise UserError(f"{out}: is no format for predictions. Give a name that ends in .json or .pkl.")
    cfg, given = load_config(config, cfg_options), dotted(cfg_options or {})
    # In the copy that a run leaves of its config, load_from is where that run started.
    copied = "given" in cfg.get("default_hooks", {}).get("checkpoint", {}) and "load_from" not in given
    if not (source := weights or (not copied and cfg.get("load_from"))):
        raise UserError(
            f"{config}: is a config, and holds no weights to score. Name them after it, as in "
            f"work_dirs/{config_name(cfg)}/best.safetensors; the word `bundled` names the bundled ones."
        )
    if not weights:
        logger.info("Scoring the config's load_from, %s.", source)
    if dataset_of(cfg, "test") is None:
        raise UserError(f"{cfg.filename}: has no test_dataloader. Start from a shipped config.")
    member = load_weights(str(local_file(source))) if type_name(cfg.model) == "AerialDetector" else None
    with processes(cfg, launcher, options.pop("device", None)):
        folder = all_gather_object(output_folder(work_dir or cfg.get("work_dir")))[0]
        reading = DataOptions.of(data_options).for_geometry(member.spec.geometry if member else None)
        _follow_data(cfg, member, data, reading.to_dict(), split, folder)
        protocol = protocol or (POINTS if member and member.spec.geometry == "point" else None)
        _choose_protocol(cfg, {"protocol": protocol, "radius": radius})
        used = _follow_weights(cfg, member, given, options) if member else {}
        if show and not _has_display():
            show, show_dir = False, show_dir or folder / "shown"
            logger.warning("There is no display to show the images on, so they are drawn into %s.", show_dir)
        native = reads_any_format(cfg, "test") and member is not None
        if show or (show_dir and not native):
            drawn = None if native or not show_dir else str(Path(show_dir).expanduser().absolute())
            hook = {"draw": True, "show": show, "wait_time": wait_time, "test_out_dir": drawn}
            cfg.merge_from_dict({"default_hooks.visualization": {"type": "DetVisualizationHook", **hook}})
        cfg.update(work_dir=str(folder), load_from=None if member else str(local_file(source)), resume=False)
        runner = build_runner(cfg, verbose=False)
        with building(cfg), console(verbose=False):
            loop, model = runner.test_loop, unwrap(runner.model)
        metric = metric_of(loop)
        if member and not same_layers(member.spec.architecture, model.spec.architecture):
            if key := next((key for key in given if key.startswith(_PARTS)), None):
                raise UserError(f"--cfg-options {key}: makes another model than {member.path} holds. Leave it out.")
            member.build()  # a clear error for a description that makes no sense
        if member:
            model.load_state_dict(as_checkpoint(member.spec, member.state)["state_dict"])
        if member and metric:
            check_classes([member], metric.split)
            chosen = with_gsd(metric.split, used.get("gsd"))
            chosen = only_classes(chosen, used["classes"]) if used.get("classes") else chosen
            metric.dataset_meta["split"] = loop.dataloader.dataset.split = chosen
        if out is not None and Path(out).suffix in _PICKLES:
            loop.evaluator.metrics.append(DumpResults(str(Path(out).expanduser())))
        elif out is not None and not (member and metric):
            raise UserError(f"{out}: this config's metric writes JSON by its outfile_prefix. Set that, or use .pkl.")
        with console(verbose=False):
            results = runner.test()
        if not is_main_process():
            return None
    if member is None or metric is None:
        return dict(results)
    points = metric.scores is not None and metric.scores.radius is not None
    detections = [*map(one_per_object, metric.detections)] if points else metric.detections
    write_test_outputs(
        *(folder, [member], model.deployed, used, metric.split, detections, metric.scores),
        name=name,
        command=command,
        show_dir=show_dir,
    )
    if out is not None and Path(out).suffix == ".json" and Path(out).resolve() != (folder / PREDICTIONS).resolve():
        with atomic_path(out) as scratch:
            shutil.copyfile(folder / PREDICTIONS, scratch)
    return metric.scores


def _follow_data(
    cfg: Config, member: Weights | None, data: Data | None, reading: Mapping[str, Any], split: str | None, folder: Path
) -> None:
    """Unless a split is named, the one that the weights were validated on, and never their training images."""
    held_out, trained_on = (member.spec.held_out, [member.spec.trained_on]) if member else (None, [])
    if reads_any_format(cfg, "test"):
        set_data(cfg, data, reading)
        dataset_of(cfg, "test").update(held_out=held_out, trained_on=trained_on, **({"split": split} if split else {}))
    elif data:
        chosen = open_dataset(data, reading).for_scoring(split, held_out, trained_on)
        give_as_coco(cfg, "test", chosen.with_classes(member.spec.classes) if member else chosen, folder)
    elif split:
        raise UserError(f"--split {split}: this config names its own annotation file. Add --data, or change ann_file.")


def _choose_protocol(cfg: Config, settings: Mapping[str, Any]) -> None:
    if given := {key: value for key, value in settings.items() if value is not None}:
        if not (ours := metrics_of(cfg, "test", "AerialMetric")):
            raise UserError(
                f"--{next(iter(given))}: is for an AerialMetric, and {cfg.filename} has none. Leave it out."
            )
        ours[0].update(given)


def _follow_weights(cfg: Config, member: Weights, given: Mapping[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Give the config's model the weights' classes and bands, and return `Detector`'s options."""
    cfg.model.update(classes=member.spec.classes, preprocessing={"bands": member.spec.preprocessing.bands})
    cfg.custom_hooks = [hook for hook in cfg.get("custom_hooks") or () if type_name(hook) != "EMAHook"]  # loaded as is
    limits = "model.test_cfg.rcnn" if network_kind(cfg.model) == "two_stage" else "model.test_cfg"
    for ours, theirs in (("nms_iou", "nms.iou_threshold"), ("max_detections", "max_per_img")):
        if value := options.pop(ours, None) or given.get(f"model.{ours}"):
            cfg.merge_from_dict({f"{limits}.{theirs}": value})
    options = {key: value for key, value in (("size", given.get("model.size")), *options.items()) if value}
    if "deploy" in cfg.get("default_hooks", {}):
        cfg.default_hooks.deploy.update(options)
        options = {key: value for key, value in cfg.default_hooks.deploy.items() if key != "type"}
    elif others := set(options) - {"size"}:
        raise UserError(f"--{others.pop()}: needs default_hooks.deploy, which {cfg.filename} lacks. Leave it out.")
    elif options:
        rescale_pipelines(cfg, options["size"] / cfg.model.get("size", options["size"]))
    return {"tile": "auto", **options}


def _has_display() -> bool:
    """Without one, matplotlib falls back on a backend that only writes files."""
    from matplotlib.backends import BackendFilter, backend_registry

    return matplotlib.get_backend().lower() not in backend_registry.list_builtin(BackendFilter.NON_INTERACTIVE)
