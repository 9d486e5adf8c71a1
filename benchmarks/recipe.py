"""What each part of `sora_det_fast` is worth, and SORA-DET against YOLOv9-s under it. The val split is never opened.

    python benchmarks/recipe.py --data data/VisDrone --out runs/recipe [--samples 4000] [--only NAME...]

Every sixth training sequence (the first seven digits of a name) is held out and scored, under the coco protocol.
Every trial starts from scratch and sees the same number of samples, so its CPU time is printed beside its score.
"""

import argparse
import time
from pathlib import Path

from sora_det import Detector
from sora_det.datasets.dataset import open_dataset
from sora_det.evaluation.protocols import score
from sora_det.workflows.train import train

CROPS = "train_dataloader.dataset.crops"
TRIALS = {
    "recipe": {},
    "another-seed": {"randomness.seed": 1},
    "anywhere": {f"{CROPS}.on_objects": 0},
    "no-rarity": {f"{CROPS}.rarity": 0},
    "no-mosaic": {f"{CROPS}.mosaic": 0},
    "no-box-prior": {"model.bbox_head.box_prior": 0},
    "sora-det": {"model.backbone.depth": 3},  # any option of the network keeps the paper's in place of the narrow one
    "yolov9-s": {
        "model.backbone": {"_delete_": True, "type": "YOLOv9Backbone", "scale": "s"},
        "model.neck": {"_delete_": True, "type": "YOLOv9Neck", "scale": "s"},
    },
}


def divide(data: Path, folder: Path) -> Path:
    """A data set of links whose train and val are both from the training sequences."""
    images = [Path(path) for path in open_dataset(data).split("train").paths]
    held = sorted({image.name[:7] for image in images})[2::6]
    for image in images:
        split = folder / f"VisDrone2019-DET-{'val' if image.name[:7] in held else 'train'}"
        for file in (image, image.parents[1] / "annotations" / f"{image.stem}.txt"):
            link = split / file.parent.name / file.name
            link.parent.mkdir(parents=True, exist_ok=True)
            if not link.is_symlink():
                link.symlink_to(file)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--samples", type=int, default=4000, help="in batches of 4")
    parser.add_argument("--only", nargs="+", choices=TRIALS, default=list(TRIALS))
    args = parser.parse_args()

    data = divide(args.data, args.out / "data")
    split = open_dataset(data).split("val")
    unvalidated = dict.fromkeys(("val_dataloader", "val_cfg", "val_evaluator"))
    print("| Trial | AP | AP50 | CPU minutes |\n|---|--:|--:|--:|")
    for name in args.only:
        start, options = time.process_time(), {**unvalidated, f"{CROPS}.per_epoch": args.samples, **TRIALS[name]}
        run = train("sora_det_fast", data, work_dir=args.out / name, epochs=1, batch=4, options=options)
        minutes = (time.process_time() - start) / 60
        found = Detector.for_scoring(run / "last.safetensors")(split.paths)
        summary = score(split, found, "coco", warn=False).summary
        print(f"| {name} | {summary['AP']:.2f} | {summary['AP50']:.2f} | {minutes:.1f} |", flush=True)


if __name__ == "__main__":
    main()
