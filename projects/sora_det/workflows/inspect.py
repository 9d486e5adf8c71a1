"""Counting a data set's objects, looking for problems, and drawing what training would see."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.names import aligned
from sora_det.datasets.angles import choose_rotation, count_rotated
from sora_det.datasets.annotations import Split
from sora_det.datasets.dataset import open_dataset
from sora_det.datasets.image_cache import ImageCache
from sora_det.datasets.image_checks import image_faults
from sora_det.datasets.inspection import count, repeated_images, size_advice, split_problems
from sora_det.datasets.notes import Note
from sora_det.datasets.objects import Objects
from sora_det.datasets.options import DataOptions
from sora_det.datasets.readers.folders import split_word
from sora_det.datasets.scale import image_zooms, is_mosaic, measure_scale
from sora_det.datasets.training import Augmentation, Draw, TrainingSet
from sora_det.datasets.training_images import TrainingImages
from sora_det.geometry.detections import Detections
from sora_det.geometry.kinds import GeometryName
from sora_det.media.pixels import RGB, describe, open_pixels
from sora_det.visualization.statistics import draw_ground, draw_sheet, plot_classes, plot_sizes

_SHEET_SAMPLES = 9
_SHEET_PIXELS = 24_000_000
_SHEET_SOURCES = 64
_GROUND_RASTERS, _GROUND_SIDE = 4, 1400
_PRINTED_EXAMPLES = 3


@dataclass(frozen=True)
class Inspection:
    """`splits` holds each split's counts, `notes` what is worth knowing, and `pictures` the files written."""

    path: Path
    format: str
    size: int
    classes: tuple[str, ...]
    splits: dict[str, dict[str, Any]]
    problems: list[Note]
    notes: list[Note]
    advice: list[str]
    pictures: dict[str, Path]

    def to_json(self) -> dict[str, Any]:
        splits = self.splits.values()
        return {
            "data": str(self.path),
            "format": self.format,
            "size": self.size,
            "images": sum(split["images"] for split in splits),
            "objects": sum(split["objects"] for split in splits),
            "classes": {name: sum(split["classes"][name] for split in splits) for name in self.classes},
            "splits": self.splits,
            "problems": list(map(_plain, self.problems)),
            "notes": list(map(_plain, self.notes)),
            "advice": self.advice,
            "pictures": {name: str(path) for name, path in self.pictures.items()},
        }

    def text(self) -> str:
        def row(title: str, values: Sequence[int]) -> list[str]:
            cells = zip(values, self.splits.values(), strict=True)
            return [title, *(f"{value:,}" if split["labelled"] or title == "images" else "-" for value, split in cells)]

        splits = self.splits.values()
        rows = [["", *self.splits]]
        for key in ("images", "images_without_objects", "most_objects_in_an_image", "ignored", "objects"):
            rows.append(row(key.replace("_", " "), [split[key] for split in splits]))
        rows += (row(f"  {name}", [split["classes"][name] for split in splits]) for name in self.classes)
        if any(split["rotated"] for split in splits):
            rows.append(row("rotated objects", [split["rotated"] for split in splits]))
        lines = [
            f"{self.path} ({self.format})",
            "",
            *aligned(rows, gap=3),
            "",
            "Problems" if self.problems else "No problems.",
        ]
        lines += _listing(self.problems)
        lines += ["", "Notes", *_listing(self.notes)]
        for heading, items in (("Input size", self.advice), ("Pictures", list(self.pictures.values()))):
            lines += ["", heading, *(f"  {item}" for item in items)] if items else []
        return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def _plain(note: Note) -> dict[str, Any]:
    return {key: value for key, value in asdict(note).items() if key != "problem"} | {"count": int(note.count)}


def _listing(notes: Sequence[Note]) -> list[str]:
    return [
        line
        for note in notes
        for line in (f"  {note.heading()}", *(f"      {example}" for example in note.examples[:_PRINTED_EXAMPLES]))
    ]


