"""Rasters with vector layers as a data set: which layer labels which raster, and where."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import shapely
from rasterio.crs import CRS

from sora_det.common.errors import UserError
from sora_det.common.names import normalise_name
from sora_det.datasets.annotations import NAMELESS, NO_CLASS, Split, joined_classes
from sora_det.datasets.gis.area import AreaGrid, window_polygon
from sora_det.datasets.gis.classes import class_field, class_names
from sora_det.datasets.gis.conflicts import derived, refuse_outline, repeated
from sora_det.datasets.gis.files import class_in_name, is_layer_file, namesakes, neighbours, split_members
from sora_det.datasets.gis.layers import VectorLayer, read_layer, read_layers
from sora_det.datasets.gis.scene import Scene, hold_out, to_split
from sora_det.datasets.notes import Notes
from sora_det.datasets.options import DataOptions
from sora_det.datasets.readers.folders import UNNAMED, Tree, split_word, stem
from sora_det.media.georeference import WGS84
from sora_det.media.pixels import describe

MAX_TILE = 1024
"""A raster of at most this side that has a layer of its own is a tile, and was labelled all over."""

_AREA_NAMES = {"area", "aoi", "boundary", "extent", "footprint", "plot", "plots", "study area", "labelled area"}
_POINT, _POLYGON, _MULTIPOINT, _MULTIPOLYGON = 0, 3, 4, 6
_TILES_PER_PLACE = 4
_SPREAD = 3
"""A multipolygon that is this many times as long as its longest part is several objects."""


@dataclass(frozen=True, eq=False)
class _Labels:
    """A layer's usable features. `rasters` are those that it is named after, if any.

    `by_name` says that no field gave its class.
    """

    layer: VectorLayer
    names: np.ndarray
    rasters: Sequence[str]
    by_name: bool

    @property
    def title(self) -> str:
        path, name = self.layer.path, self.layer.name
        return path if name == stem(path) else f"{path} ({name})"


def read_gis(root: str, options: DataOptions) -> tuple[dict[str, Split], Notes, list[str]]:
    """The splits, what there is to say about them, and the files that were used or spoken of."""
    notes = Notes()
    folder, rasters, layer_files, texts = _find_files(root, options)
    layers = [layer for path in layer_files for layer in read_layers(path)]
    areas = [read_layer(options.area)] if options.area else [layer for layer in layers if _is_area(layer)]
    layers = [layer for layer in layers if not _is_area(layer)]
    if not rasters or not layers:
        missing = "layer of labels" if rasters else "raster"
        raise UserError(f"{root}: has no {missing}. Give the folder that holds both, or the layer with --labels.")
    sources = _label_sources(layers, namesakes(layer_files, rasters), options.label_field, notes)
    geometry = _geometry(sources)
    classes = tuple(sorted(joined_classes([filter(None, each.names) for each in sources]), key=normalise_name))  # type: ignore[misc]
    if not classes:
        raise UserError(f"{layers[0].path}: holds no points or polygons. Draw the objects, and save the layer.")

    members, lists = split_members(folder, rasters, texts)
    listed = list(dict.fromkeys(path for paths in members.values() for path in paths))
    _refuse_split_layers(sources, members)
    placed = _place(listed, sources, neighbours([layer.path for layer in layers], rasters), classes, notes)
    scenes = _labelled(placed, sources, areas, options, notes)
    if "train" in members:
        notes.add("no split", "rasters in no named split, which training leaves out", members.get(UNNAMED, ()))
    by_split = {name: [scenes[path] for path in paths if path in scenes] for name, paths in members.items()}
    by_split = {name: part for name, part in by_split.items() if part}
    splits = {
        name: to_split(name, [(scene, window) for scene in part for window in scene.windows()], classes, geometry)
        for name, part in by_split.items()
    }
    name = next((name for name in ("train", UNNAMED) if name in splits), None)
    if name and not any(split_word(each) == "val" for each in splits):
        places = _places(by_split[name]) if splits[name].windows is None else None
        if places is not None and len(set(places.tolist())) >= 10:
            splits[name] = replace(splits[name], groups=places)
        elif any((scene.labels != NO_CLASS).any() for scene in by_split[name]):
            del splits[name]
            splits |= _divide(root, by_split[name], classes, geometry, notes)
    return splits, notes, [*listed, *layer_files, *lists, *(area.path for area in areas)]


def _find_files(root: str, options: DataOptions) -> tuple[str, list[str], list[str], list[str]]:
    """The data's folder, and its rasters, layers and text files. A file that is given stands for its kind."""
    folder = root if os.path.isdir(root) else os.path.dirname(root)
    folders = Tree(folder).folders if folder == root else [Tree(folder)[folder]]
    rasters = [path for each in folders for path in each.images]
    if options.labels:
        folders = Tree(options.labels).folders if os.path.isdir(options.labels) else []
    suffixes = ".gpkg", ".shp", ".geojson", ".json"
    layers = [
        path for each in folders for path in each.files(*suffixes) if path != options.area and is_layer_file(path)
    ]
    if options.labels and not folders:
        layers = [options.labels]
    if folder == root:
        return folder, rasters, layers, Tree(folder)[folder].files(".txt")
    if root.lower().endswith(suffixes):
        return folder, rasters, [root], []
    others = {layer for layer, own in namesakes(layers, rasters).items() if root not in own}
    return folder, [root], [layer for layer in layers if layer not in others], []


