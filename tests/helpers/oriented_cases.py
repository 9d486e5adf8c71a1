"""Oriented labels and detections for the tests of scoring and outputs, and DOTA's rule as plain loops over shapely."""

import numpy as np
import shapely
from shapely import affinity

from helpers import predict_cases
from helpers.scoring_cases import CLASSES, make_split
from sora_det.datasets.annotations import Kind, Polygons
from sora_det.geometry.detections import Detections, rescale
from sora_det.weights.spec import ModelSpec

# For a picture of 128 x 96: two long neighbours, one that is not turned, and two that reach over the edge.
SHIPS = [
    (60, 48, 100, 8, 35, 0, 0.9),
    (70, 38, 60, 8, 35, 0, 0.8),
    (20, 80, 20, 10, 0, 1, 0.7),
    (124, 70, 30, 6, -60, 0, 0.6),
    (70, 93, 24, 6, 80, 1, 0.5),
]


class ShipFinder(predict_cases.SquareFinder):
    """A runtime that finds the oriented boxes `ships` in every image."""

    spec, ships = ModelSpec({}, predict_cases.CLASSES, geometry="oriented"), SHIPS

    def _find(self, image, shape, min_score):
        super()._find(image, shape, min_score)
        found = oriented_detections(self.ships, self.spec.classes)
        return rescale(found, image.shape[:2], shape)[found.scores > min_score]

    def install(self, patch):
        patch.setattr("sora_det.inference.detector.open_runtimes", lambda *_, **__: [self])
        return self


def assert_outlines(polygons, ships, tolerance=0.02):
    """Each polygon has the corners of its ship, starting from any and going either way round."""
    assert len(polygons) == len(ships)
    for polygon, ship in zip(polygons, ships, strict=True):
        outlines = shapely.LinearRing(np.reshape(polygon, (4, 2))), shapely.LinearRing(turned(*ship[:5]))
        assert shapely.hausdorff_distance(*outlines, densify=0.5) < tolerance


def turned(x, y, length, width, degrees):
    """`(4, 2)` corners of a box whose length is turned clockwise on the image."""
    upright = shapely.box(x - length / 2, y - width / 2, x + length / 2, y + width / 2)
    return np.array(affinity.rotate(upright, degrees).exterior.coords[:4])


def oriented_detections(rows, classes=CLASSES):
    """`rows` are x, y, length, width, degrees, label and score."""
    table = np.array(rows, float).reshape(-1, 7)
    boxes = np.column_stack([table[:, :4], np.radians(table[:, 4])])
    return Detections(boxes, table[:, 6], table[:, 5].astype(np.int64), tuple(classes), "oriented")


def outlined_split(images, classes=CLASSES, format="dota", **fields):
    """`images` holds a list of rows for each image: the outline's vertices, the label and the kind."""
    outlines = [np.array(row[0], float) for image in images for row in image]
    polygons = Polygons(np.cumsum([0, *map(len, outlines)]), np.concatenate(outlines))
    rows = [[(*np.min(xy, 0), *np.ptp(xy, axis=0), *rest) for xy, *rest in image] for image in images]
    stems = [f"{index:04}" for index in range(len(images))]
    return make_split(rows, classes, format, **{"polygons": polygons, "image_ids": stems} | fields)


def random_quadrilaterals(seed):
    """Crowded rows of objects (corners, label, kind) and of results (corners, label, score), none a rectangle."""
    rng = np.random.default_rng(seed)

    def bent(corners, spread):
        while not shapely.Polygon(moved := corners + rng.normal(0, spread, (4, 2))).is_valid:
            pass
        return moved[:: rng.choice([1, -1])]

    def anywhere():
        return turned(*rng.uniform(30, 90, 2), rng.uniform(8, 60), rng.uniform(6, 20), rng.uniform(0, 180))

    objects, results = [], []
    for _ in range(3):
        shapes = [(anywhere(), int(rng.integers(2))) for _ in range(rng.integers(2, 7))]
        shapes += [(corners + rng.normal(0, 2, 2), label) for corners, label in shapes[::2]]
        kinds = rng.choice([Kind.OBJECT, Kind.DIFFICULT], len(shapes), p=[0.8, 0.2])
        objects.append([(bent(corners, 2), label, kind) for (corners, label), kind in zip(shapes, kinds, strict=True)])
        guesses = [(bent(xy, rng.choice([0.3, 2])), n) for xy, n, _ in objects[-1] for _ in range(rng.integers(3))]
        results.append([(*guess, rng.random()) for guess in [*guesses, (anywhere(), 0)]])
    return objects, results


def write_task1(folder, results, classes=CLASSES):
    folder.mkdir(exist_ok=True)
    for label, name in enumerate(classes):
        rows = [
            (f"{n:04}", score, *xy.ravel()) for n, each in enumerate(results) for xy, own, score in each if own == label
        ]
        (folder / f"Task1_{name}.txt").write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    return folder


def dota_ap(objects, results, label, threshold):
    ranked = sorted(((s, n, xy) for n, each in enumerate(results) for xy, own, s in each if own == label), reverse=True)
    taken, hits = set(), []
    for _, image, corners in ranked:
        rows, guess = [row for row in objects[image] if row[1] == label], shapely.Polygon(corners)
        shapes = [shapely.Polygon(row[0]) for row in rows]
        overlaps = [guess.intersection(shape).area / guess.union(shape).area for shape in shapes] or [0]
        best = int(np.argmax(overlaps))
        if overlaps[best] <= threshold:
            hits.append(False)
        elif rows[best][2] == Kind.OBJECT:
            hits.append((image, best) not in taken)
            taken.add((image, best))
    count = sum(row[1] == label and row[2] == Kind.OBJECT for rows in objects for row in rows)
    recall, precision = np.cumsum(hits) / count, np.cumsum(hits) / np.arange(1, len(hits) + 1)
    return 100 * np.mean([max(precision[recall >= step], default=0) for step in np.arange(0, 1.1, 0.1)])