def inspect_dataset(
    data: str | Path | Sequence[str | Path],
    *,
    out: str | Path = "runs/inspect",
    size: int = 640,
    options: DataOptions | None = None,
) -> Inspection:
    """Read and check every split, for an input of `size` pixels, and write the pictures to `out`."""
    try:
        augmentation = Augmentation(size=size)
    except ValueError as error:
        raise UserError(f"--{error}.") from error
    dataset = open_dataset(data, options)
    names = list(dataset.split_names)
    if {"train", "val", "trainval"} <= set(names):  # it only repeats the other two
        names.remove("trainval")
    splits = {name: dataset.split(name) for name in names}
    as_read = dict(splits)
    if rotated := any(split.geometry == "box" and count_rotated(split) for split in splits.values()):
        splits = {name: split.as_oriented() if split.geometry == "box" else split for name, split in splits.items()}
    objects = {name: Objects.of(split) for name, split in splits.items()}
    faults = {name: image_faults(split) for name, split in splits.items()}
    drawn = [name for name in names if len(objects[name].labels)]
    first = splits[(drawn or names)[0]]

    if not drawn or first.geometry == "point":
        advice = []
    elif is_mosaic(first):  # its objects are judged at the scale of training, which `size` does not set
        scale = measure_scale(first, size)
        for name, split in splits.items():
            zooms = image_zooms(split, size, scale)[objects[name].images]
            objects[name] = replace(objects[name], long_sides=size / zooms)
        advice = [f"These are mosaics, which training reads by window, at about {scale.zoom:.2g} times their own size."]
    else:
        advice = size_advice(list(objects.values()), size)

    notes = [*dataset.notes(), *repeated_images(_without_subsets(splits))]
    for name, split in splits.items():
        notes += split_problems(split, objects[name], list(faults[name].values()), size)
    notes.append(Note("training", (), 1, dataset.training_plan(), (), problem=False))
    if rotated and first.geometry == "oriented":
        augmentation = replace(augmentation, rotate=choose_rotation(first))
        message = "Labels are rotated. They are shown as `train --oriented` sees them; without it they train upright."
        notes.append(Note("rotated_labels", (), 1, message, (), problem=False))

    pictures, out = {}, Path(out).expanduser()
    if drawn:
        pictures["classes"] = out / "classes.png"
        plot_classes(pictures["classes"], dataset.classes, {name: objects[name] for name in drawn})
        if first.geometry != "point":
            pictures["sizes"] = out / "sizes.png"
            plot_sizes(pictures["sizes"], dataset.classes, {name: objects[name] for name in drawn}, size)
        sound = [index for index, path in enumerate(first.paths) if path not in faults[drawn[0]]]
        if sound:
            bands = _shown_bands(first.paths[sound[0]], dataset.options.bands, notes)
            pictures["samples"] = out / "samples.jpg"
            draw_sheet(pictures["samples"], _samples(first, sound, augmentation, bands))
            if dataset.format == "gis":
                pictures["area"] = out / "area.jpg"
                draw_ground(pictures["area"], _ground(splits, [first.paths[index] for index in sound], bands))
    counts = {name: count(split, objects[name]) for name, split in as_read.items()}
    problems, others = ([note for note in notes if note.problem == wanted] for wanted in (True, False))
    return Inspection(dataset.path, dataset.format, size, dataset.classes, counts, problems, others, advice, pictures)


def _without_subsets(splits: Mapping[str, Split]) -> list[Split]:
    """Without a split such as `train_socal` that is only a part of the one it is named after."""
    return [
        split
        for name, split in splits.items()
        if (word := split_word(name)) in (name, None)
        or word not in splits
        or not set(split.paths) <= set(splits[word].paths)
    ]


def _shown_bands(path: str, asked: Sequence[str] | None, notes: list[Note]) -> tuple[str, ...]:
    """The three bands to draw: the first that were asked for, else the colours, else the file's first."""
    source = describe(path)
    if source.bands != RGB or source.dtype != np.uint8:
        message = f"{Path(path).name} has the bands {', '.join(source.bands)}, of {source.dtype}; --bands chooses."
        notes.append(Note("bands", (), 1, message, (), problem=False))
    bands = open_pixels(path, asked).bands if asked else RGB if set(RGB) <= set(source.bands) else source.bands
    return tuple(map(str, bands[: 3 if len(bands) >= 3 else 1]))


def _as_rgb(image: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.broadcast_to(np.atleast_3d(image), (*image.shape[:2], 3)))


def _samples(
    split: Split, sound: Sequence[int], augmentation: Augmentation, bands: Sequence[str]
) -> list[tuple[np.ndarray, Detections, np.ndarray]]:
    """Training samples made from a few of the split's `sound` images."""
    few, size = split.subset(np.random.default_rng(0).permutation(sound)[:_SHEET_SOURCES]), augmentation.size
    images = TrainingImages(few, size, measure_scale(split, size), cache=partial(ImageCache, bands=bands))
    training = TrainingSet(few, augmentation, images)
    geometry: GeometryName = "oriented" if split.geometry == "oriented" else "box"  # a point is drawn as its box
    number = np.clip(_SHEET_PIXELS // size**2, 1, _SHEET_SAMPLES)
    return [
        (
            _as_rgb(each.image),
            Detections(each.boxes, np.ones(len(each.boxes)), each.labels, split.classes, geometry),
            each.ignored,
        )
        for each in (training[Draw(epoch=0, index=index)] for index in range(number))
    ]


def _ground(
    splits: Mapping[str, Split], paths: Sequence[str], bands: Sequence[str]
) -> list[tuple[np.ndarray, float, list[Split]]]:
    rasters = []
    for path in list(dict.fromkeys(paths))[:_GROUND_RASTERS]:
        reader = open_pixels(path, bands)
        overview = _as_rgb(reader.overview(_GROUND_SIDE))
        parts = [split.subset(np.array(split.paths) == path) for split in splits.values()]
        rasters.append((overview, overview.shape[1] / reader.shape[1], parts))
    return rasters
