"""Peak memory and time of `sora-det predict` on square GeoTIFFs of growing size.

    python benchmarks/raster.py --image PHOTO [--sides 10000 20000 40000] [--strips] [--narrow]

Each raster is the photo repeated, JPEG-compressed, with data in every pixel. The command runs as users run it, and
writes GeoJSON and the overview drawing. Its processor time is given too, which other work on the machine hardly moves.
--narrow swaps the bundled weights for a thin network with random ones, so that a CPU gets through the largest size in
minutes; its threshold is set so that it gives many boxes to merge and write.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import rasterio
from rasterio.windows import Window

from sora_det.media.images import read_image

BLOCK = 512


def write_raster(path: Path, photo: np.ndarray, side: int, strips: bool) -> None:
    layout = {"blockysize": 16} if strips else {"tiled": True, "blockxsize": BLOCK, "blockysize": BLOCK}
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.05, 0, 500000, 0, -0.05, 5000000)}
    storage = {"dtype": "uint8", "compress": "jpeg", "photometric": "ycbcr", "BIGTIFF": "YES"}
    row = photo.transpose(2, 0, 1).take(np.arange(side), axis=2, mode="wrap")
    with (
        rasterio.Env(GDAL_CACHEMAX=128 << 20),
        rasterio.open(path, "w", "GTiff", side, side, 3, **layout, **place, **storage) as file,
    ):
        for top in range(0, side, BLOCK):
            rows = np.arange(top, min(top + BLOCK, side))
            file.write(row.take(rows, axis=1, mode="wrap"), window=Window(0, top, side, len(rows)))


def save_narrow_network(path: Path, image: Path) -> float:
    """Returns the threshold to use."""
    import torch

    from sora_det import Detector
    from sora_det.models.build import build_network
    from sora_det.weights.files import save_weights
    from sora_det.weights.spec import ModelSpec

    torch.manual_seed(0)
    architecture = {
        "backbone": {"type": "SORABackbone", "widths": [4, 8, 16, 16, 16], "depth": 1},
        "neck": {"type": "SBFPN", "widths": [8, 16, 16, 16], "depth": 1},
        "bbox_head": {"type": "DFLHead"},
    }
    network, photo = build_network(architecture, 1).train(), read_image(image)[:640, :640]
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1  # one pass sets the statistics; without them every pixel would score alike
    with torch.no_grad():
        network.candidates(torch.from_numpy(photo.copy()).permute(2, 0, 1)[None], 1)
    save_weights(path, ModelSpec(architecture, ("object",)), network.state_dict())
    return float(Detector(path, conf=0)(photo).scores[10])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--image", type=Path, required=True, help="an aerial photo")
    parser.add_argument("--sides", type=int, nargs="+", default=[10000, 20000, 40000])
    parser.add_argument("--strips", action="store_true", help="store rows, as GDAL does by default, and not tiles")
    parser.add_argument("--narrow", action="store_true", help="use a thin network with random weights")
    args = parser.parse_args()

    print(f"{'side':>7} {'objects':>9} {'peak GiB':>9} {'wall s':>8} {'CPU s':>8} {'CPU s/Mpx':>10} {'of first':>9}")
    first = None
    for side in args.sides:
        with tempfile.TemporaryDirectory() as folder:
            raster, out = Path(folder, "map.tif"), Path(folder, "out")
            write_raster(raster, read_image(args.image), side, args.strips)
            command = [sys.executable, "-m", "sora_det", "predict", raster, "--out", out, "--format", "geojson"]
            if args.narrow:
                # In a process of its own: on Linux a child's peak memory starts from its parent's.
                with ProcessPoolExecutor(1) as pool:
                    conf = pool.submit(save_narrow_network, Path(folder, "narrow.safetensors"), args.image).result()
                command += ["--weights", Path(folder, "narrow.safetensors"), "--conf", str(conf)]
            start = time.perf_counter()
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            wall = time.perf_counter() - start
            if status:
                sys.exit(f"predict failed on {side} x {side} px")
            objects = sum(json.loads((out / "summary.json").read_text())["counts"].values())
        peak = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
        cpu = usage.ru_utime + usage.ru_stime
        rate = cpu / side**2 * 1e6
        first = first or rate
        print(
            f"{side:>7} {objects:>9,} {peak:>9.2f} {wall:>8.0f} {cpu:>8.0f} {rate:>10.3f} {rate / first:>8.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
