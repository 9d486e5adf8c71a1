"""What a survey writes: its layers, its counts and its review page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np
import shapely

from sora_det.common.names import aligned, one_line
from sora_det.geometry.boxes import to_xywh
from sora_det.inference.execution import Execution
from sora_det.media.pixels import open_pixels
from sora_det.media.placing import DIMENSIONS
from sora_det.media.terrain import LocalFrame
from sora_det.outputs.layers import Layer, write_layer
from sora_det.outputs.results_folder import ResultsFolder
from sora_det.survey.flight import Survey
from sora_det.survey.review import Picture, ReviewObjects, review_page

OBJECT_FORMATS = ("geojson", "gpkg", "kml", "csv")
_CORNER_FIELDS = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")
_MIN_GAP = 1.0
"""Square metres. Smaller gaps are slivers between outlines."""


class SurveySummary(msgspec.Struct):
    """What `survey` returns, and what `summary.json` holds.

    Attributes:
        counts: Objects on the map by class, most first.
        confirmed: Those of them that were seen in two views or more.
        unplaced: By class, the boxes and tracks without a position. They may repeat each other and the objects.
        views, placed, aligned: The photos and kept frames; those with a place; those that features tie to another.
        wrong_headings: The views that face another way than they record.
        covered_m2, uncovered_m2: The ground in view, and the gaps in it.
        problems: One message for each photo or video that has no place.
        errors: One message for each source that could not be found or read.
        executions: How each network ran, and why; empty for `--results`.
    """

    counts: dict[str, int]
    confirmed: dict[str, int]
    unplaced: dict[str, int]
    views: int
    placed: int
    aligned: int
    wrong_headings: list[str]
    covered_m2: int
    uncovered_m2: int
    problems: list[str]
    errors: list[str]
    executions: list[Execution] = []

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    def table(self) -> str:
        columns = {"objects": self.counts, "seen twice or more": self.confirmed}
        columns |= {"without position": self.unplaced} if self.unplaced else {}
        rows = [["class", *columns]]
        for name in self.counts | self.unplaced:
            rows.append([one_line(name), *(f"{column.get(name, 0):,}" for column in columns.values())])
        rows.append(["all", *(f"{sum(column.values()):,}" for column in columns.values())])
        lines = [
            *aligned(rows, 3),
            f"Of {self.views:,} view(s), {self.placed:,} are placed and {self.aligned:,} aligned.",
        ]
        lines += [one_line(f"Ran {each}.") for each in dict.fromkeys(self.executions)]
        if self.wrong_headings:
            lines.append(f"{len(self.wrong_headings):,} recorded a wrong heading, which was corrected.")
        if self.aligned < self.placed:
            lines.append("Objects in views that are not aligned have larger errors, and are counted less surely.")
        if self.placed:
            lines.append(f"They cover {self.covered_m2 / 1e4:,.2f} ha, and leave gaps of {self.uncovered_m2:,} m2.")
        return "\n".join(lines)


def write_products(
    survey: Survey, folder: ResultsFolder, title: str, errors: Sequence[str], executions: Sequence[Execution] = ()
) -> SurveySummary:
    def write(name: str, suffix: str, layer: Layer) -> None:
        with folder.writing(f"{name}.{suffix}", editable=True) as scratch:
            write_layer(scratch, layer, name)

    objects = _objects(survey)
    for suffix in OBJECT_FORMATS:
        write("objects", suffix, objects)
    write("sightings", "csv", _sightings(survey))
    write("footprints", "geojson", _footprints(survey))
    write("cameras", "geojson", _cameras(survey))
    covered, gaps = _coverage(survey)
    write("uncovered", "geojson", gaps)
    summary = _summarise(survey, covered, sum(gaps.fields["area_m2"]), errors)
    summary.executions = list(executions)
    folder.write("summary.json", [summary.to_json().encode()])
    folder.write("review.html", _review(survey, title))
    return summary


def _objects(survey: Survey) -> Layer:
    rows = np.flatnonzero(np.isfinite(survey.errors))
    order = np.argsort(-survey.detections.scores, kind="stable")
    best = survey.detection_views[order[np.unique(survey.owners[order], return_index=True)[1]]]
    fields: dict[str, Any] = {
        "id": rows + 1,
        "class": [survey.detections.classes[label] for label in survey.labels[rows]],
        "score": survey.scores[rows].round(4),
        "sightings": survey.sightings[rows],
        "misses": survey.misses[rows],
        "error_m": survey.errors[rows].round(2),
        "file_name": [survey.views[view].name for view in best[rows]],
    }
    if survey.detections.geometry == "oriented":
        fields |= dict(zip(DIMENSIONS, survey.dimensions[rows].T, strict=True))
    return Layer(shapely.points(survey.positions[rows]), fields)


def _sightings(survey: Survey) -> Layer:
    """Every box, at its object's position."""
    views, detections = [survey.views[view] for view in survey.detection_views], survey.detections
    cameras = [view.camera and view.camera.position for view in views]
    fields: dict[str, Any] = {
        "object_id": survey.owners + 1,
        "file_name": [view.name for view in views],
        "frame": [view.frame for view in views],
        "class": detections.names,
        "score": detections.scores.astype(np.float64).round(4),
        **dict(
            zip(("x", "y", "width", "height"), to_xywh(detections.bounds.astype(np.float64)).round(1).T, strict=True)
        ),
        "camera_longitude": [position and position.longitude for position in cameras],
        "camera_latitude": [position and position.latitude for position in cameras],
    }
    if detections.geometry == "oriented":
        fields |= dict(zip(_CORNER_FIELDS, detections.polygons.reshape(-1, 8).round(1).T, strict=True))
    points = np.where(np.isfinite(survey.errors), shapely.points(survey.positions), None)
    return Layer(points[survey.owners], fields)


