"""Counting a data set's objects, looking for problems, and drawing what training would see."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.names import aligned
from sora_det.datasets.annotations import Split
from sora_det.datasets.dataset import open_dataset
from sora_det.datasets.image_checks import image_faults
from sora_det.datasets.inspection import Problem, count, repeated_images, size_advice, split_problems
from sora_det.datasets.objects import Objects
from sora_det.datasets.training import Augmentation, Draw, TrainingSet
from sora_det.geometry.detections import Detections
from sora_det.visualization.statistics import draw_sheet, plot_classes, plot_sizes

_SHEET_SAMPLES = 9
_SHEET_PIXELS = 24_000_000
_SHEET_SOURCES = 64
_PRINTED_EXAMPLES = 3


@dataclass(frozen=True)
class Inspection:
    """`splits` holds each split's counts; `pictures` the files that were written."""

    path: Path
    format: str
    size: int
    classes: tuple[str, ...]
    splits: dict[str, dict[str, Any]]
    problems: list[Problem]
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
            "problems": [asdict(problem) for problem in self.problems],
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
        lines = [
            f"{self.path} ({self.format})",
            "",
            *aligned(rows, gap=3),
            "",
            "Problems" if self.problems else "No problems.",
        ]
        for problem in self.problems:
            lines.append(f"  {' and '.join(problem.splits)}: {problem.message}: {problem.count:,}")
            lines += (f"      {example}" for example in problem.examples[:_PRINTED_EXAMPLES])
        for heading, items in (("Input size", self.advice), ("Pictures", list(self.pictures.values()))):
            lines += ["", heading, *(f"  {item}" for item in items)] if items else []
        return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def inspect_dataset(data: str | Path, *, out: str | Path = "runs/inspect", size: int = 640) -> Inspection:
    """Read and check every split, for an input of `size` pixels, and write the pictures to `out`."""
    try:
        augmentation = Augmentation(size=size)
    except ValueError as error:
        raise UserError(f"--{error}.") from error
    dataset = open_dataset(data)
    names = list(dataset.split_names)
    if {"train", "val", "trainval"} <= set(names):  # it only repeats the other two
        names.remove("trainval")
    splits = {name: dataset.split(name) for name in names}
    objects = {name: Objects.of(split) for name, split in splits.items()}
    faults = {name: image_faults(split) for name, split in splits.items()}

    problems = repeated_images(list(splits.values()))
    for name, split in splits.items():
        problems += split_problems(split, objects[name], list(faults[name].values()), size)

    pictures, out = {}, Path(out).expanduser()
    if drawn := {name: each for name, each in objects.items() if len(each.labels)}:
        pictures = {"classes": Path(out, "classes.png"), "sizes": Path(out, "sizes.png")}
        plot_classes(pictures["classes"], dataset.classes, drawn)
        plot_sizes(pictures["sizes"], dataset.classes, drawn, size)
        first = next(iter(drawn))
        if samples := _samples(splits[first], faults[first], augmentation):
            pictures["samples"] = Path(out, "samples.jpg")
            draw_sheet(pictures["samples"], samples)
    counts = {name: count(split, objects[name]) for name, split in splits.items()}
    advice = size_advice(list(objects.values()), size)
    return Inspection(dataset.path, dataset.format, size, dataset.classes, counts, problems, advice, pictures)


def _samples(
    split: Split, faults: Mapping[str, str], augmentation: Augmentation
) -> list[tuple[np.ndarray, Detections, np.ndarray]]:
    """Training samples made from a few of the split's sound images."""
    sound = [index for index, path in enumerate(split.paths) if path not in faults]
    if not sound:
        return []
    training = TrainingSet(split.subset(np.random.default_rng(0).permutation(sound)[:_SHEET_SOURCES]), augmentation)
    number = np.clip(_SHEET_PIXELS // augmentation.size**2, 1, _SHEET_SAMPLES)
    samples = (training[Draw(epoch=0, index=index)] for index in range(number))
    return [
        (
            sample.image,
            Detections(sample.boxes, np.ones(len(sample.boxes)), sample.labels, split.classes),
            sample.ignored,
        )
        for sample in samples
    ]
