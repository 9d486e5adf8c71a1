"""One Ultralytics model trained against the clock, for `race.py`, which describes the settings."""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from peer import offline_yolo, write_yolo

from sora_det import Detections
from sora_det.datasets.annotations import Split

SHARES = (1 / 4, 1 / 2, 1)
WARMUP_STEPS = 50
ORIENTED_CANDIDATES = 2000
"""Its rotated NMS compares all with all, so it gets only this many of the best."""


def train(model: str, data: Path, out: Path, minutes: float, size: int, batch: int, device: str) -> None:
    """Leave the averaged weights in `out` at each of `SHARES` of the time, named by the minutes spent."""
    with tempfile.TemporaryDirectory() as folder:
        # Off the clock: its users have their data in this form.
        labels = write_yolo(data, Path(folder) / "data", oriented=model.endswith("-obb"))
        start, steps, due = time.monotonic(), 0, list(SHARES)
        yolo = offline_yolo(f"{model}.yaml", Path(folder))
        import torch
        from safetensors.torch import save_file

        threads = len(os.sched_getaffinity(0))

        def before_step(trainer: Any) -> None:
            nonlocal steps
            steps += 1
            torch.set_num_threads(threads)  # it would leave one core idle
            spent = (time.monotonic() - start) / 60
            if spent >= due[0] * minutes:
                weights = {name: value.contiguous() for name, value in trainer.ema.ema.state_dict().items()}
                save_file(weights, out / f"{spent:.2f}.safetensors", {"samples": str((steps - 1) * batch)})
                del due[0]
                if not due:
                    raise SystemExit
            for group in trainer.optimizer.param_groups:
                group["lr"] = group["initial_lr"] * min(steps / WARMUP_STEPS, 1) * max(1 - spent / minutes, 0.01)

        yolo.add_callback("on_train_batch_start", before_step)
        out.mkdir(parents=True)
        yolo.train(
            data=labels,
            epochs=10_000,
            imgsz=size,
            batch=batch,
            nbs=batch,
            optimizer="AdamW",
            lr0=0.002,
            momentum=0.9,
            warmup_epochs=0,
            cache="ram",
            amp=device != "cpu",  # it refuses bfloat16 on a CPU
            device=device,
            val=False,
            save=False,
            plots=False,
            project=Path(folder) / "run",
        )


def detect(model: str, weights: Path, split: Split, size: int, device: str) -> list[Detections]:
    """Its own prediction, with NMS as in its validation: several labels per box, and no time limit."""
    with tempfile.TemporaryDirectory() as folder:
        yolo = offline_yolo(f"{model}.yaml", Path(folder))
        import torchvision  # noqa: F401  (once it is imported, the peer uses its faster NMS)
        from safetensors.torch import load_file
        from ultralytics.nn.tasks import DetectionModel, OBBModel
        from ultralytics.utils import nms

        oriented = model.endswith("-obb")
        yolo.model = (OBBModel if oriented else DetectionModel)(f"{model}.yaml", nc=len(split.classes), verbose=False)
        yolo.model.load_state_dict(load_file(weights))
        options = {"imgsz": size, "conf": 0.001, "max_det": 500, "device": device, "verbose": False}
        limits = {"max_time_img": 60, **({"max_nms": ORIENTED_CANDIDATES} if oriented else {})}
        with patch.object(nms, "non_max_suppression", partial(nms.non_max_suppression, multi_label=True, **limits)):
            results = (yolo.predict(path, **options)[0] for path in split.paths)
            found = [(each.obb if oriented else each.boxes).cpu().numpy() for each in results]
    if oriented:
        return [Detections(each.xywhr, each.conf, each.cls.astype(int), split.classes, "oriented") for each in found]
    return [Detections(each.xyxy, each.conf, each.cls.astype(int), split.classes) for each in found]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("minutes", type=float)
    parser.add_argument("size", type=int)
    parser.add_argument("batch", type=int)
    parser.add_argument("device")
    train(**vars(parser.parse_args()))
