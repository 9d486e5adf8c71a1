"""Time from the command to its first result, beside `yolo predict`, on one frame.

    python benchmarks/startup.py [--image PHOTO]

Each command starts a new process, detects in one 1360 x 765 picture at 640 px, and writes a drawing and the boxes.
Ultralytics' YOLOv9-s is built from its description with fresh weights, so nothing is downloaded. With fresh weights
it finds nothing, and so has less to draw than SORA-DET, which runs its bundled weights.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

_SAVE_PEER = "from ultralytics import YOLO; YOLO('yolov9s.yaml').save('peer.pt')"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--image", type=Path, help="default: a generated picture")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 170, 3), np.uint8))
        (Image.open(args.image) if args.image else noise).resize((1360, 765)).save(Path(folder, "frame.jpg"))
        environment = {**os.environ, "YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": folder}

        def seconds(*command: str | Path) -> float:
            start = time.perf_counter()
            subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
            return time.perf_counter() - start

        seconds(sys.executable, "-c", _SAVE_PEER)
        scripts = Path(sys.executable).parent
        peer = [scripts / "yolo", "predict", "model=peer.pt", "source=frame.jpg", "save_txt=True", f"project={folder}"]
        ours = [scripts / "sora-det", "predict", "frame.jpg", "--out"]
        # The first round fills the disk cache. A new folder each time keeps results from being reused.
        rounds = [(seconds(*peer), seconds(*ours, f"run{index}")) for index in range(args.repeats + 1)][1:]

    theirs, mine = (statistics.median(column) for column in zip(*rounds, strict=True))
    print(f"yolo predict      {theirs:.2f} s\nsora-det predict  {mine:.2f} s\nratio             {theirs / mine:.2f}x")


if __name__ == "__main__":
    main()
