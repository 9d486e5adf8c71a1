"""Each protocol as plain loops over the rows of `scoring_cases`, sharing no code with the package."""

import contextlib
import io
import math

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from sora_det.datasets.annotations import Kind

THRESHOLDS = [0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95]


def overlap(found, ground_truth, crowd=False, extra=0):
    (x, y, w, h), (tx, ty, tw, th) = found[:4], ground_truth[:4]
    width = min(x + w + extra, tx + tw + extra) - max(x, tx)
    height = min(y + h + extra, ty + th + extra) - max(y, ty)
    if width <= 0 or height <= 0:
        return 0
    own, other = round(w + extra, 9) * round(h + extra, 9), round(tw + extra, 9) * round(th + extra, 9)
    return width * height / (own if crowd else own + other - width * height)


def best_first(rows):
    return sorted(rows, key=lambda row: -row[-1])


def points(outcomes, objects):
    """Recall, precision and score after each of the (hit, score) outcomes, best first."""
    outcomes = best_first(outcomes)
    hits = np.cumsum([hit for hit, _ in outcomes])
    return hits / objects, hits / np.arange(1, len(hits) + 1), np.array([score for _, score in outcomes])


def envelope(values):
    return [max(values[index:]) for index in range(len(values))]


def area_under(recall, precision):
    return float(np.dot(np.diff([0, *recall, 1]), envelope([*precision, 0])))


def three_aps(table, weights=None):
    """`table` is classes by thresholds."""
    means = 100 * np.average(table, axis=0, weights=weights)
    return {"AP": means.mean(), "AP50": means[0], "AP75": means[5]}


def pycocotools_eval(ground_truth, found, cap, image_ids, areas):
    rows = [(image, row) for image, rows in zip(image_ids, ground_truth, strict=True) for row in rows]
    annotations = [
        {
            "id": n + 1,
            "image_id": image,
            "category_id": row[4],
            "bbox": row[:4],
            "area": areas[n],
            "iscrowd": row[5] > 0,
        }
        for n, (image, row) in enumerate(rows)
    ]
    results = [
        {"image_id": image, "category_id": row[4], "bbox": list(row[:4]), "score": row[5]}
        for image, rows in zip(image_ids, found, strict=True)
        for row in rows
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {
            "images": [{"id": image} for image in image_ids],
            "categories": [{"id": label} for label in range(3)],
            "annotations": [each | {"bbox": list(each["bbox"])} for each in annotations],
        }
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
        evaluation.params.maxDets = sorted({1, min(10, cap), cap})
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation.eval


def visdrone(ground_truth, found, shape, cap=500):
    height, width = shape

    def whole(row):
        return [max(1, math.floor(value + 0.5)) for value in row[:4]]

    def outside(row, mask):
        x, y, w, h = whole(row)
        return mask[min(y, height) : y + h, min(x, width) : x + w].sum() / (w * h) < 0.5

    images = []
    for rows, guesses in zip(ground_truth, found, strict=True):
        mask = np.zeros(shape, bool)
        for x, y, w, h in (whole(row) for row in rows if row[5] == Kind.REGION):
            mask[y - 1 : y + h, x - 1 : x + w] = True
        images.append([[row for row in each if outside(row, mask)] for each in (rows, guesses)])

    def curve(label, threshold, limit):
        outcomes, objects = [], 0
        for rows, guesses in images:
            free = [row for row in rows if row[4] == label and row[5] == Kind.OBJECT]
            flagged = [row for row in rows if row[4] == label and row[5] == Kind.FLAGGED]
            objects += len(free) + len(flagged)
            for guess in best_first(row for row in guesses[:limit] if row[4] == label):
                best, index = max(((overlap(guess, row), n) for n, row in enumerate(free)), default=(0, 0))
                if best >= threshold:
                    del free[index]
                    outcomes.append((1, guess[5]))
                elif not any(overlap(guess, row, crowd=True) >= threshold for row in flagged):
                    outcomes.append((0, guess[5]))
        return points(outcomes, objects)[:2]

    holders = [sum(any(row[4] == label for row in rows) for rows, _ in images) for label in range(3)]
    labels, weights = np.flatnonzero(holders), [count for count in holders if count]
    result = three_aps([[area_under(*curve(n, t, cap)) for t in THRESHOLDS] for n in labels], weights)
    for limit in {limit for limit in (1, 10, 100, cap) if limit <= cap}:
        recalls = [[max(curve(n, t, limit)[0], default=0) for t in THRESHOLDS] for n in labels]
        result[f"AR{limit}"] = three_aps(recalls, weights)["AP"]
    return result


def _one_try(ground_truth, found, label, threshold, extra):
    """Each detection tries only the row with the highest IoU."""
    outcomes = []
    for rows, guesses in zip(ground_truth, found, strict=True):
        rows, taken = [row for row in rows if row[4] == label], set()
        for guess in best_first(row for row in guesses if row[4] == label):
            overlaps = [overlap(guess, row, extra=extra) for row in rows] or [0]
            index = int(np.argmax(overlaps))
            if overlaps[index] < threshold:
                outcomes.append((0, guess[5]))
            elif rows[index][5] == Kind.OBJECT:
                outcomes.append((index not in taken, guess[5]))
                taken.add(index)
    return points(outcomes, sum(row[4:] == (label, Kind.OBJECT) for rows in ground_truth for row in rows))


def _curves(ground_truth, found, extra):
    labels = sorted({row[4] for rows in ground_truth for row in rows if row[5] == Kind.OBJECT})
    return [[_one_try(ground_truth, found, label, t, extra) for t in THRESHOLDS] for label in labels]


def voc(ground_truth, found):
    curves = _curves(ground_truth, found, extra=1)
    eleven = [[max(p[r >= step / 10], default=0) for step in range(11)] for (r, p, _), *_ in curves]
    return three_aps([[area_under(r, p) for r, p, _ in row] for row in curves]) | {"AP50_11pt": 100 * np.mean(eleven)}


def ultralytics(ground_truth, found, cap=300):
    def ap(recall, precision):
        y = np.interp(np.linspace(0, 1, 101), [0, *recall, 1], envelope([1, *precision, 0]))
        return np.mean((y[1:] + y[:-1]) / 2) if len(recall) else 0

    ground_truth = [[row for row in rows if row[5] == Kind.OBJECT] for rows in ground_truth]
    curves = _curves(ground_truth, [best_first(rows)[:cap] for rows in found], extra=0)
    grid = -np.linspace(0, 1, 1000)
    p = np.array([np.interp(grid, -s, p, left=1) if len(s) else 0 * grid for (_, p, s), *_ in curves])
    r = np.array([np.interp(grid, -s, r, left=0) if len(s) else 0 * grid for (r, _, s), *_ in curves])
    f1 = list(np.mean(2 * p * r / (p + r + 1e-16), axis=0))
    best = np.convolve([f1[0]] * 50 + f1 + [f1[-1]] * 50, np.ones(101) / 101, "valid").argmax()
    result = three_aps([[ap(r, p) for r, p, _ in row] for row in curves])
    return result | {"P": 100 * p[:, best].mean(), "R": 100 * r[:, best].mean()}
