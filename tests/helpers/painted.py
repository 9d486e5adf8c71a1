"""Scenes of flat shapes, and a runtime that finds them exactly, to test all that surrounds a network."""

import cv2
import numpy as np

from sora_det.geometry.detections import Detections
from sora_det.geometry.resize import resize
from sora_det.weights.spec import RGB, ModelSpec, Preprocessing

BLUES = np.random.default_rng(0).permutation(256)


def colour(shade):
    """Blue is a check on red, which the blurred edge between two shades fails."""
    return shade, 255, BLUES[shade].item()


def paint(shape, boxes):
    """Boxes on black, each in its own shade of red, by which `ShapeFinder` tells them apart. Later ones lie on top."""
    image = np.zeros((*shape, 3), np.uint8)
    for index, (left, top, right, bottom) in enumerate(np.asarray(boxes, int).reshape(-1, 4)):
        image[top:bottom, left:right] = colour(1 + index % 254)
    return image


class ShapeFinder:
    """A `Runtime` that boxes every patch of one colour whose longer side, as it sees it, is within `sides`.

    Like a real network it boxes the visible part of a cut object, and may be surer of that than of the whole.
    """

    device = "cpu"

    def __init__(
        self, size=128, sides=(3, np.inf), classes=("shape",), streams=1, noise=0.0, scale=None, bands=RGB, **spec
    ):
        self.spec = ModelSpec({}, classes, Preprocessing(size, scale=scale, bands=bands), **spec)
        self.sides, self.streams, self.noise = sides, streams, noise
        self.passes = []

    def enter_stream(self):
        pass

    def batch_size(self, shape):
        return 4

    def candidates(self, images, shape, min_score, limit):
        self.passes.append((len(images), shape))
        return [self._find(resize(image, shape))[:limit] for image in images]

    def _find(self, image):
        shades = np.where((image[..., 1] == 255) & (image[..., 2] == BLUES[image[..., 0]]), image[..., 0], 0)
        boxes = [np.zeros((0, 4))]
        for shade in np.flatnonzero(np.bincount(shades.ravel())[1:]) + 1:
            stats = cv2.connectedComponentsWithStats((shades == shade).view(np.uint8))[2][1:]
            boxes.append(np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:4]]))
        boxes = np.concatenate(boxes)
        longer = (boxes[:, 2:] - boxes[:, :2]).max(1)
        boxes = boxes[(self.sides[0] <= longer) & (longer <= self.sides[1])]
        scores = 0.8 + 0.19 / np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))
        boxes += np.random.default_rng(int(boxes.sum())).uniform(-self.noise, self.noise, boxes.shape)
        order = np.argsort(-scores, kind="stable")
        labels = np.zeros(len(boxes), np.int64)
        return Detections(boxes.astype(np.float32), scores.astype(np.float32), labels, self.spec.classes)[order]


def assert_boxes(found, expected, within=0.0):
    """Exactly one box for each expected one."""
    expected = np.asarray(expected, float).reshape(-1, 4)
    assert len(found) == len(expected), (found.boxes, expected)
    if len(expected):
        distances = np.abs(found.boxes[:, None] - expected).max(2)
        assert len(set(distances.argmin(0))) == len(expected), (found.boxes, expected)
        assert distances.min(0).max() <= within + 1e-2, (found.boxes, expected)


def assert_same(found, expected, within=0.0):
    assert found.classes == expected.classes
    np.testing.assert_array_equal(found.labels, expected.labels)
    np.testing.assert_allclose(found.boxes, expected.boxes, rtol=0, atol=100 * within)
    np.testing.assert_allclose(found.scores, expected.scores, rtol=0, atol=within)
