"""Annotation formats that are known but not read, so that a refusal can name them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from sora_det.datasets.readers.text import read_start

_CONVERT = "Convert it to COCO JSON or YOLO."


class Unread(NamedTuple):
    """`pattern` is searched for in a file's path, a line break, and the start of its text."""

    title: str
    suffixes: tuple[str, ...]
    pattern: str
    advice: str = _CONVERT

    def refusal(self, path: str) -> str:
        return f"{path}: is in {self.title}, which is not read. {self.advice}"


_JSON = (".json",)
_AS_JSON = "Export the project as JSON."
_FORMATS = (
    Unread("xView's format", (".geojson", ".json"), r'"bounds_imcoords"'),
    Unread("NWPU VHR-10's text format", (".txt",), r"\n\s*\(\s*\d+\s*,\s*\d+\s*\)\s*,\s*\(\s*\d+\s*,"),
    Unread("UAVDT's format", (".txt",), r"(_gt_whole|_gt_ignore|[\\/][MS]\d{4}_gt)\.txt\n"),
    Unread("KITTI's format", (".txt",), r"\n[A-Za-z_]+( -?[\d.]+){14,15}\s*(\n|$)"),
    Unread("DOTA's format for results", (".txt",), r"Task[12]_[^\n\\/]+\.txt\n", "Give the folder labelTxt."),
    Unread("Label Studio's JSON-MIN", _JSON, r'\A(?![\s\S]*"result")[\s\S]*"(rectangle|polygon)labels"', _AS_JSON),
    Unread("Label Studio's CSV", (".csv", ".tsv"), r'""(rectangle|polygon|keypoint)labels""', _AS_JSON),
    Unread("the format of VGG's Image Annotator", (".json", ".csv"), r"_via_|shape_attributes"),
    Unread("Create ML's format", _JSON, r'"coordinates"\s*:\s*\{'),
    Unread("Supervisely's format", _JSON, r'"classTitle"'),
    Unread("Datumaro's own format", _JSON, r'"dm_format_version"|"categories"\s*:\s*\{\s*"label"'),
    Unread("Open Images' format", (".csv",), r"\nImageID,.*LabelName"),
)


def unread_format(files: Sequence[str]) -> Unread | None:
    """The format that the first few of these files are in, if it is one of those."""
    for path in files[:3]:
        candidates = [each for each in _FORMATS if path.lower().endswith(each.suffixes)]
        text = f"{path}\n{read_start(path)}" if candidates else ""
        if found := next((each for each in candidates if re.search(each.pattern, text)), None):
            return found
    return None
