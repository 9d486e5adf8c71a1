"""Whole jobs, from files to a results file, beside SAHI driving the same weights in float32.

    python benchmarks/whole_jobs.py --data data/VisDrone --flight brighton/ --ground forest.tif [--weights FILE]

flight   the folder's photos, spread evenly. They have no labels, so the boxes are counted.
mosaic   a 5 cm GeoTIFF of `--ground`, mirrored to fill it, with a few labelled cuttings of val frames.
crowded  a 4K sheet of nine val frames, with no GSD.

SAHI has its defaults, with slices of the weights' size, and gets our fused network and NMS through its model interface.
We run `predict` three times: in float32 on all ground, then skipping, then with its defaults, which add INT8. The
ratios between those say where the lead comes from. Each time is processor time, and includes loading the weights. AP is
that of the boxes that the timed run wrote, so at the weights' thresholds, and lower than a benchmark's.
"""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import rasterio

from sora_det import Detections
from sora_det.datasets.annotations import Kind, Split
from sora_det.datasets.dataset import open_dataset
from sora_det.evaluation.protocols import score
from sora_det.geometry.boxes import area, clip, from_xywh
from sora_det.geometry.resize import resize
from sora_det.media.images import read_image, write_jpeg
from sora_det.weights.files import load_weights
from sora_det.workflows.predict import predict

MOSAIC_SIDE, MOSAIC_GSD = 3264, 0.05
CUTTINGS, CUTTING_SIDE = 12, 96


def labelled(val: Split, file: Path, shape: Sequence[int], rows: Sequence[tuple[np.ndarray, np.ndarray]]) -> Split:
    """A split of one image, from pairs of `val`'s rows and their boxes in it."""
    picked, boxes = (np.concatenate(column) for column in zip(*rows, strict=True))
    columns = {"boxes": boxes, "labels": val.labels[picked], "kinds": val.kinds[picked], "areas": area(boxes)}
    image = {"paths": [str(file)], "shapes": np.array([shape[:2]]), "offsets": np.array([0, len(boxes)])}
    return replace(val.subset([0]), **columns, **image, polygons=None, angles=None)


def crowded(val: Split, folder: Path) -> Split:
    height, width = val.shapes[0]
    sheet, rows = np.zeros((3 * height, 3 * width, 3), np.uint8), []
    for (row, column), index in zip(np.ndindex(3, 3), spread(len(val), 9), strict=True):
        sheet[row * height :, column * width :][:height, :width] = read_image(val.paths[index])
        own = np.arange(*val.offsets[index : index + 2])
        rows.append((own, val.boxes[own] + (column * width, row * height) * 2))
    write_jpeg(folder / "crowded.jpg", sheet)
    return labelled(val, folder / "crowded.jpg", sheet.shape, rows)


