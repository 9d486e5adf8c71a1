"""Scoring detections as each benchmark does."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from sora_det.common.errors import UserError
from sora_det.datasets.annotations import Kind, Split
from sora_det.evaluation import curves
from sora_det.evaluation.columns import gather_ground_truth, geometry_of, has_outlines
from sora_det.evaluation.matching import Pairs, assign
from sora_det.evaluation.names import DOTA, POINTS, PROTOCOLS
from sora_det.evaluation.outcomes import match_points
from sora_det.evaluation.point_scores import score_points
from sora_det.evaluation.rules import RULES, Rules, ScoringInput, prepare
from sora_det.evaluation.scores import SIZES, Row, Scores
from sora_det.evaluation.thresholds import thresholds_of
from sora_det.geometry.detections import Detections, best_first
from sora_det.geometry.kinds import GeometryName

logger = logging.getLogger("sora_det")

_OFFICIAL = {"visdrone": "visdrone", "seadronessee": "coco", "dior": "voc", "voc": "voc"}
_COCO_CAPS = {"visdrone": 500, "seadronessee": 100}
_DOTA_PIXELS_PER_BOX, _DOTA_MOST_BOXES = 1000, 100_000


def default_protocol(split: Split, geometry: GeometryName = "box") -> str:
    """The protocol for detections of `geometry` on a split.

    That is `points` for points, and `dota` for oriented boxes unless all labels are upright. Otherwise it is the data
    set's official protocol, or `coco`.
    """
    if "point" in (split.geometry, geometry):
        return POINTS
    if split.geometry == "oriented" or (geometry == "oriented" and (has_outlines(split) or not split.labelled)):
        return DOTA
    return _OFFICIAL.get(split.format, "coco")


def detection_cap(split: Split, protocol: str | None = None) -> int:
    """How many boxes per image a detector should keep for this protocol."""
    protocol = choose_protocol(split, protocol)
    if protocol == "visdrone":
        return 500
    if protocol == "ultralytics":
        return 300
    if protocol == "coco" and split.format in _COCO_CAPS:
        return _COCO_CAPS[split.format]
    ground_truth = gather_ground_truth(split)
    densest = int(np.bincount(ground_truth.images[ground_truth.kinds == Kind.OBJECT]).max(initial=0))
    if protocol == POINTS:  # it has no cap, so there must be room for false alarms and for repeats not yet merged
        return max(1000, 5 * densest)
    if protocol == DOTA and not split.labelled:  # no cap either, and a whole scene may hold thousands of objects
        pixels = int(split.shapes.prod(axis=1).max(initial=0))
        densest = min(pixels // _DOTA_PIXELS_PER_BOX, _DOTA_MOST_BOXES)
    steps = (100, 300, 500) if protocol == "coco" else (300, 500)
    return next((step for step in steps if step >= densest), -(-densest // 1000) * 1000)


def score(
    split: Split,
    detections: Sequence[Detections],
    protocol: str | None = None,
    max_detections: int | None = None,
    *,
    radius: float | None = None,
    thresholds: Sequence[float] | None = None,
    warn: bool = True,
) -> Scores:
    """Score one `Detections` per image, in the split's order. Classes are matched by name, ignoring case.

    Args:
        protocol: one of `PROTOCOLS`; by default `default_protocol`.
        max_detections: replaces the protocol's cap.
        radius: for `points`, in metres if the split's GSDs are known, else in pixels. By default from the labels.
        thresholds: for `points`, one for each of the detector's classes. By default they are chosen on this split.
        warn: log the result's `notes`.
    """
    protocol = choose_protocol(split, protocol, radius, geometry_of(detections))
    if not split.labelled:
        raise UserError(f"The split {split.name!r} has no labels, so it cannot be scored. Choose another with --split.")
    if max_detections is not None and max_detections < 1:
        raise UserError(f"The cap on detections is {max_detections}; it must be at least 1.")
    if protocol == POINTS:
        if max_detections is not None:
            detections = [best_first(each)[:max_detections] for each in detections]
        scores = _score_points(split, detections, radius, thresholds)
    else:
        scores = _score_boxes(split, detections, protocol, max_detections)
    if warn:
        for note in scores.notes:
            logger.warning(note)
    return scores


def _score_points(
    split: Split, detections: Sequence[Detections], radius: float | None, thresholds: Sequence[float] | None
) -> Scores:
    outcomes = match_points(split, detections, radius)
    if not len(outcomes.objects):
        raise _no_objects(split)
    notes = _unknown_classes(outcomes.unknown)
    if radius is not None and outcomes.radius and outcomes.radius.unit == "px":
        notes.append(f"The GSD of some images is unknown, so the radius is {outcomes.radius}. For metres, give --gsd.")
    return score_points(split, outcomes, thresholds_of(outcomes) if thresholds is None else thresholds, tuple(notes))


def _score_boxes(split: Split, detections: Sequence[Detections], protocol: str, max_detections: int | None) -> Scores:
    rules = RULES[protocol]
    cap = max_detections or (None if protocol in ("voc", DOTA) else detection_cap(split, protocol))
    prepared = prepare(split, detections, rules, cap)
    pairs = prepared.pairs()
    whole = _Tally(prepared, pairs, len(split.classes))
    if not len(whole.labels):
        raise _no_objects(split)

    columns = whole.average_precisions()
    confidence, precision, recall = whole.best_f1()
    if protocol == "ultralytics":
        columns |= {"P": precision, "R": recall}
    if protocol == "voc":
        columns["AP50_11pt"] = whole.measure(curves.eleven_point, slice(1))[0]
    if rules.recall_caps and cap:
        columns |= {f"AR{n}": whole.average_recall(n) for n in (*(n for n in rules.recall_caps if n < cap), cap)}

    per_class: dict[str, Row] = {name: {"objects": 0, **dict.fromkeys(columns)} for name in split.classes}
    for index, label in enumerate(whole.labels):
        values = {key: 100 * float(column[index]) for key, column in columns.items()}
        per_class[split.classes[label]] = {"objects": int(whole.objects[label]), **values}
    per_size: dict[str, Row] = {}
    for name, areas in SIZES.items():
        part = _Tally(prepared, pairs, len(split.classes), areas)
        means = part.means(part.average_precisions()) if len(part.labels) else dict.fromkeys(("AP", "AP50", "AP75"))
        per_size[name] = {"objects": int(part.objects.sum()), **means}

    notes = (*_notes(prepared, len(split.classes), cap), *_shape_notes(split, geometry_of(detections), protocol))
    shapes = {
        split.classes[n]: curve.at(curves.RECALLS) for n, curve in zip(whole.labels, whole.curves[0], strict=True)
    }
    return Scores(protocol, cap, whole.means(columns), per_class, per_size, shapes, confidence, notes)


class _Tally:
    """The matches and curves, at every threshold, of the objects whose area is in a range.

    As in COCO, a detection does not count if it takes an object outside the range, or takes none and is itself outside.
    Results have one value for each of `labels`, the classes with objects in the range.
    """

    def __init__(
        self, prepared: ScoringInput, pairs: Pairs, classes: int, areas: Sequence[float] = (-np.inf, np.inf)
    ) -> None:
        self.prepared, self.rules = prepared, prepared.rules
        detections, ground_truth = prepared.detections, prepared.ground_truth
        in_range = (ground_truth.areas >= areas[0]) & (ground_truth.areas <= areas[1])
        self.wanted = in_range & ~prepared.excused
        counted = self.wanted | (in_range & (ground_truth.kinds == Kind.FLAGGED))
        self.objects = np.bincount(ground_truth.labels[counted], minlength=classes)
        self.labels = np.flatnonzero(self.objects)
        self.weights = None
        if self.rules.toolkit:
            holders = np.unique((ground_truth.images * classes + ground_truth.labels)[counted]) % classes
            self.weights = np.bincount(holders, minlength=classes)[self.labels]

        self.bounds = np.searchsorted(detections.labels, np.arange(classes + 1))
        self.pairs = pairs.deferring(~self.wanted)
        self.matches = _match(self.pairs, prepared, self.rules)
        eligible = (detections.box_areas >= areas[0]) & (detections.box_areas <= areas[1])
        before = np.concatenate([[0], np.cumsum(eligible)])
        self.curves = [self._curves(matches, eligible, before) for matches in self.matches]

    def _curves(self, matches: Pairs, eligible: np.ndarray, before: np.ndarray) -> list[curves.Curve]:
        # `before` counts detections as if none had matched; `extra` corrects it for those that have.
        hit = self.wanted[matches.ground_truth]
        extra = np.concatenate([[0], np.cumsum(hit.astype(np.int64) - eligible[matches.detections])])
        starts = before[self.bounds] + extra[matches.detections.searchsorted(self.bounds)]
        hits = matches.detections[hit]
        ranks, cuts = before[hits + 1] + extra[1:][hit], hits.searchsorted(self.bounds)
        return [
            curves.Curve(ranks[cuts[n] : cuts[n + 1]] - starts[n], starts[n + 1] - starts[n], self.objects[n])
            for n in self.labels
        ]

    def measure(self, average: Callable[[curves.Curve], float], thresholds: slice = slice(None)) -> np.ndarray:
        return np.array([[average(curve) for curve in row] for row in self.curves[thresholds]])

    def average_precisions(self) -> dict[str, np.ndarray]:
        values = self.measure(self.rules.average)
        return {"AP": values.mean(axis=0), "AP50": values[0], "AP75": values[5]}

    def average_recall(self, cap: int) -> np.ndarray:
        # Matched afresh: where the cap goes by file order, a detection past it may have taken another's object.
        within = self.prepared.places[self.pairs.detections] < cap
        matches = self.matches if within.all() else _match(self.pairs[within], self.prepared, self.rules)
        taken = np.concatenate([each.ground_truth for each in matches])
        hits = np.bincount(self.prepared.ground_truth.labels[taken[self.wanted[taken]]], minlength=len(self.objects))
        return hits[self.labels] / self.objects[self.labels] / len(matches)

    def best_f1(self) -> tuple[float, np.ndarray, np.ndarray]:
        detections, matches = self.prepared.detections, self.matches[0]
        hits, counts = np.zeros(len(detections), bool), np.ones(len(detections), bool)
        hits[matches.detections] = counts[matches.detections] = self.wanted[matches.ground_truth]
        rows = [slice(*bounds) for bounds in pairwise(self.bounds)]
        return curves.best_f1(
            [
                (detections.scores[rows[n]][counts[rows[n]]], hits[rows[n]][counts[rows[n]]], self.objects[n])
                for n in self.labels
            ]
        )

    def means(self, columns: dict[str, np.ndarray]) -> dict[str, float]:
        return {key: 100 * float(np.average(column, weights=self.weights)) for key, column in columns.items()}


def _match(pairs: Pairs, prepared: ScoringInput, rules: Rules) -> list[Pairs]:
    matches = []
    for threshold in rules.thresholds:
        pairs = pairs[pairs.overlaps >= threshold]
        matches.append(assign(pairs, prepared.excused))
    return matches


def choose_protocol(
    split: Split, protocol: str | None, radius: float | None = None, geometry: GeometryName = "box"
) -> str:
    """`protocol` or the default for detections of `geometry`, if it suits the split and the radius."""
    if protocol is not None and protocol not in PROTOCOLS:
        raise UserError(f"There is no protocol {protocol!r}. Choose one of {', '.join(PROTOCOLS)}.")
    protocol = protocol or default_protocol(split, geometry)
    if protocol != POINTS and split.geometry == "point":
        raise UserError(f"The protocol {protocol} scores boxes, and the labels are points. Use --protocol points.")
    if protocol != POINTS and radius is not None:
        raise UserError(f"The protocol {protocol} has no radius. Add --protocol points, or leave --radius out.")
    return protocol


def _no_objects(split: Split) -> UserError:
    return UserError(f"The split {split.name!r} holds no objects to score against. Choose another with --split.")


def _unknown_classes(unknown: Counter[str]) -> list[str]:
    listed = ", ".join(f"{name!r} ({count:,})" for name, count in unknown.most_common())
    return [f"Detections of classes that the data lacks are left out: {listed}."] if unknown else []


def _shape_notes(split: Split, geometry: GeometryName, protocol: str) -> list[str]:
    """Says where the protocol, the labels and the detections do not all mean the same kind of box."""
    if geometry == "oriented" and protocol != DOTA:
        fix = "--protocol dota scores the boxes themselves" if has_outlines(split) else "the labels are upright too"
        return [f"Oriented boxes are scored by their upright bounds under {protocol}; {fix}."]
    if protocol == DOTA and (geometry == "oriented") != has_outlines(split):
        upright, rotated = ("labels", "detections") if geometry == "oriented" else ("detections", "labels")
        return [
            f"The {upright} are upright and the {rotated} are not, so a turned object can hardly be matched. "
            "--protocol voc compares their bounds."
        ]
    return []


def _notes(prepared: ScoringInput, classes: int, cap: int | None) -> tuple[str, ...]:
    notes = _unknown_classes(prepared.unknown)
    objects, each_class = prepared.ground_truth[~prepared.excused], prepared.rules.capping == "best of each class"
    groups, counts = np.unique(objects.images * classes + each_class * objects.labels, return_counts=True)
    if cap and counts.max(initial=0) > cap:
        crowded = len(np.unique(groups[counts > cap] // classes))
        notes.append(
            f"{crowded:,} {'image holds' if crowded == 1 else 'images hold'} more objects"
            f"{' of one class' if each_class else ''} than the cap of {cap:,} detections (up to {counts.max():,}), "
            f"so even a perfect detector would miss some."
        )
    return tuple(notes)
