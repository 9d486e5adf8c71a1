"""CVAT's own XML, version 1.1, for images and for video."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

import msgspec
import numpy as np

from sora_det.common.names import one_line
from sora_det.geometry import oriented
from sora_det.geometry.detections import Detections
from sora_det.outputs.results import ImageFolder, SourceResult, as_written
from sora_det.visualization.drawing import class_hex_colour

_Box = Sequence[float]
"""Left, top, right and bottom; for an oriented box, before it is turned, and then its `rotation`."""


def cvat_labels(classes: Sequence[str]) -> bytes:
    """What CVAT's raw label editor takes. A task must have the labels before it accepts the annotations."""
    labels = [
        {"name": one_line(name), "color": class_hex_colour(label), "type": "any", "attributes": []}
        for label, name in enumerate(classes)
    ]
    return msgspec.json.format(msgspec.json.encode(labels))


def cvat_images(results: Sequence[SourceResult], images: ImageFolder) -> Iterator[bytes]:
    """One or more searched images. CVAT matches them by name, and failing that by number in its order of names."""
    named = sorted(((images.path_of(result.source), result) for result in results), key=lambda each: each[0])
    elements = (_image(number, name, each.shape, each.detections()) for number, (name, each) in enumerate(named))
    return _document(_meta(results[0].classes, len(results), "annotation"), elements)


def link_images(results: Sequence[SourceResult], images: ImageFolder, folder: Path) -> None:
    """Make `folder` a whole data set, as Datumaro wants it, with a link to each image in `images/`.

    Not among the images themselves, where the links would count as more of them; nor where links cannot be made.
    """
    if folder.resolve().is_relative_to(images.root.resolve()):
        return
    for result in results:
        link = folder / "images" / images.path_of(result.source)
        if os.path.isfile(result.source.location):
            with suppress(OSError):
                link.parent.mkdir(parents=True, exist_ok=True)
                if link.parent.resolve().is_relative_to(folder.resolve()):
                    target = os.path.realpath(result.source.location)
                    if link.is_symlink():
                        link.unlink()
                    link.symlink_to(target)


def cvat_video(result: SourceResult) -> Iterator[bytes]:
    """A track for each tracked object, and one of a single searched frame for each other box, as CVAT has it."""
    numbers = [frame.number for frame in result.frames()]
    meta = _meta(result.classes, numbers[-1] + 1, "interpolation")
    size = SubElement(meta[0], "original_size")
    SubElement(size, "height").text, SubElement(size, "width").text = map(str, result.shape)
    following, track_labels = dict(itertools.pairwise(numbers)), result.track_labels()
    ids = itertools.count(max(track_labels, default=0) + 1)

    def track(number: int, label: int, boxes: dict[int, _Box]) -> Element:
        element = Element("track", id=str(number), label=one_line(result.classes[label]), source="auto")
        for frame, box in boxes.items():
            _shape(element, result.geometry, box, frame=str(frame), outside="0", keyframe="1")
            # CVAT would carry the box on until a keyframe says that the object has gone.
            if frame in following and following[frame] not in boxes:
                _shape(element, result.geometry, box, frame=str(following[frame]), outside="1", keyframe="1")
        return element

    def elements() -> Iterator[Element]:
        tracks: defaultdict[int, dict[int, _Box]] = defaultdict(dict)
        for number, _, detections, track_ids, _ in result.frames():
            owners = itertools.repeat(-1) if track_ids is None else track_ids.tolist()
            for box, label, owner in zip(_boxes(detections), detections.labels, owners, strict=False):
                if owner > 0:
                    tracks[owner][number] = box
                else:
                    yield track(next(ids), label, {number: box})
        yield from (track(owner, track_labels[owner], boxes) for owner, boxes in sorted(tracks.items()))

    return _document(meta, elements())


def _document(meta: Element, elements: Iterable[Element]) -> Iterator[bytes]:
    yield b'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n<version>1.1</version>\n'
    yield tostring(meta, "utf-8") + b"\n"
    yield from (tostring(element, "utf-8") + b"\n" for element in elements)
    yield b"</annotations>\n"


def _meta(classes: Sequence[str], size: int, mode: str) -> Element:
    meta = Element("meta")
    task = SubElement(meta, "task")
    SubElement(task, "size").text, SubElement(task, "mode").text = str(size), mode
    labels = SubElement(task, "labels")
    for index, name in enumerate(classes):
        label = SubElement(labels, "label")
        SubElement(label, "name").text = one_line(name)
        SubElement(label, "color").text = class_hex_colour(index)
        SubElement(label, "attributes")
    return meta


def _image(number: int, name: str, shape: tuple[int, int], detections: Detections) -> Element:
    image = Element("image", id=str(number), name=_xml_text(name), width=str(shape[1]), height=str(shape[0]))
    names = [one_line(each) for each in detections.classes]
    for box, label in zip(_boxes(detections), detections.labels.tolist(), strict=True):
        _shape(image, detections.geometry, box, label=names[label], source="auto")
    return image


def _boxes(detections: Detections) -> list[_Box]:
    """An oriented box is described by its least turn, in degrees clockwise about its centre, from 0 up to 360."""
    if detections.geometry != "oriented":
        return as_written(detections).boxes.tolist()
    rows = oriented.aligned(detections.boxes, np.zeros(len(detections)))
    return np.column_stack([oriented.unrotated(rows), np.degrees(rows[:, 4]).round(2) % 360]).tolist()


def _shape(parent: Element, geometry: str, box: _Box, **attributes: str) -> None:
    left, top, right, bottom, *rotation = (f"{value:.2f}" for value in box)
    attributes |= {"rotation": rotation[0]} if rotation else {}
    attributes |= {"occluded": "0", "z_order": "0"}
    if geometry == "point":
        SubElement(parent, "points", attributes, points=f"{left},{top}")
    else:
        SubElement(parent, "box", attributes, xtl=left, ytl=top, xbr=right, ybr=bottom)


def _xml_text(name: str) -> str:
    """A file's name must stay as it is to be matched, so only what XML cannot hold is replaced."""
    return "".join(c if " " <= c < "\ud800" or "\ue000" <= c < "\ufffe" or c > "\uffff" else "?" for c in name)