def _is_area(layer: VectorLayer) -> bool:
    name = layer.name.lower().replace("_", " ").replace("-", " ").replace("labeled", "labelled")
    return name in _AREA_NAMES and bool(np.isin(shapely.get_type_id(layer.geometries), (_POLYGON, _MULTIPOLYGON)).any())


def _label_sources(
    layers: list[VectorLayer], own: dict[str, list[str]], asked: str | None, notes: Notes
) -> list[_Labels]:
    field, sources = class_field(layers, asked), []
    if field:
        notes.say("class field", f"The classes come from the field {field}; --label-field names another.")
    elif fields := sorted({name for layer in layers for name in layer.fields}):
        notes.say("class field", f"Each layer is one class; --label-field takes them from {' or '.join(fields[:8])}.")
    for layer in layers:
        default = class_in_name(layer.name, own.get(layer.path, ())) or NAMELESS
        names = np.array(class_names(layer, field, default), object)
        kinds = np.where(shapely.is_empty(layer.geometries), -1, shapely.get_type_id(layer.geometries))
        usable = np.isin(kinds, (_POINT, _POLYGON, _MULTIPOINT, _MULTIPOLYGON))
        if not usable.all():
            notes.add(
                "features", "features that are no point or polygon, not used", [layer.path], count=(~usable).sum()
            )
        if unnamed := sum(name is None for name in names[usable]):
            notes.add("no class", f"features without a {field}, ignored", [layer.path], count=unnamed)
        several = kinds == _MULTIPOINT
        for row in np.flatnonzero((kinds == _MULTIPOLYGON) & (shapely.get_num_geometries(layer.geometries) > 1)):
            whole = layer.geometries[row]
            radii = shapely.minimum_bounding_radius([whole, *whole.geoms])
            several[row] = radii[0] > _SPREAD * radii[1:].max()
        if merged := int((several & (kinds == _MULTIPOLYGON)).sum()):
            message = "multipolygons whose parts lie far apart, and count as an object each"
            notes.add("parts", message, [layer.path], count=merged, problem=False)
        parts, rows = shapely.get_parts(layer.geometries[several], return_index=True)
        shapes = np.concatenate([layer.geometries[usable & ~several], parts])
        names = np.concatenate([names[usable & ~several], names[several][rows]])
        by_name = field not in [name.lower() for name in layer.fields]
        sources.append(_Labels(replace(layer, geometries=shapes), names, own.get(layer.path, ()), by_name))
    return sources


def _refuse_split_layers(sources: Sequence[_Labels], members: dict[str, list[str]]) -> None:
    """Splits are made of rasters. Layers named `train` and `test` over the same rasters would all be trained on."""
    named = {word: each for each in sources if not each.rasters and (word := split_word(each.layer.name))}
    if len(members) == 1 and "train" in named and len(named) > 1:
        other = next(each for word, each in named.items() if word != "train")
        raise UserError(
            f"{other.title}: would be trained on with {named['train'].title}, as their rasters are in one split. Name "
            "the layer to train on with --labels, or put the rasters in folders called train, val and test."
        )


def _geometry(sources: Sequence[_Labels]) -> Literal["box", "point"]:
    is_point = [(each.layer.path, shapely.get_type_id(each.layer.geometries) == _POINT) for each in sources]
    points, polygons = ([path for path, mask in is_point if (mask == wanted).any()] for wanted in (True, False))
    if points and polygons:
        raise UserError(
            f"{points[0]} has points and {polygons[0]} has polygons. Name the labels with --labels, and any outline of "
            "the labelled ground with --area."
        )
    return "point" if points else "box"


