"""CVAT's own XML: "for images", with shapes under each image, and "for video", with a shape per track and frame."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_COCO_BYTES, MAX_COORDINATE
from sora_det.datasets.annotations import Kind
from sora_det.datasets.readers.folders import Tree, stem
from sora_det.datasets.readers.source import Format, each_file
from sora_det.datasets.readers.table import LabelTable, Recorder, cached_table, ellipse_reach
from sora_det.datasets.readers.text import read_start
from sora_det.datasets.readers.xml_files import naming_xml, read_xml, stream_parser

_START = re.compile(r"<annotations[\s>]")
_CORNERS = ("xtl", "ytl", "xbr", "ybr")
_FLAGS = {"difficult": Kind.DIFFICULT, "ignore": Kind.DIFFICULT, "ignored": Kind.DIFFICULT, "is_crowd": Kind.CROWD}
_NOT_OBJECTS = ("tag", "skeleton", "polyline", "cuboid")
_MAX_INTERPOLATED = 2_000_000

Attributes = dict[str, str]


class _Shape:
    __slots__ = ("attributes", "kind", "line", "tag")

    def __init__(self, tag: str, attributes: Attributes, line: int, kind: int = 0) -> None:
        self.tag, self.attributes, self.line, self.kind = tag, attributes, line, kind


class _Reader:
    """Takes one file's tags as they come, so that a large file is never held as a tree."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.recorder = Recorder()
        self.parser = stream_parser()
        self.open_tags: list[str] = []
        self.text = self.flag = ""
        self.meta: dict[str, str] = {}
        self.label: dict[str, str] = {}
        self.names: list[str] = []
        self.shapes: list[_Shape] = []
        self.frames: dict[int, list[_Shape]] = {}
        self.tasks: set[str] = set()
        self.skipped_lines = self.interpolated = 0

    def read(self) -> LabelTable:
        body, self.skipped_lines = read_xml(self.path, MAX_COCO_BYTES)
        self.recorder.file = self.path
        self.parser.StartElementHandler, self.parser.EndElementHandler = self._start, self._end
        with naming_xml(self.path, self.skipped_lines):
            for start in range(0, len(body), 1 << 20):
                self.parser.Parse(body[start : start + (1 << 20)])
            self.parser.Parse(b"", True)
        header = self.recorder.header
        if self.frames and header.images:
            raise UserError(f'{self.path}: has both images and tracks. Export it as "CVAT for images".')
        if len(self.tasks) > 1:
            raise UserError(f'{self.path}: has the tracks of several tasks. Export it as "CVAT for images".')
        if self.frames:
            header.frames = sorted(self.frames)
            header.length = int(size) if (size := self.meta.get("size", "")).isdecimal() and len(size) < 10 else None
            for frame in header.frames:
                self._record_image(self.meta, self.frames[frame])
        elif not header.images:
            raise UserError(f"{self.path}: has no images and no tracks. Export the task again once it is labelled.")
        return self.recorder.finish()

    def _start(self, tag: str, attributes: Attributes) -> None:
        open_tags = self.open_tags
        open_tags.append(tag)
        if len(open_tags) == 3 and open_tags[1] != "meta":
            self.shapes.append(_Shape(tag, attributes, self.parser.CurrentLineNumber))
        elif len(open_tags) == 2:
            self.shapes, self.label = [], attributes
        elif len(open_tags) > 2 and (open_tags[1] == "meta" or attributes.get("name") in _FLAGS):
            self.text, self.flag = "", attributes.get("name", "")
            self.parser.CharacterDataHandler = self._add_text
            if tag == "label":
                self.label = {}

    def _add_text(self, text: str) -> None:
        self.text += text

    def _end(self, tag: str) -> None:
        open_tags = self.open_tags
        open_tags.pop()
        if len(open_tags) == 1:
            self._end_part(tag)
        elif len(open_tags) > 2 and open_tags[1] == "meta":
            if tag == "label" and not self.label.get("parent") and self.label.get("type") not in _NOT_OBJECTS:
                self.names += filter(None, [self.label.get("name")])
            elif open_tags[-1] == "label":
                self.label[tag] = self.text.strip()
            elif open_tags[-1] in ("task", "job", "original_size"):
                self.meta[tag] = self.text.strip()
        elif self.flag:
            if self.text.strip().lower() in ("true", "1") and self.shapes and self.flag in _FLAGS:
                self.shapes[-1].kind = _FLAGS[self.flag]
            self.flag, self.parser.CharacterDataHandler = "", None

    def _end_part(self, tag: str) -> None:
        header, attributes = self.recorder.header, self.label
        self.parser.CharacterDataHandler = None
        try:
            if tag == "meta":
                self.recorder.declare(self.names)
            elif tag == "image":
                subset = attributes.get("subset", "")  # a project keeps each subset's images in a folder
                header.images.append(f"{subset}/{attributes['name']}" if subset else attributes["name"])
                header.subsets.append(subset)
                self._record_image(attributes, self.shapes)
            elif tag == "track":
                self.tasks.add(attributes.get("task_id", ""))
                for frame, shape in self._track():
                    shape.attributes["label"] = attributes.get("label", "")
                    self.frames.setdefault(frame, []).append(shape)
        except (ValueError, KeyError) as error:
            raise self._error(tag, self.parser.CurrentLineNumber, error) from error

    def _track(self) -> Iterator[tuple[int, _Shape]]:
        """Each frame's shape. CVAT writes them all; boxes are interpolated where a file has only the keyframes."""
        step = int(found[1]) if (found := re.search(r"step=([1-9]\d*)", self.meta.get("frame_filter", ""))) else 1
        shapes = sorted(((int(shape.attributes["frame"]), shape) for shape in self.shapes), key=lambda pair: pair[0])
        if shapes and not 0 <= shapes[0][0] <= shapes[-1][0] <= MAX_COORDINATE:
            raise ValueError("a frame is not numbered from 0")
        for (frame, shape), (later, following) in zip(shapes, [*shapes[1:], *shapes[-1:]], strict=True):
            if shape.attributes.get("outside") == "1":
                continue
            yield frame, shape
            between = range(frame + step, later, step) if shape.tag == following.tag == "box" else ()
            self.interpolated += len(between)
            if self.interpolated > _MAX_INTERPOLATED:
                raise ValueError(f"over {_MAX_INTERPOLATED:,} boxes lie between its keyframes")
            for each in between:
                share = (each - frame) / (later - frame)
                ends = ((key, float(shape.attributes[key]), float(following.attributes[key])) for key in _CORNERS)
                corners = {key: str(first + share * (last - first)) for key, first, last in ends}
                yield each, _Shape("box", shape.attributes | corners, shape.line, shape.kind)

    def _record_image(self, size: Attributes, shapes: list[_Shape]) -> None:
        shape = _Shape("image", size, self.parser.CurrentLineNumber)
        try:
            self.recorder.image(self.path, float(size.get("height") or 0), float(size.get("width") or 0))
            for shape in shapes:
                _record(self.recorder, shape.tag, shape.attributes, shape.kind)
        except (ValueError, KeyError) as error:
            raise self._error(shape.tag, shape.line, error) from error

    def _error(self, tag: str, line: int, error: Exception) -> UserError:
        fault = f"it has no {error}" if isinstance(error, KeyError) else error
        return UserError(
            f"{self.path}, line {line + self.skipped_lines}: the <{tag}> cannot be read ({fault}). Correct it."
        )


