"""Flights over a flat picture of the ground, with known objects. They use none of the product's geometry."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base
from rasterio.warp import transform
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from sora_det.geometry.detections import Detections
from sora_det.media.camera import Camera, Position
from sora_det.survey.features import MAX_TIES, MIN_TIES
from sora_det.survey.flight import View

LOCAL = "+proj=aeqd +lat_0=46.8 +lon_0=-92 +datum=WGS84"
FOCAL_35MM = 24
_NED_TO_ENU, _CAMERA_TO_BODY = np.array([[0, 1, 0], [1, 0, 0], [0, 0, -1]]), np.array([[0, 0, 1], [1, 0, 0], [0, 1, 0]])


def to_degrees(metres):
    return np.array(transform(LOCAL, "EPSG:4326", *np.transpose(metres))).T


def to_metres(degrees):
    return np.array(transform("EPSG:4326", LOCAL, *np.transpose(degrees))).T


def texture(rng, side=900):
    """Ground with detail at several scales."""
    layers = (
        cv2.resize(rng.normal(size=(side // n,) * 2), (side, side), interpolation=cv2.INTER_CUBIC) for n in (6, 15)
    )
    return np.repeat(np.clip(128 + 35 * sum(layers), 0, 255).astype(np.uint8)[..., None], 3, axis=2)


def herds(rng, count, half_extent, spacing=2.0):
    """`count` groups of 4 x 4 objects, `spacing` apart."""
    grid = np.mgrid[:4, :4].reshape(2, -1).T * spacing - 1.5 * spacing
    cells = np.mgrid[tuple(slice(-half + 6, half - 5.9, 12) for half in half_extent)].reshape(2, -1).T
    turns = Rotation.from_euler("z", rng.uniform(0, 7, (count, 1))).as_matrix()[:, :2, :2]
    return (grid @ turns + rng.permutation(cells)[:count, None]).reshape(-1, 2)


@dataclass
class Flight:
    """Strips flown east and west. Errors are standard deviations, drawn for each photo unless `shared`."""

    strips: int = 3
    per_strip: int = 4
    steps: tuple = (10.0, 18.0)
    height: float = 30.0
    pitch: float = -90.0
    size: tuple = (320, 240)
    gps_error: float = 2.0
    heading_error: float = 5.0
    height_error: float = 0.1
    shared: bool = False
    reversed_strip: int | None = 1
    missed: float = 0.2
    omit: tuple = ()
    true: list = field(default_factory=list)
    recorded: list = field(default_factory=list)

    def plan(self, rng):
        """Fill `true` and `recorded` with each photo's east, north, height, yaw, pitch and roll."""
        errors = np.array([self.gps_error, self.gps_error, self.height_error * self.height, self.heading_error, 0, 0])
        bias = errors * (0, 0, *rng.choice([-1, 1], 2), 0, 0)
        for strip in range(self.strips):
            for place in range(self.per_strip)[:: -1 if strip % 2 else 1]:
                where = (np.array([place, strip]) - (np.array([self.per_strip, self.strips]) - 1) / 2) * self.steps
                planned = np.array([*where, self.height, -90 if strip % 2 else 90, self.pitch, 0])
                true = planned + rng.normal(size=6) * (0.5, 0.5, 0.3, 2, 0.7, 0.7)
                recorded = np.array([*true[:4], *planned[4:]]) + rng.normal(size=6) * errors * np.where(
                    self.shared * bias, 0, 1
                )
                recorded += self.shared * bias + (0, 0, 0, 180 * (strip == self.reversed_strip), 0, 0)
                self.true.append(true)
                self.recorded.append(recorded)
        return self

    @property
    def focal(self):
        return FOCAL_35MM * np.hypot(*self.size) / np.hypot(36, 24)

    def projection(self, pose):
        """3 x 4, from east, north and up to pixels."""
        rotation = _NED_TO_ENU @ Rotation.from_euler("ZYX", pose[3:], degrees=True).as_matrix() @ _CAMERA_TO_BODY
        lens = np.array([[self.focal, 0, self.size[0] / 2], [0, self.focal, self.size[1] / 2], [0, 0, 1]])
        return lens @ np.column_stack([rotation.T, -rotation.T @ pose[:3]])

    def project(self, pose, points):
        """The pixels and depths of `(N, 2)` points on the ground, or of `(N, 3)` points."""
        points = np.column_stack([points, np.zeros((len(points), 3 - points.shape[1])), np.ones(len(points))])
        pixels = points @ self.projection(pose).T
        return pixels[:, :2] / pixels[:, 2:], pixels[:, 2]

    def sight(self, rng, pose, objects, size=1.0):
        """Which objects are detected, and their xyxy boxes: a little off, and cut at the photo's edge."""
        pixels, depths = self.project(pose, objects)
        seen = np.flatnonzero(
            (depths > 0) & (depths < 4 * self.height) & ((pixels > 0) & (pixels < self.size)).all(axis=1)
        )
        seen = seen[rng.random(len(seen)) >= self.missed]
        sides = (size * self.focal / depths[seen])[:, None]
        boxes = np.tile(pixels[seen], 2) + sides * rng.normal((-0.5, -0.5, 0.5, 0.5), 0.07, (len(seen), 4))
        return seen, np.clip(boxes, 0, self.size * 2)

    def views(self, rng, objects):
        """The flight without pixels: its views, and the object of each of their boxes."""
        tree, views, owners = KDTree(objects[:, :2]), [], []
        degrees = to_degrees(np.array(self.recorded)[:, :2])
        for true, recorded, (longitude, latitude) in zip(self.true, self.recorded, degrees, strict=True):
            near = np.array(tree.query_ball_point(true[:2], 2 * self.height), int)
            seen, boxes = self.sight(rng, true, objects[near])
            owners += near[seen].tolist()
            position = Position(latitude, longitude, 200 + recorded[2])
            camera = Camera(self.size[::-1], position, *recorded[2:], focal_length=self.focal)
            detections = Detections(boxes, np.full(len(seen), 0.8), np.zeros(len(seen), int), ("sheep",))
            views.append(View(f"{len(views)}.jpg", Path(), camera.shape, camera, detections))
        return views, np.array(owners)

    def ties(self, rng, pairs, elevation):
        """Made-up tie points, 0.6 px off at 800 px, on ground whose `elevation` is a function of `(N, 2)` points."""
        ties = {}
        for pair in pairs:
            poses = [self.true[photo] for photo in pair]
            points = (poses[0][:2] + poses[1][:2]) / 2 + rng.uniform(-0.7, 0.7, (150, 2)) * self.height
            points = np.column_stack([points, elevation(points)])
            pixels = np.stack([self.project(pose, points)[0] for pose in poses], axis=1)
            pixels += rng.normal(0, 0.6 * self.size[0] / 800, pixels.shape)
            pixels = pixels[((pixels > 0) & (pixels < self.size)).all(axis=(1, 2))]
            if len(pixels) >= MIN_TIES:
                ties[pair] = pixels[:MAX_TIES].astype(np.float32)
        return ties

    def render(self, rng, pose, ground, gsd):
        """`ground` is north up and centred on the origin. Each photo has its own exposure and noise."""
        rows, columns = ground.shape[:2]
        to_ground = np.array([[gsd, 0, gsd * (1 - columns) / 2], [0, -gsd, gsd * (rows - 1) / 2], [0, 0, 1]])
        matrix = np.array([[1, 0, -0.5], [0, 1, -0.5], [0, 0, 1]]) @ self.projection(pose)[:, [0, 1, 3]] @ to_ground
        image = cv2.warpPerspective(ground, matrix, self.size, borderValue=(90, 90, 90))
        noise = 3 * rng.standard_normal((*image.shape[:2], 1), np.float32)
        return np.clip(image * np.float32(rng.uniform(0.8, 1.2)) + noise, 0, 255).astype(np.uint8)

    def write(self, rng, folder, ground, gsd, objects):
        """Write the photos and `results.json` to `folder`. Returns the object of each result."""
        folder.mkdir(parents=True, exist_ok=True)
        results, owners = [], []
        for number, (true, recorded) in enumerate(zip(self.true, self.recorded, strict=True)):
            name = f"DJI_{number:04}.JPG"
            self.save(folder / name, self.render(rng, true, ground, gsd), recorded)
            seen, boxes = self.sight(rng, true, objects)
            owners += seen.tolist()
            for left, top, right, bottom in boxes.tolist():
                box, score = [left, top, right - left, bottom - top], rng.uniform(0.5, 0.9)
                results.append({"file_name": name, "category_name": "sheep", "bbox": box, "score": score})
        (folder / "results.json").write_text(json.dumps(results))
        return np.array(owners)

    def save(self, path, image, pose):
        longitude, latitude = to_degrees([pose[:2]])[0]
        exif = Image.Exif()
        exif[IFD.GPSInfo] = {1: "N", 2: _sexagesimal(latitude), 3: "W", 4: _sexagesimal(-longitude), 6: 200 + pose[2]}
        exif[IFD.Exif] = {Base.FocalLengthIn35mmFilm: FOCAL_35MM}
        names = ("RelativeAltitude", "GimbalYawDegree", "GimbalPitchDegree", "GimbalRollDegree")
        values = dict(zip(names, (pose[2], (pose[3] + 180) % 360 - 180, *pose[4:]), strict=True))
        xmp = "".join(f' drone-dji:{name}="{value:+.2f}"' for name, value in values.items() if name not in self.omit)
        Image.fromarray(image).save(path, quality=85, exif=exif.tobytes(), xmp=f"<rdf:Description{xmp}/>".encode())


def _sexagesimal(degrees):
    return float(int(degrees)), float(int(degrees * 60 % 60)), round(degrees * 3600 % 60, 5)


def read_objects(path):
    """A layer's positions in local metres, and its properties by name."""
    features = json.loads(path.read_text())["features"]
    fields = {name: np.array([each["properties"][name] for each in features]) for name in features[0]["properties"]}
    return to_metres([each["geometry"]["coordinates"] for each in features]), fields


def distances_to_truth(positions, truth):
    """The rows of `positions` that pair off with `truth` at the least sum of squares, and their distances."""
    distances = cdist(positions, truth)
    rows, columns = linear_sum_assignment(distances**2)
    return rows, distances[rows, columns]