def _bare_scenes(rasters: Sequence[str], sources: Sequence[_Labels], notes: Notes) -> list[Scene]:
    """The rasters that layers can label, as yet without their features."""
    with_layer = {path for each in sources for path in each.rasters}
    nothing = np.zeros(0, object), np.zeros((0, 4)), np.zeros(0, np.int64)
    found = {path: describe(path) for path in rasters}
    scenes = [Scene(path, s.shape, s.georeference, s.gsd, *nothing) for path, s in found.items() if s.georeference]
    if not scenes:
        raise UserError(f"{rasters[0]}: has no georeference, so no layer fits it. Give it a CRS and a world file.")
    unplaced = [path for path, source in found.items() if source.georeference is None]
    notes.add("no georeference", "images without a georeference, not used", unplaced)
    singles = [scene for scene in scenes if len(found[scene.path].bands) == 1 and scene.path not in with_layer]
    left_out = derived(singles, [scene for scene in scenes if len(found[scene.path].bands) > 1])
    notes.add("one band", "rasters of one band, such as heights, over one of several, not used", sorted(left_out))
    return [scene for scene in scenes if scene.path not in left_out]


def _place(
    rasters: Sequence[str], sources: Sequence[_Labels], near: dict[str, set[str]], classes: Sequence[str], notes: Notes
) -> list[Scene]:
    """Each raster with the features that reach into it. A layer that is in `near` labels only those rasters."""
    places = {normalise_name(name): place for place, name in enumerate(classes)}
    labels = [
        np.array([places[normalise_name(n)] if n else NO_CLASS for n in each.names], np.int64) for each in sources
    ]
    shared = [number for number, each in enumerate(sources) if not each.rasters]
    own: dict[str, list[int]] = {}
    for number, each in enumerate(sources):
        for path in each.rasters:
            own.setdefault(path, []).append(number)
    trees: dict[tuple[int, CRS], shapely.STRtree] = {}
    used = [np.zeros(len(each), bool) for each in labels]
    scenes, titles = [], [each.title for each in sources]
    for scene in _bare_scenes(rasters, sources, notes):
        path, crs = scene.path, scene.georeference.crs
        footprint, shapes, found = scene.on_ground(scene.whole, crs).buffer(1e-9), [scene.shapes], [scene.labels]
        numbers = [*own.get(path, ()), *(n for n in shared if path in near.get(sources[n].layer.path, (path,)))]
        for number in numbers:
            if (number, crs) not in trees:
                trees[number, crs] = shapely.STRtree(sources[number].layer.to_crs(crs).geometries)
            rows = np.sort(trees[number, crs].query(footprint, "intersects"))
            used[number][rows] = True
            shapes.append(trees[number, crs].geometries[rows])
            found.append(labels[number][rows])
        in_pixels = scene.in_pixels(np.concatenate(shapes), crs)
        boxes = shapely.bounds(in_pixels).reshape(-1, 4).round(3)
        scene = replace(scene, shapes=in_pixels, boxes=boxes, labels=np.concatenate(found))
        owners = np.repeat(numbers, [len(each) for each in found[1:]])
        if len(present := np.unique(owners).tolist()) > 1:
            for number in (number for number in present if sources[number].by_name):
                refuse_outline(scene, owners == number, titles[number])
            if (twice := repeated(scene, owners, titles)).any():
                message = "features that another layer has too, counted once"
                notes.add("twice", message, [titles[owners[twice][0]]], count=int(twice.sum()))
                scene = replace(scene, shapes=in_pixels[~twice], boxes=boxes[~twice], labels=scene.labels[~twice])
        scenes.append(scene)
    if not any(each.any() for each in used):
        layer = next(each.layer for each in sources if len(each.names))
        raise UserError(
            f"{layer.path}: none of its features lies on {scenes[0].path} or another raster. Check that the two are "
            f"of one place, and that the layer's CRS ({layer.crs or 'not stated'}) is the right one."
        )
    for each, mask in zip(sources, used, strict=True):
        if not mask.all():
            notes.add("off the rasters", "features on no raster, not used", [each.layer.path], count=int((~mask).sum()))
    return scenes


