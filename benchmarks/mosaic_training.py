"""Training on a huge raster, read by window, beside the same job on a raster small enough to be cached.

    python benchmarks/mosaic_training.py --raster ortho.tif --labels trees.gpkg --out runs/mosaic [--side 40000]

The raster's first 1024 px and their labels are repeated to fill both. Each job has a process of its own, and is
timed in CPU seconds: until its first step, and per step after that.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

PATCH = 1024
STEPS, WARMUP = 12, 2


def write_site(args: argparse.Namespace, side: int, folder: Path) -> int:
    """Return the number of labels."""
    import numpy as np
    import pyogrio
    import rasterio
    import shapely

    from sora_det.datasets.gis.layers import read_layer

    folder.mkdir(parents=True, exist_ok=True)
    with rasterio.open(args.raster) as source:
        patch, crs, transform = source.read([1, 2, 3])[:, :PATCH, :PATCH], source.crs, source.transform
    shapes = read_layer(args.labels, crs).geometries
    shapes = shapes[shapely.within(shapes, shapely.box(*transform * (0, PATCH), *transform * (PATCH, 0)))]
    corners = list(product(range(0, side, PATCH), repeat=2))
    if not (folder / "ortho.tif").exists():
        layout = {"tiled": True, "compress": "jpeg", "photometric": "ycbcr", "bigtiff": "yes"}
        with rasterio.open(
            folder / "ortho.tif", "w", "GTiff", side, side, 3, crs, transform, "uint8", **layout
        ) as file:
            for top, left in corners:
                part = patch[:, : side - top, : side - left]
                file.write(part, window=((top, top + part.shape[1]), (left, left + part.shape[2])))
    moves = [(left * transform.a, top * transform.e) for top, left in corners]
    labels = np.concatenate([shapely.transform(shapes, lambda xy, move=move: xy + move) for move in moves])
    pyogrio.raw.write(folder / "trees.gpkg", shapely.to_wkb(labels), [], [], crs=crs.to_wkt(), geometry_type="Unknown")
    return len(labels)


def run_job(folder: str) -> None:
    from mmengine.hooks import Hook
    from mmengine.registry import HOOKS

    from sora_det.workflows.train import train

    times = []

    @HOOKS.register_module()
    class StepTimer(Hook):
        def before_train_iter(self, *_arguments: object, **_named: object) -> None:
            times.append(time.process_time())
            if len(times) > WARMUP + STEPS:
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
                print(
                    json.dumps([times[0], (times[-1] - times[WARMUP]) / STEPS, peak]), file=sys.__stdout__, flush=True
                )
                raise SystemExit

    options = {"custom_hooks": [{"type": "StepTimer"}], "model.preprocessing.scale.zoom": 0.5}
    train("sora_det_fast", folder, work_dir=f"{folder}-{time.time_ns()}", minutes=10, options=options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("raster", "labels", "out"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--side", type=int, default=40_000)
    args = parser.parse_args()

    print("| Raster | Labels | Start, s | Step, s | Speed | Peak, GiB |\n|--:|--:|--:|--:|--:|--:|")
    cached = None
    for side in (2 * PATCH, args.side):
        labels = write_site(args, side, folder := args.out / str(side))
        job = subprocess.run([sys.executable, __file__, "--job", folder], check=True, stdout=subprocess.PIPE, text=True)
        start, step, peak = json.loads(job.stdout.splitlines()[-1])
        cached = cached or step
        print(f"| {side:,} px | {labels:,} | {start:.1f} | {step:.2f} | {cached / step:.0%} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    run_job(sys.argv[2]) if sys.argv[1:2] == ["--job"] else main()
