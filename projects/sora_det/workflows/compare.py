"""Several models on the same images: their detections, and their feature maps, side by side."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.files import free_name
from sora_det.common.progress import progress
from sora_det.datasets.annotations import class_places
from sora_det.geometry.detections import Detections, rescale
from sora_det.geometry.resize import Shape, fitted_shape, resize
from sora_det.inference.detector import Detector
from sora_det.inference.fusion import joint_classes
from sora_det.inference.sources import DRAWING_MARK, find_sources
from sora_det.media.images import write_jpeg
from sora_det.media.pixels import open_pixels
from sora_det.models.detectors.network import Network
from sora_det.models.fusion import fuse
from sora_det.visualization.drawing import draw_detections
from sora_det.visualization.feature_maps import activations, heat_map
from sora_det.visualization.panels import Panel, sheet, wrapped
from sora_det.visualization.pictures import read_picture
from sora_det.weights.exports import export_file
from sora_det.weights.files import load_weights
from sora_det.weights.spec import BUNDLED, weights_path
from sora_det.workflows.naming import model_name

logger = logging.getLogger("sora_det")

MAX_MODELS = 16

_DRAWING_SIDES = (640, 1920)
_MAP_SIDE = 640


class Comparison(NamedTuple):
    """One image: the number of objects that each model found, and the pictures that were written."""

    image: str
    objects: dict[str, int]
    files: list[Path]


def compare(
    images: Sequence[str | Path],
    weights: Sequence[str | Path] = (),
    *,
    names: Sequence[str] = (),
    out: str | Path | None = None,
    features: str | None = None,
    **options: Any,
) -> list[Comparison]:
    """Draw a sheet for each image, with a panel for each of `weights`. "bundled", or none, is the bundled weights.

    Args:
        images: files, folders or globs.
        names: the panels' captions; by default from the weights' paths.
        out: by default the next free `runs/compare_N`.
        features: "neck" or "backbone" adds a sheet of that part's feature maps, a row for each model.
        options: `Detector`'s.
    """
    paths = [weights_path(each) for each in weights] or [BUNDLED]
    if len(paths) > MAX_MODELS:
        raise UserError(f"{len(paths)} models were named, and a sheet holds {MAX_MODELS}. Name fewer.")
    names = _names(paths, names)
    sources, problems = find_sources(images)
    problems += [f"{source.file_name}: is a video. Give photos." for source in sources if source.is_video]
    if problems or not sources:
        raise UserError(problems[0] if problems else "There is no image to compare on. Name a photo or a folder.")
    if features and (export := next((path for path in paths if export_file(path)), None)):
        raise UserError(f"{export}: is an export, which shows no feature maps. Give the weights that it was made from.")
    detectors = [Detector(path, **options) for path in paths]
    networks = [_network(path, detector.device) for path, detector in zip(paths, detectors, strict=True) if features]
    classes = joint_classes([detector.classes for detector in detectors])
    folder = free_name(Path("runs", "compare")) if out is None else Path(out).expanduser()

    results = []
    for source in progress(sources, "Comparing"):
        image = read_picture(source.location, _DRAWING_SIDES[1])
        readers = [open_pixels(source.location, each.bands, each.value_range) for each in detectors]
        detections = {
            name: _relabel(each(source.location), classes) for name, each in zip(names, detectors, strict=True)
        }
        sheets = {"compared": _detections_sheet(image, readers[0].shape, detections)}
        if features:
            sizes = [detector.size for detector in detectors]
            inputs = [reader.overview(2 * size) for reader, size in zip(readers, sizes, strict=True)]
            sheets["features"] = _features_sheet(
                image, list(zip(names, networks, inputs, sizes, strict=True)), features
            )
        # With the mark, a sheet is never taken for a source, and so never replaces one.
        files = [folder / f"{source.name}.{kind}{DRAWING_MARK}.jpg" for kind in sheets]
        for path, pixels in zip(files, sheets.values(), strict=True):
            write_jpeg(path, pixels)
        results.append(Comparison(source.file_name, {name: len(each) for name, each in detections.items()}, files))
    logger.info("The pictures are in %s.", folder)
    return results


def _names(paths: Sequence[Path], given: Sequence[str]) -> list[str]:
    """Namesakes get their paths, and then numbers."""
    if given and len(given) != len(paths):
        raise UserError(f"There are {len(given)} of --name for {len(paths)} of --weights. Give one each, or none.")
    names = list(given) or ["bundled" if path == BUNDLED else model_name(path) for path in paths]
    if not given:
        counts = Counter(names)
        names = [
            str(path) if path != BUNDLED and counts[name] > 1 else name for name, path in zip(names, paths, strict=True)
        ]
    counts = Counter(names)
    return [f"{name} ({number})" if counts[name] > 1 else name for number, name in enumerate(names, 1)]


def _network(path: Path, device: str) -> Network:
    return fuse(load_weights(path).build(), in_place=True).to(device)


def _relabel(detections: Detections, classes: tuple[str, ...]) -> Detections:
    """So that a class has one colour in every panel, whatever its place in each model."""
    return replace(detections, labels=class_places(detections.classes, classes)[detections.labels], classes=classes)


def _detections_sheet(image: np.ndarray, shape: Shape, detections: dict[str, Detections]) -> np.ndarray:
    """Boxes are drawn after resizing, so that their lines stay whole. `shape` is that of their source."""
    shown = fitted_shape(shape, int(np.clip(max(shape), *_DRAWING_SIDES)))
    picture = resize(image, shown)
    panels = [
        Panel(
            name,
            (f" at {max(shape) * each.scale.zoom:,.0f} px" if each.scale else "")
            + f": {len(each):,} object{'s' * (len(each) != 1)}",
            draw_detections(picture, rescale(each, shape, shown)),
        )
        for name, each in detections.items()
    ]
    return sheet(wrapped(panels))


def _features_sheet(image: np.ndarray, models: Sequence[tuple[str, Network, np.ndarray, int]], part: str) -> np.ndarray:
    """A column for each stride, so that a level which a model lacks stays empty."""
    picture = resize(image, fitted_shape((image.shape[0], image.shape[1]), _MAP_SIDE))
    heat = [
        {stride: heat_map(picture, each) for stride, each in activations(network, pixels, size, part).items()}
        for _, network, pixels, size in models
    ]
    strides = sorted({stride for maps in heat for stride in maps})
    return sheet(
        [
            [
                Panel(name, f": {part} at {size} px", picture),
                *(Panel("", f"stride {stride}", maps[stride]) if stride in maps else None for stride in strides),
            ]
            for (name, _, _, size), maps in zip(models, heat, strict=True)
        ]
    )
