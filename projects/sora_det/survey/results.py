"""Another detector's COCO results, as the detections of a survey's photos and videos."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_CLASSES
from sora_det.datasets.annotations import NO_CLASS, Split, class_places
from sora_det.datasets.readers.folders import UNNAMED
from sora_det.evaluation.result_images import ABSENT
from sora_det.evaluation.result_readers import read_coco_rows
from sora_det.evaluation.results import PREDICTIONS
from sora_det.geometry.detections import Detections
from sora_det.inference.sources import Source


@dataclass(frozen=True, eq=False)
class SourceBoxes:
    """The N detections of a photo or video.

    Attributes:
        frames: int `(N,)`, from 0; -1 where there is none.
        tracks: int `(N,)`; above 0 for a tracked box.
    """

    detections: Detections
    frames: np.ndarray
    tracks: np.ndarray

    def __getitem__(self, keep: np.ndarray) -> SourceBoxes:
        return SourceBoxes(self.detections[keep], self.frames[keep], self.tracks[keep])


def read_boxes(
    path: str | Path, sources: Sequence[Source], conf: float | None, classes: Sequence[str] | None
) -> list[SourceBoxes]:
    """Each source's boxes of `classes` that score at least `conf`. A class with only an id is called "class 3"."""
    path = Path(path).expanduser()
    path = path / PREDICTIONS if path.is_dir() else path
    try:
        detections, images, records = read_coco_rows(path, _as_split(sources))
    except UserError as error:
        if "--split" not in str(error):
            raise
        raise UserError(
            f"{path}: names none of the sources, such as {sources[0].file_name!r}. Give each result a `file_name`."
        ) from error
    detections = detections if len(detections) else replace(detections, classes=())
    if len(detections) and detections.geometry == "box" and (detections.boxes[:, :2] == detections.boxes[:, 2:]).all():
        detections = replace(detections, geometry="point")
    keep = (images != ABSENT) & (detections.scores >= (-np.inf if conf is None else conf))
    if classes and len(detections):
        labels = class_places(classes, detections.classes)
        if NO_CLASS in labels:
            absent = classes[labels.tolist().index(NO_CLASS)]
            raise UserError(f"{path}: has no {absent!r}. Give --classes some of {', '.join(detections.classes[:20])}.")
        keep &= np.isin(detections.labels, labels)
    frames = np.array([-1 if record.frame is None else record.frame for record in records], np.int64)
    tracks = np.array([-1 if record.track_id is None else record.track_id for record in records], np.int64)
    boxes = SourceBoxes(detections, frames, tracks + (tracks == 0).any())[keep]  # some trackers count from 0
    ends = np.cumsum(np.bincount(images[keep], minlength=len(sources)))
    parts = [boxes[rows] for rows in np.split(np.argsort(images[keep], kind="stable"), ends[:-1])]
    for source, part in zip(sources, parts, strict=True):
        if source.is_video and (part.frames < 0).any():
            raise UserError(f"{path}: a result for {source.file_name} has no `frame`. Add it, counting from 0.")
    return parts


def _as_split(sources: Sequence[Source]) -> Split:
    ids, rows = tuple(range(MAX_CLASSES)), np.zeros(0, np.int64)
    return Split(
        name=UNNAMED,
        format="coco",
        classes=tuple(f"class {number}" for number in ids),
        category_ids=ids,
        image_ids=[source.name for source in sources],
        paths=[str(Path(source.location).absolute()) for source in sources],
        shapes=np.zeros((len(sources), 2), np.int64),
        offsets=np.zeros(len(sources) + 1, np.int64),
        boxes=np.zeros((0, 4)),
        labels=rows,
        kinds=rows.astype(np.uint8),
        areas=np.zeros(0),
    )
