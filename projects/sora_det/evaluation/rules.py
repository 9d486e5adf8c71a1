"""What sets the box protocols apart, as data, and the rows that each of them scores."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from sora_det.datasets.annotations import NO_CLASS, Kind, Split
from sora_det.evaluation import curves
from sora_det.evaluation.columns import (
    DetectionRows,
    GroundTruthRows,
    gather_detections,
    gather_ground_truth,
    group_order,
    places,
)
from sora_det.evaluation.matching import Pairs, find_pairs
from sora_det.evaluation.names import DOTA
from sora_det.evaluation.regions import outside_regions
from sora_det.geometry.detections import Detections

_DECIMALS = np.arange(50, 100, 5) / 100
# Reference tools score these, so each protocol treats their ignored regions as its own tool does. In other data, such
# as a raster that is labelled in part, a detection whose centre is in a region never counts.
_BENCHMARK_FORMATS = ("visdrone", "visdrone-vid", "seadronessee", "dior", "coco", "voc", "yolo")


@dataclass(frozen=True, eq=False)
class Rules:
    """One protocol.

    Attributes:
        method: how it is described beside a score.
        headline: the summary key that its benchmark ranks by.
        thresholds: the ten overlaps from 0.5 to 0.95.
        average: turns a curve into AP.
        capping: which detections the cap keeps: an image's first, its best, or its best of each class.
        recall_caps: the caps at which AR is given, beside the cap itself; none for a protocol without AR.
        excused: kinds of row on which a detection is neither right nor wrong. Other kinds but objects are dropped.
        second_choice: a detection whose best object is taken may take another, and is excused by the share of it
            that an excused row covers. Otherwise it tries only the row with the highest IoU.
        inclusive: a box's sides are max - min + 1.
        toolkit: VisDrone's own steps: ignored regions, flagged rows counted as objects, classes weighted by images.
        polygons: overlaps are those of quadrilaterals, and not of their upright bounds.
    """

    method: str
    headline: str
    average: Callable[[curves.Curve], float]
    capping: Literal["first", "best", "best of each class"]
    thresholds: np.ndarray
    recall_caps: tuple[int, ...] = ()
    excused: tuple[Kind, ...] = ()
    second_choice: bool = False
    inclusive: bool = False
    toolkit: bool = False
    polygons: bool = False


RULES = {
    "visdrone": Rules(
        "the official toolkit's rule",
        "AP",
        curves.all_point,
        "first",
        _DECIMALS,
        recall_caps=(1, 10, 100),
        excused=(Kind.FLAGGED, Kind.CROWD, Kind.DIFFICULT),
        second_choice=True,
        toolkit=True,
    ),
    "coco": Rules(
        "pycocotools' rule",
        "AP",
        curves.hundred_and_one_point,
        "best of each class",
        np.linspace(0.5, 0.95, 10),  # as pycocotools has them: 0.9 is a hair less
        recall_caps=(1, 10, 100),
        excused=(Kind.CROWD, Kind.DIFFICULT),
        second_choice=True,
    ),
    "voc": Rules(
        "all-point AP",
        "AP50",
        curves.all_point,
        "best",
        _DECIMALS,
        excused=(Kind.CROWD, Kind.DIFFICULT),
        inclusive=True,
    ),
    "ultralytics": Rules("its rule up to version 8.4.36", "AP", curves.ramped, "best", _DECIMALS),
    DOTA: Rules(
        "the devkit's rule for oriented boxes",
        "AP50",
        curves.dota_eleven_point,
        "best",
        _DECIMALS + 1e-9,  # an overlap must be above its threshold, by more than rounding
        excused=(Kind.CROWD, Kind.DIFFICULT),
        polygons=True,
    ),
}


@dataclass(frozen=True, eq=False)
class ScoringInput:
    """The rows that a protocol scores.

    Attributes:
        detections: detections within the cap, by class and then by falling score.
        places: each detection's place, from 0, in the order that the cap goes by.
        ground_truth: objects and excused rows, by image.
        excused: a mask of the ground truth.
        unknown: how many detections were left out, by the name of a class that the data lacks.
    """

    rules: Rules
    detections: DetectionRows
    places: np.ndarray
    ground_truth: GroundTruthRows
    excused: np.ndarray
    unknown: Counter[str]

    def pairs(self, *, by_class: bool = True) -> Pairs:
        """What each detection may match, by falling overlap."""
        detections, ground_truth, greedy = self.detections, self.ground_truth, self.rules.second_choice
        if self.rules.inclusive:
            grow = np.array([0, 0, 1, 1])
            detections, ground_truth = (
                replace(detections, boxes=detections.boxes + grow),
                replace(ground_truth, boxes=ground_truth.boxes + grow),
            )
        pairs = find_pairs(detections, ground_truth, self.excused & greedy, later_wins=greedy, by_class=by_class)
        pairs = pairs[pairs.overlaps >= self.rules.thresholds[0]]
        return pairs if greedy or not by_class else pairs.first_choices()


def prepare(split: Split, detections: Sequence[Detections], rules: Rules, cap: int | None) -> ScoringInput:
    ground_truth = gather_ground_truth(split, polygons=rules.polygons)
    predictions, unknown = gather_detections(split, detections, polygons=rules.polygons)
    regions = ground_truth[ground_truth.kinds == Kind.REGION]
    ground_truth = ground_truth[
        (ground_truth.labels != NO_CLASS) & np.isin(ground_truth.kinds, (Kind.OBJECT, *rules.excused))
    ]
    keep = np.ones(len(predictions), bool)
    if split.format not in _BENCHMARK_FORMATS:
        keep = outside_regions(predictions.as_points(), regions, split.shapes)
    elif rules.toolkit:
        ground_truth = ground_truth[outside_regions(ground_truth, regions, split.shapes)]
        keep = outside_regions(predictions, regions, split.shapes)

    # Equal scores are taken in the reference's order of images, and then in the order given.
    names = [Path(path).name for path in split.paths] if rules.toolkit else split.image_ids
    image_order = sorted(range(len(split)), key=lambda image: (isinstance(names[image], str), names[image]))
    order = group_order(np.argsort(image_order)[predictions.images])
    order = order[(keep & (predictions.labels != NO_CLASS))[order]]
    order = order[np.argsort(-predictions.scores[order], kind="stable")]

    place = np.zeros(len(predictions), np.int64)
    if rules.capping == "first":
        place[keep] = places(predictions.images[keep])  # detections of other classes use up places too
    else:
        groups = (
            predictions.images
            if rules.capping == "best"
            else predictions.images * len(split.classes) + predictions.labels
        )
        place[order] = places(groups[order])
    if cap is not None:
        order = order[place[order] < cap]
    order = order[group_order(predictions.labels[order])]
    return ScoringInput(
        rules, predictions[order], place[order], ground_truth, ground_truth.kinds != Kind.OBJECT, unknown
    )
