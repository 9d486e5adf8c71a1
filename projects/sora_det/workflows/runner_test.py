"""Testing through the Runner, with a config's hooks and in any number of processes."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.dist import all_gather_object, is_main_process

from sora_det.common.errors import UserError
from sora_det.common.files import atomic_path
from sora_det.engine.config import load_config, set_data
from sora_det.engine.metric import metric_of
from sora_det.engine.parallel import unwrap
from sora_det.engine.session import build_runner, console, processes
from sora_det.evaluation.results import PREDICTIONS
from sora_det.evaluation.scores import Scores
from sora_det.weights.files import load_weights
from sora_det.workflows.test import check_classes, output_folder, write_test_outputs


def test_with_runner(
    config: str | Path,
    weights: str | Path | None = None,
    data: str | Path | None = None,
    *,
    split: str | None = None,
    protocol: str | None = None,
    work_dir: str | Path | None = None,
    out: str | Path | None = None,
    show_dir: str | Path | None = None,
    name: str | None = None,
    command: str | None = None,
    launcher: str = "none",
    cfg_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Scores | None:
    """As `workflows.test.test`. The model is the one that the weights describe; only the main process gets scores.

    `out` is MMDetection's: a file for a copy of the predictions.
    """
    if out is not None and Path(out).suffix != ".json":
        raise UserError(f"{out}: predictions are written as JSON, never pickled. Give a name that ends in .json.")
    cfg = load_config(config, cfg_options)
    members = [load_weights(weights or cfg.get("load_from"))]
    with processes(cfg, launcher, options.pop("device", None)):
        folder = all_gather_object(output_folder(work_dir))[0]
        set_data(cfg, data)
        cfg.test_dataloader.dataset.held_out = members[0].spec.held_out
        if split is not None:
            cfg.test_dataloader.dataset.split = split
        if protocol is not None:
            cfg.test_evaluator.protocol = protocol
        for key in cfg_options or {}:
            if key.startswith("model.") and key not in ("model.size", "model.score_thr"):
                raise UserError(f"--cfg-options {key}: the model is the one that the weights describe. Leave it out.")
        if "model.size" in (cfg_options or {}):
            options["size"] = options.get("size") or cfg.model.size
        kept = {key: cfg.model[key] for key in ("type", "score_thr") if key in cfg.model}
        cfg.model = {**kept, "classes": members[0].spec.classes, **members[0].spec.architecture}
        cfg.default_hooks.deploy.update({key: value for key, value in options.items() if value})
        cfg.update(work_dir=str(folder), load_from=str(members[0].path), resume=False)
        runner = build_runner(cfg, verbose=False)
        metric = metric_of(runner.test_loop)
        if metric is None:
            raise UserError(f"{cfg.filename}: its test_evaluator has no AerialMetric. Add one.")
        check_classes(members, metric.split)
        with console(verbose=False):
            runner.test()
        if not is_main_process():
            return None
    used = {"tile": "off", **{key: value for key, value in cfg.default_hooks.deploy.items() if key != "type"}}
    write_test_outputs(
        *(folder, members, unwrap(runner.model).deployed, used, metric.split, metric.detections, metric.scores),
        name=name,
        command=command,
        show_dir=show_dir,
    )
    if out is not None and Path(out).resolve() != (folder / PREDICTIONS).resolve():
        with atomic_path(out) as scratch:
            shutil.copyfile(folder / PREDICTIONS, scratch)
    return metric.scores