def _record(recorder: Recorder, tag: str, shape: Attributes, kind: int) -> None:
    name, angle = shape.get("label", ""), math.radians(float(shape["rotation"])) if "rotation" in shape else 0
    if shape.get("outside") == "1":
        return
    if tag == "box":
        left, top, right, bottom = float(shape["xtl"]), float(shape["ytl"]), float(shape["xbr"]), float(shape["ybr"])
        if angle:
            recorder.rotated(name, (left + right) / 2, (top + bottom) / 2, right - left, bottom - top, angle, kind)
        else:
            recorder.box(name, left, top, right, bottom, kind)
    elif tag in ("polygon", "points"):
        xys = list(map(float, shape["points"].replace(";", ",").split(",")))
        if tag == "polygon":
            recorder.polygon(name, xys, kind)
        else:
            for x, y in zip(xys[::2], xys[1::2], strict=True):
                recorder.point(name, x, y, kind)
    elif tag == "ellipse":
        x, y = float(shape["cx"]), float(shape["cy"])
        across, down = ellipse_reach(float(shape["rx"]), float(shape["ry"]), angle)
        recorder.box(name, x - across, y - down, x + across, y + down, kind)
    elif tag == "mask":
        left, top = float(shape["left"]), float(shape["top"])
        recorder.box(name, left, top, left + float(shape["width"]), top + float(shape["height"]), kind)
    elif tag == "tag":
        recorder.header.remark("Tags of whole images, which are left out", recorder.file, problem=False)
    else:
        recorder.skip("lines, skeletons or cuboids")


def _frames(tree: Tree, path: str) -> list[str | None]:
    name = stem(path)
    places: tuple[list[str], ...] = (
        ["images", name],
        [name],
        ["images"],
        ["images", "default"],
        ["frames"],
        [],
        ["..", name],
        ["..", "images"],
    )
    return [tree.descend(os.path.dirname(path), place) for place in places]


FORMAT = Format(
    "cvat",
    "CVAT XML",
    ".xml",
    each_file(lambda path: _START.search(read_start(path).replace("\0", ""))),
    lambda files, _: cached_table("cvat", files, _Reader(files[0]).read),
    points=True,
    frames=_frames,
)
