"""Finding a data set's rasters, vector layers and split lists. Imports no GIS library."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from sora_det.common.errors import UserError
from sora_det.common.reading import open_file
from sora_det.datasets.readers.folders import UNNAMED, split_word, stem
from sora_det.datasets.readers.text import read_lines

_FEATURES = re.compile(rb'"type"\s*:\s*"FeatureCollection"|"features"\s*:\s*\[')
_LABEL_SUFFIX = re.compile(r"[-_. ](labels?|annotations?|points|boxes|polygons)$")


def is_layer_file(path: str) -> bool:
    """Whether it is a vector layer of labels: not xView's boxes in pixels, and not what `predict` wrote."""
    name = os.path.basename(path).lower()
    if ".detections." in name or not name.endswith((".gpkg", ".shp", ".geojson", ".json")):
        return False
    if name.endswith((".gpkg", ".shp")):
        return True
    with open_file(path) as file:
        start = file.read(4096)
    return b"bounds_imcoords" not in start and (name.endswith(".geojson") or bool(_FEATURES.search(start)))


def namesakes(layers: Sequence[str], rasters: Sequence[str]) -> dict[str, list[str]]:
    """For each layer that is named after a raster, that raster: the nearest in the folders, if several are."""
    by_stem: dict[str, list[str]] = {}
    for raster in rasters:
        by_stem.setdefault(stem(raster).lower(), []).append(raster)
    found = {}
    for layer in layers:
        name = stem(layer).lower()
        if candidates := by_stem.get(name) or by_stem.get(_LABEL_SUFFIX.sub("", name)):
            folders = set(layer.split(os.sep))
            shared = [len(folders.intersection(each.split(os.sep))) for each in candidates]
            found[layer] = [each for each, count in zip(candidates, shared, strict=True) if count == max(shared)]
    return found


def split_members(root: str, rasters: Sequence[str], texts: Sequence[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Each split's rasters, by lists such as `train.txt` or else by folder; and the lists that were used."""
    by_name: dict[str, list[str]] = {}
    for raster in rasters:
        for name in {stem(raster), os.path.basename(raster), os.path.relpath(raster, root).replace(os.sep, "/")}:
            by_name.setdefault(name, []).append(raster)
    members: dict[str, list[str]] = {}
    lists = [text for text in texts if split_word(stem(text))]
    for listing in lists:
        name = stem(listing).lower()
        name = (split_word(name) or name) if name.isalpha() else name
        for number, line in read_lines(listing):
            if line not in by_name:
                raise UserError(f"{listing}, line {number}: there is no raster {line!r}. Add it, or remove the line.")
            members.setdefault(name, []).extend(by_name[line])
    for raster in () if members else rasters:
        folders = os.path.relpath(os.path.dirname(raster), root).split(os.sep)
        words = [split_word(folder) for folder in folders if folder.isalpha()]
        members.setdefault(next(filter(None, words), UNNAMED), []).append(raster)
    return {name: list(dict.fromkeys(paths)) for name, paths in members.items()}, lists