def _labelled(
    scenes: Sequence[Scene],
    sources: Sequence[_Labels],
    areas: Sequence[VectorLayer],
    options: DataOptions,
    notes: Notes,
) -> dict[str, Scene]:
    """The scenes that have a labelled area, with it."""
    with_layer = {path for each in sources for path in each.rasters}
    one_each = all(each.rasters for each in sources)
    kept, inferred = {}, []
    bare: list[str] = []
    skipped: list[str] = []
    for scene in scenes:
        if areas:
            area = AreaGrid.of_polygons(scene.shape, np.concatenate([_outline(scene, layer) for layer in areas]))
            if outside := int((~area.holds(scene.centres)).sum()):
                notes.add("outside", "labels outside the labelled area, not used", [scene.path], count=outside)
        elif one_each and max(scene.shape) <= MAX_TILE and len(scenes) > 1:
            if scene.path not in with_layer:
                (skipped if options.unlabelled == "skip" else bare).append(scene.path)
            if scene.path in with_layer or options.unlabelled != "skip":
                kept[scene.path] = scene
            continue
        elif len(scene.labels):
            area = AreaGrid.around(scene.shape, scene.boxes)
            inferred.append(replace(scene, area=area))
        elif scene.path in with_layer or options.unlabelled == "background":
            area = scene.labelled_area()
        else:
            area = AreaGrid.empty(scene.shape)
        if area.cells.any():
            kept[scene.path] = replace(scene, area=None if area.cells.all() else area)
        else:
            skipped.append(scene.path)
    if len(bare) > len(scenes) / 2 and options.unlabelled is None:
        raise UserError(
            f"{bare[0]}: has no layer, like {len(bare) - 1} more of the {len(scenes)} rasters. Add --unlabelled "
            "background if they hold nothing, or --unlabelled skip if they are not labelled yet."
        )
    if not kept:
        raise UserError(f"{areas[0].path}: covers no part of {scenes[0].path} or another raster. Check its CRS.")
    notes.add("no layer", "rasters without a layer, taken to hold no objects", bare)
    notes.add("not labelled", "rasters outside the labelled area, not used", skipped)
    if areas:
        notes.say("area", f"The labelled area is {areas[0].name} in {areas[0].path}. Outside it nothing is learned.")
    if inferred:
        notes.say("area", _describe_areas(inferred))
    return kept


def _outline(scene: Scene, layer: VectorLayer) -> np.ndarray:
    """The layer's polygons on this raster, in its pixels."""
    polygons = layer.geometries[np.isin(shapely.get_type_id(layer.geometries), (_POLYGON, _MULTIPOLYGON))]
    if not len(polygons):
        raise UserError(f"{layer.path}: holds no polygons. Draw the outline of the labelled ground as one.")
    crs = layer.crs or scene.georeference.crs
    near = polygons[shapely.intersects(shapely.envelope(polygons), scene.on_ground(scene.whole, crs))]
    return scene.in_pixels(near, crs)


def _describe_areas(scenes: Sequence[Scene]) -> str:
    pixels = [scene.labelled_area().share(scene.whole) * window_polygon(scene.whole).area for scene in scenes]
    share = sum(pixels) / sum(window_polygon(scene.whole).area for scene in scenes)
    hectares = sum(count * (scene.gsd or 0) ** 2 for count, scene in zip(pixels, scenes, strict=True)) / 1e4
    where = f"{len(scenes)} rasters"
    if len(scenes) == 1:
        left, top, width, height = scenes[0].windows(2**30)[0]
        name = os.path.basename(scenes[0].path)
        where = f"{name}, within columns {left} to {left + width} and rows {top} to {top + height}"
    return (
        f"The labelled area is inferred from the labels: {hectares:.3g} ha, or {share:.0%} of {where}. Outside it "
        "nothing is learned. If you searched more ground than that, give its outline with --area."
    )


def _places(scenes: Sequence[Scene]) -> np.ndarray:
    """For each tile, a square of ground a few tiles wide. Neighbours, and one tile's other dates, share it."""
    centres = np.array([s.georeference.to_ground(np.array(s.shape[::-1]) / 2, WGS84) for s in scenes])
    metres = np.median([max(scene.shape) * (scene.gsd or 1) for scene in scenes]) * _TILES_PER_PLACE
    return np.array([f"{x:.0f},{y:.0f}" for x, y in (centres * 111_320 // metres).tolist()])


def _divide(
    root: str, scenes: Sequence[Scene], classes: tuple[str, ...], geometry: Literal["box", "point"], notes: Notes
) -> dict[str, Split]:
    kept, blocks = hold_out(scenes)
    train = to_split("train", [(scene, window) for scene in kept for window in scene.windows()], classes, geometry)
    val = to_split("val", blocks, classes, geometry)
    held, rest = (int((split.labels != NO_CLASS).sum()) for split in (val, train))
    if not (held and rest):
        raise UserError(f"{root}: its labels lie too close together to hold some out. Label more of the ground.")
    notes.say("held out", f"Validation has {len(val)} blocks of ground, with {held:,} of the {held + rest:,} objects.")
    return {"train": train, "val": val}