def mosaic(val: Split, ground: Path, frame_gsd: float, folder: Path) -> Split:
    """Each cutting lies around a seeded object, and keeps the labels of all that it holds at least half of."""
    rng, zoom, pixels = np.random.default_rng(0), frame_gsd / MOSAIC_GSD, read_image(ground)
    spare = [(0, max(MOSAIC_SIDE - side, 0)) for side in pixels.shape[:2]]
    pixels = np.pad(pixels, [*spare, (0, 0)], "symmetric")[:MOSAIC_SIDE, :MOSAIC_SIDE].copy()
    side, rows = round(CUTTING_SIDE * zoom), []
    small = np.flatnonzero((val.kinds == Kind.OBJECT) & (area(val.boxes) < (CUTTING_SIDE / 2) ** 2))
    cells = rng.choice((across := MOSAIC_SIDE // side) ** 2, CUTTINGS, replace=False)
    for row, cell in zip(rng.choice(small, CUTTINGS, replace=False), cells, strict=True):
        index, place = val.owners[row], np.array(divmod(cell, across)) * side
        centre = (val.boxes[row, :2] + val.boxes[row, 2:]) / 2
        left, top = (centre - CUTTING_SIDE / 2).clip(0, val.shapes[index, ::-1] - CUTTING_SIDE).astype(int)
        cutting = read_image(val.paths[index])[top : top + CUTTING_SIDE, left : left + CUTTING_SIDE]
        pixels[place[1] :, place[0] :][:side, :side] = resize(cutting, (side, side))
        own = np.arange(*val.offsets[index : index + 2])
        boxes = clip(val.boxes[own] - (left, top) * 2, CUTTING_SIDE, CUTTING_SIDE)
        kept = area(boxes) > area(val.boxes[own]) / 2
        rows.append((own[kept], boxes[kept] * side / CUTTING_SIDE + np.tile(place, 2)))
    layout = {"tiled": True, "blockxsize": 512, "blockysize": 512, "compress": "deflate", "dtype": "uint8"}
    where = {"crs": "EPSG:32633", "transform": rasterio.Affine(MOSAIC_GSD, 0, 500000, 0, -MOSAIC_GSD, 5000000)}
    with rasterio.open(folder / "mosaic.tif", "w", "GTiff", MOSAIC_SIDE, MOSAIC_SIDE, 3, **layout, **where) as file:
        file.write(pixels.transpose(2, 0, 1))
    return labelled(val, folder / "mosaic.tif", pixels.shape, rows)


def spread(count: int, wanted: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, wanted)).round().astype(int).tolist()


def quality(out: Path, split: Split | None) -> str:
    records = json.loads((out / "predictions.json").read_bytes())
    names = [each["category_name"] for each in records]
    if split is None:
        return ", ".join(f"{count} {name}" for name, count in Counter(names).most_common()) or "no boxes"
    boxes = from_xywh(np.array([each["bbox"] for each in records], np.float32).reshape(-1, 4))
    scores, labels = np.array([each["score"] for each in records]), np.array([*map(split.classes.index, names)], int)
    summary = score(split, [Detections(boxes, scores, labels, split.classes)], "coco", 10_000, warn=False).summary
    objects = (split.kinds == Kind.OBJECT).sum()
    return f"AP {summary['AP']:.1f}, AP50 {summary['AP50']:.1f}; {len(records)} boxes for {objects} objects"


def measure(name: str, files: Sequence[Path], split: Split | None, args: argparse.Namespace, folder: Path) -> None:
    """Print a table row for each way to do one job. The last column is its gain over the row before."""
    seconds: list[float] = []
    if not args.no_peer:
        from whole_jobs_peer import with_sahi
    gate = load_weights(args.weights).spec.skipping
    steps = {
        "scale and tiles": {"precision": "float32"},
        "skipping": {"precision": "float32", "skip": bool(gate and gate.enabled)},
        "INT8": {},
    }
    for step, options in {**({} if args.no_peer else {"SAHI": None}), **steps}.items():
        out, start, notes = folder / f"{name} {step}", time.process_time(), ""
        if options is None:
            with_sahi(files, args.weights, out)
        else:
            summary = predict(files, weights=args.weights, out=out, drawings=False, device="cpu", **options)
            notes = f"; zoom {summary.sources[0].scale.zoom:.2f}"
        seconds.append(time.process_time() - start)
        ratios = f"{seconds[0] / seconds[-1]:.2f} | {seconds[-2:][0] / seconds[-1]:.2f}"
        print(f"| {name} | {step} | {quality(out, split)}{notes} | {seconds[-1]:.2f} | {ratios} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="VisDrone, for the crowded sheet and the mosaic's objects")
    parser.add_argument("--flight", type=Path, help="a folder of drone photos")
    parser.add_argument("--ground", type=Path, help="an image of ground without the weights' classes")
    parser.add_argument("--photos", type=int, default=3, help="how many of the flight's")
    parser.add_argument("--weights", help="calibrated ones (default: the bundled)")
    parser.add_argument("--no-peer", action="store_true", help="leave SAHI out, which takes most of the time")
    args = parser.parse_args()
    spec = load_weights(args.weights).spec
    print(f"INT8: {spec.int8}\nSkipping: {spec.skipping}\n")
    print("| Job | With | Result | CPU s | Ratio | Of this step |\n|---|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_jpeg(folder / "warm.jpg", np.zeros((64, 64, 3), np.uint8))  # so that no timed run pays for an import
        predict(folder / "warm.jpg", weights=args.weights, out=folder / "warm", drawings=False, size=64)
        if args.flight:
            photos = sorted(args.flight.iterdir())
            measure("flight", [photos[index] for index in spread(len(photos), args.photos)], None, args, folder)
        if args.data:
            val = open_dataset(args.data).split("val")
            [(shape, _)] = Counter(map(tuple, val.shapes.tolist())).most_common(1)
            val, scale = val.subset((val.shapes == shape).all(1)), spec.preprocessing.scale
            frame_gsd = scale.gsd * spec.preprocessing.size / max(shape)
            splits = {"mosaic": mosaic(val, args.ground, frame_gsd, folder)} if args.ground else {}
            for name, split in {**splits, "crowded": crowded(val, folder)}.items():
                measure(name, [Path(split.paths[0])], split, args, folder)


if __name__ == "__main__":
    main()