def _outline(footprint: np.ndarray, frame: LocalFrame) -> shapely.Geometry:
    """In the frame's metres. Over steep terrain an outline can cross itself."""
    polygon = shapely.Polygon(frame.to_metres(footprint))
    return polygon if polygon.is_valid else polygon.convex_hull


def _footprints(survey: Survey) -> Layer:
    polygons, views, outcomes = [], [], []
    for view, placed in zip(survey.views, survey.placed, strict=True):
        if placed.footprint is not None:
            frame = LocalFrame(*placed.footprint[0])
            polygons.append(shapely.transform(_outline(placed.footprint, frame).simplify(0.05), frame.to_degrees))
            views.append(view)
            outcomes.append(placed)
    fields: dict[str, Any] = {
        "file_name": [view.name for view in views],
        "frame": [view.frame for view in views],
        "aligned": [int(placed.aligned) for placed in outcomes],
        "heading_was_wrong": [int(placed.heading_was_wrong) for placed in outcomes],
    }
    return Layer(polygons, fields)


def _cameras(survey: Survey) -> Layer:
    """The recorded position of each view's camera."""
    rows = [
        (v, p, v.camera.position)
        for v, p in zip(survey.views, survey.placed, strict=True)
        if v.camera and v.camera.position
    ]
    fields: dict[str, Any] = {
        "file_name": [view.name for view, _, _ in rows],
        "frame": [view.frame for view, _, _ in rows],
        "boxes": [len(view.detections) for view, _, _ in rows],
        "problem": [placed.problem for _, placed, _ in rows],
    }
    return Layer([shapely.Point(position.longitude, position.latitude) for _, _, position in rows], fields)


def _coverage(survey: Survey) -> tuple[float, Layer]:
    """The square metres in view, and the gaps: holes, and the ground between strips that do not meet.

    A gap is ground in no footprint that a square as wide as a photo cannot reach from outside.
    """
    sites: dict[int, list[np.ndarray]] = {}
    for placed in survey.placed:
        if placed.footprint is not None:
            sites.setdefault(placed.site, []).append(placed.footprint)
    covered, polygons, areas = 0.0, [], []
    for footprints in sites.values():
        frame = LocalFrame(*footprints[0][0])
        outlines = shapely.simplify([_outline(footprint, frame) for footprint in footprints], 0.05)
        seen, reach = shapely.union_all(outlines), float(np.sqrt(np.median(shapely.area(outlines))))
        closed = seen.buffer(reach, join_style="mitre").buffer(-reach, join_style="mitre")
        filled = shapely.union_all(shapely.polygons(shapely.get_exterior_ring(shapely.get_parts(closed))))
        flown = shapely.multipoints(shapely.centroid(outlines)).convex_hull
        gaps = [
            gap for gap in shapely.get_parts(filled.difference(seen)) if gap.area >= _MIN_GAP and gap.intersects(flown)
        ]
        covered += seen.area
        polygons += [shapely.transform(gap, frame.to_degrees) for gap in gaps]
        areas += [round(gap.area, 1) for gap in gaps]
    return covered, Layer(polygons, {"area_m2": areas})


def _summarise(survey: Survey, covered: float, uncovered: float, errors: Sequence[str]) -> SurveySummary:
    def count(which: np.ndarray) -> dict[str, int]:
        return dict(Counter(survey.detections.classes[label] for label in survey.labels[which]).most_common())

    on_map, views = np.isfinite(survey.errors), list(zip(survey.views, survey.placed, strict=True))
    problems = Counter((view.name, view.frame is None, placed.problem) for view, placed in views if placed.problem)
    return SurveySummary(
        counts=count(on_map),
        confirmed=count(on_map & (survey.sightings > 1)),
        unplaced=count(~on_map),
        views=len(views),
        placed=sum(placed.problem is None for placed in survey.placed),
        aligned=sum(placed.aligned for placed in survey.placed),
        wrong_headings=[_view_name(view.name, view.frame) for view, placed in views if placed.heading_was_wrong],
        covered_m2=round(covered),
        uncovered_m2=round(uncovered),
        problems=[
            f"{name if is_photo else f'{name}, in {frames} kept frame(s)'}: {problem}."
            for (name, is_photo, problem), frames in problems.items()
        ],
        errors=list(errors),
    )


def _view_name(name: str, frame: int | None) -> str:
    return name if frame is None else f"{name}, frame {frame}"


def _review(survey: Survey, title: str) -> Iterator[bytes]:
    pictures = [
        Picture(
            _view_name(view.name, view.frame),
            view.path,
            view.shape,
            view.detections,
            partial(open_pixels, view.path),
            footprint=placed.footprint,
            corners=placed.corners,
        )
        for view, placed in zip(survey.views, survey.placed, strict=True)
    ]
    objects = ReviewObjects(
        survey.owners, survey.labels, survey.scores, survey.positions, survey.errors, survey.missed, survey.dimensions
    )
    return review_page(pictures, title, objects)
