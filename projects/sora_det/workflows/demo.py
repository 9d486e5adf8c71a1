"""The whole job in small: detect, fine-tune, score."""

from __future__ import annotations

from pathlib import Path

from sora_det.common.files import free_name
from sora_det.datasets.scenes import CLASSES, draw_scene, write_scenes
from sora_det.engine.hooks.checkpoints import BEST
from sora_det.engine.hooks.reporting import REPORT
from sora_det.media.images import write_jpeg
from sora_det.workflows.predict import predict
from sora_det.workflows.test import test
from sora_det.workflows.train import train

# The paper's recipe is made for days of training. This one has a minute.
_BRIEF = {
    "optim_wrapper.optimizer": {"_delete_": True, "type": "AdamW", "lr": 5e-4, "weight_decay": 0.01},
    "optim_wrapper.images_per_step": 4,
    "default_hooks.param_scheduler.warmup_epochs": 0,
    "default_hooks.ema.ramp": 200,
    "train_cfg.val_interval": 2,
}


def demo(source: str | None = None, out: str | Path | None = None, epochs: int = 4, device: str | None = None) -> None:
    """Detect in `source`, or else in a drawn scene; then teach the bundled weights two new classes."""
    folder = free_name(Path("runs", "demo")) if out is None else Path(out)
    print("1/3  Detecting with the bundled weights", flush=True)
    if source is None:
        source = str(folder / "scene.jpg")
        write_jpeg(source, draw_scene(1000, (384, 640), length=44).image)
    print(predict(source, out=folder / "detections", device=device).table())

    print(f"\n2/3  Fine-tuning them on drawn scenes of {', '.join(CLASSES)}", flush=True)
    data = write_scenes(folder / "scenes", train=64, val=16)
    run = train(
        "sora_det_visdrone",
        data,
        work_dir=free_name(folder / "train"),
        epochs=epochs,
        size=320,
        weights="bundled",
        device=device,
        options=_BRIEF,
    )

    print("\n3/3  Scoring the result on scenes that it has not seen", flush=True)
    scores = test([run / BEST], data, out=folder / "test", show_dir=folder / "test" / "pictures", device=device)
    assert scores is not None
    print(scores.table())
    print(
        f"\nPictures from the bundled weights:     {folder / 'detections'}"
        f"\nPictures from the fine-tuned weights:  {folder / 'test' / 'pictures'}"
        f"\nThe training report:                   {run / REPORT}"
    )
