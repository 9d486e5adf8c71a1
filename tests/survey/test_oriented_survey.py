"""Oriented boxes from photos to the ground, on flights over boats of known length, width and heading."""

import json
from dataclasses import replace

import numpy as np
import pytest

from helpers.flights import Flight, distances_to_truth, read_objects, texture, to_degrees, to_metres
from sora_det.geometry.detections import Detections
from sora_det.geometry.oriented import from_polygons
from sora_det.media.camera import Camera, Position
from sora_det.media.placing import StandIns, place_boxes
from sora_det.survey.flight import survey_views
from sora_det.workflows.survey import survey

# East, north, length, width and heading. The first three are moored side by side.
BOATS = np.array(
    [[0, 0, 8, 2, 45], [1.6, -1.6, 8, 2, 45], [3.2, -3.2, 8, 2, 45], [-9, 5, 5, 1.5, 179.8], [10, 6, 4, 2, 110]]
)


def outlines(flight, pose):
    """The corners, in pixels, of the boats whose centres the photo shows."""
    sin, cos = np.sin(np.radians(BOATS[:, 4])), np.cos(np.radians(BOATS[:, 4]))
    ahead, aside = np.column_stack([sin, cos]) * BOATS[:, 2:3] / 2, np.column_stack([cos, -sin]) * BOATS[:, 3:4] / 2
    corners = BOATS[:, None, :2] + np.stack([ahead + aside, ahead - aside, -ahead - aside, aside - ahead], 1)
    pixels = flight.project(pose, corners.reshape(-1, 2))[0].reshape(-1, 4, 2)
    return pixels[((pixels.mean(1) > 0) & (pixels.mean(1) < flight.size)).all(1)]


def assert_boats(positions, dimensions, share, degrees):
    assert len(positions) == len(BOATS)
    centred = positions - positions.mean(0) + BOATS[:, :2].mean(0)
    order = [np.hypot(*(centred - boat[:2]).T).argmin() for boat in BOATS]
    assert distances_to_truth(centred, BOATS[:, :2])[1].max() < 1
    np.testing.assert_allclose(dimensions[order, :2], BOATS[:, 2:4], rtol=share)
    assert np.abs((dimensions[order, 2] - BOATS[:, 4] + 90) % 180 - 90).max() < degrees
    assert ((dimensions[:, 2] >= 0) & (dimensions[:, 2] < 180)).all()


@pytest.mark.parametrize(
    ("yaw", "pitch", "share", "degrees"), [(0, -90, 0.01, 0.2), (-125, -90, 0.01, 0.2), (30, -75, 0.08, 2)]
)
def test_one_photo_gives_length_width_and_heading(yaw, pitch, share, degrees):
    flight, pose = Flight(size=(4000, 3000)), np.array([0, 0, 40, yaw, pitch, 0.0])
    position = Position(*to_degrees([pose[:2]])[0][::-1])
    camera = Camera((3000, 4000), position, *pose[2:], focal_length=flight.focal)
    placement = place_boxes(camera, from_polygons(outlines(flight, pose)))
    assert_boats(to_metres(placement.positions), placement.dimensions, share, degrees)
    assert place_boxes(camera, np.zeros((0, 5))).dimensions.shape == (0, 3)


def test_boats_side_by_side_are_each_one_object_although_a_strip_is_reversed():
    rng = np.random.default_rng(0)
    flight = Flight(size=(4000, 3000), height_error=0.02, heading_error=2, gps_error=0.5).plan(rng)
    views = []
    for view, pose in zip(flight.views(rng, BOATS[:, :2])[0], flight.true, strict=True):
        rows = from_polygons(outlines(flight, pose))
        rows = rows[rng.random(len(rows)) > 0.2]
        rows += rng.normal(size=rows.shape) * [8, 8, 8, 4, 0.02]
        found = Detections(rows, np.full(len(rows), 0.8), np.zeros(len(rows), int), ("boat",), "oriented")
        views.append(replace(view, detections=found))
    result = survey_views(views, StandIns(), lambda _: lambda _, pairs: flight.ties(rng, pairs, lambda x: 0 * x[:, 0]))
    assert_boats(to_metres(result.positions), result.dimensions, 0.06, 2)


def test_results_with_polygons(tmp_path):
    rng, results = np.random.default_rng(0), []
    flight = Flight(1, 3, steps=(6, 0), height_error=0, heading_error=0, gps_error=0).plan(rng)
    flight.write(rng, tmp_path / "card", texture(rng), 0.1, BOATS[:, :2])
    for number, pose in enumerate(flight.true):
        for corners in outlines(flight, pose):
            record = {"file_name": f"DJI_{number:04}.JPG", "category_name": "boat", "score": 0.8}
            results.append(record | {"polygon": corners.ravel().tolist()})
    (tmp_path / "results.json").write_text(json.dumps(results))
    assert survey(tmp_path / "card", results=tmp_path / "results.json", out=tmp_path / "site").counts == {"boat": 5}
    positions, fields = read_objects(tmp_path / "site" / "objects.geojson")
    assert_boats(positions, np.column_stack([fields[name] for name in ("length_m", "width_m", "heading")]), 0.05, 2)
    table = np.genfromtxt(tmp_path / "site" / "sightings.csv", delimiter=",", names=True)
    assert np.mean([table[f"x{n}"] for n in "1234"]) == pytest.approx(
        np.mean([each["polygon"][::2] for each in results]), abs=0.1
    )
