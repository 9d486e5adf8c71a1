"""Oriented boxes through tiles, TTA, ensembles, the classifier and the tracker, on scenes whose boxes are known."""

from itertools import product

import cv2
import numpy as np
import pytest
import shapely
from shapely import affinity

from helpers.painted import BLUES, ShapeFinder, colour, paint
from sora_det import Detections, Detector, UserError
from sora_det.geometry.resize import resize
from sora_det.inference.classifier import Rescorer
from sora_det.inference.exclusive import one_per_object
from sora_det.inference.tracking import Tracker
from sora_det.weights.classifier import ClassifierSpec, CropClassifier

# Tiles of 256 px start at 0 and 192 in this scene, and overlap from 192 to 256.
SCENE = (448, 448)


class ShipFinder(ShapeFinder):
    """Gives the least rectangle around each colour, turned by up to `wobble` degrees, in OpenCV's description."""

    def __init__(self, size=128, wobble=0.0, overview=True, **spec):
        super().__init__(size, geometry="oriented", **spec)
        self.wobble, self.overview = wobble, overview

    def candidates(self, images, shape, min_score, limit):
        blind = not self.overview and shape != images[0].shape[:2]
        return [self._find(resize(image, shape))[: 0 if blind else limit] for image in images]

    def _find(self, image):
        shades = np.where((image[..., 1] == 255) & (image[..., 2] == BLUES[image[..., 0]]), image[..., 0], 0)
        rows = []
        for shade in np.flatnonzero(np.bincount(shades.ravel())[1:]) + 1:
            (x, y), (width, height), degrees = cv2.minAreaRect(cv2.findNonZero((shades == shade).view(np.uint8)))
            degrees += self.wobble * np.sin(1000 * (x + y))
            rows.append([x + 0.5, y + 0.5, width + 0.5, height + 0.5, np.radians(degrees)])
        rows = np.array(rows, np.float32).reshape(-1, 5)
        return ships(rows[np.minimum(rows[:, 2], rows[:, 3]) > 2])


def ships(rows, scores=None, classes=("shape",)):
    scores = np.full(len(rows), 0.8, np.float32) if scores is None else np.array(scores)
    return Detections(np.array(rows, np.float32), scores, np.zeros(len(rows), np.int64), classes, "oriented")


def moored(centre, length, width, degrees, count=2, gap=1.0):
    """The outlines of ships side by side."""
    offsets = (np.arange(count) - (count - 1) / 2) * (width + gap)
    hulls = [shapely.box(-length / 2, offset - width / 2, length / 2, offset + width / 2) for offset in offsets]
    return [affinity.translate(affinity.rotate(hull, degrees, (0, 0)), *centre) for hull in hulls]


def harbour(hulls, shape=SCENE):
    image = paint(shape, [])
    for shade, hull in enumerate(hulls, 1):
        corners = np.rint((np.array(hull.exterior.coords) - 0.5) * 16).astype(np.int32)
        cv2.fillConvexPoly(image, corners, colour(shade), shift=4)
    return image


def assert_ships(found, hulls, least):
    assert len(found) == len(hulls), (found.boxes, hulls)
    outlines, hulls = shapely.polygons(found.polygons)[:, None], np.array(hulls)
    overlaps = shapely.area(shapely.intersection(outlines, hulls)) / shapely.area(shapely.union(outlines, hulls))
    assert overlaps.max(0).min() > least, (found.boxes, hulls)
    assert (found.boxes[:, 2] >= found.boxes[:, 3]).all()


@pytest.mark.parametrize("overview", [False, True])
@pytest.mark.parametrize(("length", "degrees"), [(60, 45), (200, 45), (200, 135), (200, 10), (200, 70)])
def test_ships_side_by_side_come_out_whole_and_once_across_seams(length, degrees, overview):
    detector = Detector(ShipFinder(wobble=1, overview=overview), tile=256, conf=0.1)
    for centre in product((150, 215, 262), repeat=2):
        hulls = moored(centre, length, length / 10 + 8, degrees)
        assert_ships(detector(harbour(hulls)), hulls, 0.75)


