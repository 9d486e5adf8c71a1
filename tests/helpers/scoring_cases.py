"""Small splits and detections for the tests of scoring and of the report."""

import numpy as np

from sora_det.datasets.annotations import NO_CLASS, Kind, Split
from sora_det.geometry.boxes import from_xywh
from sora_det.geometry.detections import Detections

CLASSES = ("car", "bus", "boat")


def make_split(images, classes=CLASSES, format="coco", shape=(200, 240), **fields):
    """`images` holds a list of rows for each image: x, y, w, h, label and, if it is no plain object, a kind."""
    rows = np.array([(*row, Kind.OBJECT)[:6] for image in images for row in image], float).reshape(-1, 6)
    defaults = {
        "name": "val",
        "category_ids": tuple(range(1, len(classes) + 1)),
        "image_ids": list(range(1, len(images) + 1)),
        "paths": [f"{index:04}.jpg" for index in range(len(images))],
        "shapes": np.tile(shape, (len(images), 1)),
        "offsets": np.cumsum([0, *map(len, images)]),
        "boxes": from_xywh(rows[:, :4]),
        "labels": rows[:, 4].astype(np.int64),
        "kinds": rows[:, 5].astype(np.uint8),
        "areas": rows[:, 2] * rows[:, 3],
    }
    return Split(format=format, classes=tuple(classes), **defaults | fields)


def make_detections(images, classes=CLASSES):
    """`images` holds a list of rows for each image: x, y, w, h, label, score."""
    tables = [np.array(image, float).reshape(-1, 6) for image in images]
    return [Detections(from_xywh(t[:, :4]), t[:, 5], t[:, 4].astype(np.int64), tuple(classes)) for t in tables]


def random_case(seed, kinds=(), tied_scores=True):
    """Rows of objects and of detections that overlap a lot.

    Boxes sit on a coarse grid, so that overlaps tie with each other and with thresholds, and areas with 32² and 96².
    """
    rng = np.random.default_rng(seed)
    step = rng.choice([0.5, 1, 3.2, 8, 16])

    def box():
        return [*rng.integers(-1, 12, 2), *rng.integers(1, 11, 2)]

    def pixels(cells):
        return [round(float(cell * step), 1) for cell in cells]

    def near(cells):
        return np.maximum(cells + rng.choice([-1, 0, 0, 0, 0, 1], 4), [-2, -2, 0, 0])

    ground_truth, found = [], []
    for image in range(rng.integers(1, 6)):
        boxes = [(box(), rng.integers(3)) for _ in range(rng.integers(image == 0, 9))]
        boxes += [(np.maximum(near(cells), 1), label) for cells, label in boxes if rng.random() < 0.6]
        rows = [(*pixels(b), n, rng.choice(kinds) if kinds and rng.random() < 0.25 else 0) for b, n in boxes]
        ground_truth.append([(*row[:4], NO_CLASS, row[5]) if row[5] == Kind.REGION else row for row in rows])
        guesses = [(near(b), n if rng.random() < 0.9 else 0) for b, n in boxes for _ in range(rng.integers(4))]
        guesses += [(box(), rng.integers(3)) for _ in range(rng.integers(6))]
        scores = rng.integers(1, 9, len(guesses)) / 8 if tied_scores else rng.random(len(guesses))
        found.append([(*pixels(guesses[i][0]), guesses[i][1], scores[i]) for i in rng.permutation(len(guesses))])
    ground_truth[0].append((180, 180, 12, 12, 0, Kind.OBJECT))
    found[0].append((181, 180, 12, 12, 0, 0.5))
    return ground_truth, found


def make_points(images, gsd=None, classes=CLASSES, **fields):
    """A split of points. `images` holds a list of rows for each image: x, y, label."""
    rows = [[(x, y, 0, 0, label) for x, y, label in image] for image in images]
    gsds = None if gsd is None else np.broadcast_to(np.array(gsd, float), len(images))
    return make_split(rows, classes, geometry="point", gsds=gsds, **fields)


def make_point_detections(images, classes=CLASSES):
    """Small boxes about points. `images` holds a list of rows for each image: x, y, label, score."""
    return make_detections([[(x - 2, y - 2, 4, 4, *rest) for x, y, *rest in image] for image in images], classes)
