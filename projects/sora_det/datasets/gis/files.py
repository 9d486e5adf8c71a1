"""Finding a data set's rasters, vector layers and split lists. Imports no GIS library."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from sora_det.common.errors import UserError
from sora_det.common.reading import open_file
from sora_det.datasets.readers.folders import UNNAMED, is_plain_split, split_word, stem
from sora_det.datasets.readers.text import read_lines

_FEATURES = re.compile(rb'"type"\s*:\s*"FeatureCollection"|"features"\s*:\s*\[')
_BREAK = re.compile(r"[-_. ]+")
_NO_CLASS_WORD = re.compile(r"labels?|annotations?|train(ing)?|val(id|idation)?|test(ing)?", re.I)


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
        # `ortho_cars` is named after `ortho`, but `tile_1_2` is not named after `tile_1`.
        starts = [name[: gap.start()] for gap in _BREAK.finditer(name) if name[gap.end() : gap.end() + 1].isalpha()]
        if candidates := next(filter(None, map(by_stem.get, (name, *starts[::-1]))), None):
            folders = set(layer.split(os.sep))
            shared = [len(folders.intersection(each.split(os.sep))) for each in candidates]
            found[layer] = [each for each, count in zip(candidates, shared, strict=True) if count == max(shared)]
    return found


def neighbours(layers: Sequence[str], rasters: Sequence[str]) -> dict[str, set[str]]:
    """Where layers are kept with their rasters, in a folder for each date or site: each layer's rasters."""
    below: dict[Path, set[str]] = {}
    for raster in rasters:
        for folder in Path(raster).parents:
            below.setdefault(folder, set()).add(raster)
    homes = {layer: next((each for each in Path(layer).parents if each in below), None) for layer in layers}
    return {layer: below[home] for layer, home in homes.items() if home} if len(set(homes.values())) > 1 else {}


def class_in_name(name: str, rasters: Sequence[str]) -> str:
    """A layer's name without its raster's, and without words such as `train` and `labels`. It may be empty."""
    if rasters and f"{name.lower()} ".startswith(start := stem(rasters[0]).lower()):
        rest = name[len(start) :]
        name = rest.lstrip("-_. ") if not rest or _BREAK.match(rest) else name
    words = _BREAK.split(name)
    kept = [word for word in words if not _NO_CLASS_WORD.fullmatch(word)]
    name = name if len(kept) == len(words) else "_".join(kept)
    return "" if name.lower() in ("points", "boxes", "polygons") else name


def split_members(root: str, rasters: Sequence[str], texts: Sequence[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Each split's rasters, by lists such as `train.txt` or else by folder; and the lists that were used."""
    by_name: dict[str, list[str]] = {}
    for raster in rasters:
        for name in {stem(raster), os.path.basename(raster), os.path.relpath(raster, root).replace(os.sep, "/")}:
            by_name.setdefault(name, []).append(raster)
    members: dict[str, list[str]] = {}
    lists = []
    for listing in (text for text in texts if split_word(stem(text))):
        lines = [(number, line, _listed(line, root, by_name)) for number, line in read_lines(listing)]
        if not (is_plain_split(stem(listing)) or any(found for *_, found in lines)):
            continue  # such as `training notes.txt`
        lists.append(listing)
        name = stem(listing).lower()
        name = (split_word(name) or name) if name.isalpha() else name
        for number, line, found in lines:
            if not found:
                raise UserError(f"{listing}, line {number}: there is no raster {line!r}. Add it, or remove the line.")
            members.setdefault(name, []).extend(found)
    if members and not any("train" in name for name in members):
        taken = {path for paths in members.values() for path in paths}
        members["train"] = [raster for raster in rasters if raster not in taken]
    for raster in () if members else rasters:
        folders = os.path.relpath(os.path.dirname(raster), root).split(os.sep)
        words = [split_word(folder) for folder in folders if folder.isalpha() or is_plain_split(folder)]
        members.setdefault(next(filter(None, words), UNNAMED), []).append(raster)
    return {name: list(dict.fromkeys(paths)) for name, paths in members.items()}, lists


def _listed(line: str, root: str, by_name: dict[str, list[str]]) -> list[str]:
    """The rasters that a line of a list names, by their name or by any path to them."""
    path = os.path.normpath(os.path.join(root, line.replace("\\", "/")))
    return by_name.get(line) or by_name.get(path.removeprefix(os.path.join(root, "")).replace(os.sep, "/"), [])