def test_a_ship_longer_than_several_tiles_is_stitched():
    hulls = moored((416, 320), 760, 40, 35)
    found = Detector(ShipFinder(wobble=1, overview=False), tile=256, conf=0.1)(harbour(hulls, (640, 832)))
    assert_ships(found, hulls, 0.88)


def test_tta_and_ensembles_fuse_each_ship_with_itself():
    hulls = moored((120, 100), 150, 20, 45) + moored((300, 70), 90, 20, 89.9) + moored((300, 190), 50, 50, 44, 1)
    image = harbour(hulls, (250, 400))
    for detector in (Detector(ShipFinder(400), tta=True), Detector([ShipFinder(400), ShipFinder(320)])):
        found = detector(image)
        assert_ships(found, hulls, 0.88)
        assert found.scores == pytest.approx([0.8] * 5)


def test_an_ensemble_of_mixed_geometries_is_refused():
    with pytest.raises(UserError, match=r"differ in geometry \(box; oriented\). Run them one at a time"):
        Detector([ShipFinder(), ShapeFinder()])


def test_an_empty_image_gives_rows_of_five():
    for options in ({}, {"tile": 256}, {"tta": True}):
        found = Detector(ShipFinder(), **options)(paint(SCENE, []))
        assert (found.boxes.shape, found.geometry) == ((0, 5), "oriented")


def test_one_box_per_ship_keeps_what_lies_only_within_its_bounds():
    ship, again, bow = [100, 100, 160, 20, np.pi / 4], [101, 100, 21, 158, -np.pi / 4], [140, 140, 30, 18, np.pi / 4]
    beside, dinghy, across = [115, 85, 160, 20, np.pi / 4], [60, 110, 12, 5, 0], [100, 100, 160, 20, -np.pi / 4]
    found = one_per_object(ships([ship, again, bow, beside, dinghy, across], [0.9, 0.8, 0.7, 0.6, 0.5, 0.4]))
    assert found.scores.tolist() == [0.9, 0.6, 0.5, 0.4]


def test_the_classifier_scores_a_ship_as_it_does_its_bounds(tmp_path):
    classes, hulls = ("shape", "other"), moored((100, 100), 120, 20, 45)
    CropClassifier(ClassifierSpec(classes, 0.5)).save(tmp_path / "classifier.safetensors")
    rescorer, image = Rescorer(tmp_path / "classifier.safetensors", classes, 0.9, "cpu", "float32"), harbour(hulls)
    found = ships(ShipFinder()._find(image).boxes, classes=classes)
    upright = Detections(shapely.bounds(shapely.polygons(found.polygons)), found.scores, found.labels, classes)
    rescored, expected = rescorer(image, found), rescorer(image, upright)
    np.testing.assert_allclose(rescored.scores, expected.scores, atol=1e-6)
    np.testing.assert_allclose(rescored.bounds, expected.boxes, atol=1e-3)


def test_ships_side_by_side_keep_their_own_ids():
    """The second is hidden for a while, and meanwhile a third appears, whose bounds overlap the second's."""
    pytest.importorskip("trackers")
    tracker, image, ids = Tracker(30), paint((64, 64), []), {0: set(), 1: set(), 2: set()}
    for frame in range(16):
        shown = [0, 1] if frame < 5 else [0, 2] if frame < 11 else [2, 1, 0]
        rows = [[200 + 2 * frame + 12 * ship, 200 + 2 * frame - 12 * ship, 200, 14, np.pi / 4] for ship in shown]
        for ship, track in zip(shown, tracker.update(ships(rows), image).tolist(), strict=True):
            ids[ship].add(track)
    assert ids == {0: {1}, 1: {2}, 2: {-1, 3}}


def test_supervision_gets_the_corners():
    supervision = pytest.importorskip("supervision")
    converted = ships([[50, 40, 60, 10, np.pi / 2]]).to_supervision()
    np.testing.assert_allclose(converted.xyxy, [[45, 10, 55, 70]], atol=1e-4)
    drawn = supervision.OrientedBoxAnnotator(thickness=1).annotate(paint((90, 90), []), converted)
    np.testing.assert_allclose(cv2.boundingRect(drawn.max(2)), (45, 10, 11, 61), atol=1)
