"""How `oriented.tar.xz` was made, by the first commit that holds it: oriented weights with INT8 and a gate.

Like the other samples, it is never made again. Run from `tests`.
"""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

import cv2
import numpy as np

HERE = Path(__file__).absolute().parent
sys.path.insert(0, str(HERE.parents[1]))

from helpers.stored_cases import unpack  # noqa: E402
from sora_det import Detector  # noqa: E402
from sora_det.workflows.calibrate import calibrate  # noqa: E402
from sora_det.workflows.export import export  # noqa: E402
from sora_det.workflows.train import train  # noqa: E402


def draw_ships(folder, images, rng):
    """Five bright bars on the upper half of dark water, in DOTA's layout."""
    for part in ("images", "labelTxt"):
        (folder / part).mkdir(parents=True)
    for number in range(images):
        image, rows = np.full((256, 256, 3), 40, np.uint8), []
        for x in range(32, 256, 48):
            corners = cv2.boxPoints(((x, rng.uniform(24, 60)), (28, 11), rng.uniform(0, 180)))
            cv2.fillConvexPoly(image, corners.round().astype(int), (220, 220, 220))
            rows.append(" ".join(f"{value:.1f}" for value in corners.ravel() + 0.5) + " ship 0\n")
        cv2.imwrite(str(folder / f"images/{folder.name}{number}.png"), image)
        (folder / f"labelTxt/{folder.name}{number}.txt").write_text("".join(rows))


def main():
    start, rng = unpack(Path("first")) / "run/best.safetensors", np.random.default_rng(0)
    draw_ships(Path("ships/train"), 12, rng)
    draw_ships(Path("ships/val"), 6, rng)
    options = {"train_dataloader.dataset.crops": {"side": 64, "per_epoch": 800}, "optim_wrapper.optimizer.lr": 0.03}
    train("sora_det_fast", "ships", work_dir="run", epochs=1, size=256, weights=start, oriented=True, options=options)
    calibrate("run/last.safetensors", "ships", "ships.safetensors", minutes=0.6)
    export("ships.safetensors", "onnx", "ships.onnx")
    Path("ships/val/images/val0.png").rename("ships.png")
    found = Detector("ships.safetensors", precision="float32")("ships.png")
    np.savetxt("expected.txt", np.column_stack([found.boxes, found.scores]), "%.4f")

    with tarfile.open(HERE / "oriented.tar.xz", "w:xz", preset=9) as archive:
        for name in ("ships.safetensors", "ships.onnx", "ships.png", "expected.txt"):
            archive.add(
                name, filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
