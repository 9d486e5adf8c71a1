"""Finished runs as tables need them, with what decides whether two of them can be compared."""

from __future__ import annotations

import logging
import math
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import msgspec

from sora_det.common.errors import UserError
from sora_det.common.names import normalise_name
from sora_det.evaluation.names import DOTA, POINTS
from sora_det.evaluation.record import FILE_NAME, read_json, read_record
from sora_det.evaluation.rules import RULES
from sora_det.evaluation.scores import describe_cap

logger = logging.getLogger("sora_det")

DATA_NAMES = {"visdrone": "VisDrone", "seadronessee": "SeaDronesSee", "dior": "DIOR"}

RunSource = str | Path | tuple[str, str | Path]
"""A run's folder or record; or a name to show it under, and that."""

_COPY_SECONDS = 5  # copying a folder leaves its files' times in any order, but close together

_Percent = Annotated[float, msgspec.Meta(ge=0, le=100.001)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=10**15)]
_Amount = Annotated[float, msgspec.Meta(gt=0, le=1e15)]


class _ClassScores(msgspec.Struct):
    objects: _Count
    AP: _Percent | None
    AP50: _Percent | None


class _Scores(msgspec.Struct):
    protocol: str
    max_detections: int | None
    per_class: dict[str, _ClassScores]
    AP: _Percent
    AP50: _Percent
    AP75: _Percent
    P: _Percent | None = None
    R: _Percent | None = None


class _Extra(msgspec.Struct):
    size: _Amount | None = None
    params_fused: _Amount | None = None
    params_train: _Amount | None = None
    gflops: _Amount | None = None
    latency_ms: _Amount | None = None
    device: str | None = None
    tile: str | int = "off"
    tta: bool = False
    members: int = 1
    classifier: str | None = None
    precision: str | None = None
    runtime: str | None = None
    int8: bool = False
    skipping: bool = False
    oriented: bool = False
    weights: str | None = None


class _Record(msgspec.Struct):
    name: str
    format: str
    split: str
    images: _Count
    scores: _Scores
    ultralytics: _Scores
    extra: _Extra


class _Epoch(msgspec.Struct):
    epoch: _Count
    loss: float | None = None
    AP: float | None = None
    AP50: float | None = None


@dataclass(frozen=True)
class Conditions:
    """Scores compare only if all of these are equal.

    A record does not name its data, so `objects`, the count of each class, tells data sets of one format apart.
    """

    format: str
    split: str
    images: int
    objects: frozenset[tuple[str, int]]
    protocol: str
    cap: int | None

    @property
    def data(self) -> str:
        return DATA_NAMES.get(self.format, f"{self.format.upper()}-format data")

    def describe(self) -> str:
        cap = describe_cap(self.protocol, self.cap)
        counts = {"image": self.images, "object": sum(count for _, count in self.objects)}
        size = ", ".join(f"{count:,} {thing}{'s' * (count != 1)}" for thing, count in counts.items())
        return f"{self.data}, split {self.split} ({size}), {self.protocol} protocol, {cap}"


@dataclass(frozen=True)
class Training:
    """`curves` holds the epochs and values of `AP`, `AP50` and `loss`; `conditions` are those of validation."""

    config: str
    conditions: Conditions
    epochs: int
    curves: dict[str, list[tuple[int, float]]]


@dataclass(frozen=True)
class Run:
    """A finished run, as one row of a table.

    Attributes:
        path: its record.
        values: what is known of its scores, `size`, `epochs`, `params_fused`, `params_train`, `gflops`, `latency_ms`.
        classes: by name of a class with objects, its `AP` and `AP50`.
        options: how it was tested, where that is not one plain pass of one model.
        config: what it was trained from, if nobody gave it a name.
    """

    name: str
    path: Path
    conditions: Conditions
    values: dict[str, float]
    classes: dict[str, dict[str, float | None]]
    device: str | None
    options: str
    training: Training | None
    config: str | None


def read_runs(folders: Sequence[RunSource], protocol: str | None = None) -> list[Run]:
    """Each run once, under `protocol` or else its own."""
    runs = {}
    for source in folders:
        name, folder = source if isinstance(source, tuple) else (None, source)
        run = _read_run(_find_record(Path(folder).expanduser()), protocol)
        runs[name, run.path.resolve()] = replace(run, name=name, config=None) if name else run
    return list(runs.values())


def named_apart(runs: Sequence[Run]) -> list[Run]:
    """Runs of one name get their folder after it."""
    counts = Counter(run.name for run in runs)
    return [replace(run, name=f"{run.name} ({run.path.parent})") if counts[run.name] > 1 else run for run in runs]


def _find_record(folder: Path) -> Path:
    """A training folder stands for the test inside it, unless training has found better weights since."""
    if folder.is_file():
        return folder
    own, tested = folder / FILE_NAME, folder / "test" / FILE_NAME
    if not tested.is_file() or (own.is_file() and "epoch" not in _read(own)[1]):
        return own
    if own.is_file() and own.stat().st_mtime > tested.stat().st_mtime + _COPY_SECONDS:
        logger.warning("%s is older than the run's best weights, so the validation scores are used.", tested)
        return own
    return tested


def _read(path: Path) -> tuple[_Record, set[str]]:
    """The checked record, and every key of its `extra`."""
    record = read_record(path if path.name != FILE_NAME else path.parent)
    if isinstance(record["scores"], dict) and record["scores"].get("protocol") == POINTS:
        raise UserError(f"{path}: scores points, and tables compare boxes. Leave it out; its report has its scores.")
    try:
        checked = msgspec.convert(record, _Record)
        if not {checked.scores.protocol, checked.ultralytics.protocol} <= set(RULES):
            raise ValueError(f"its protocol is none of {', '.join(RULES)}")
    except (msgspec.ValidationError, ValueError) as error:
        raise UserError(f"{path}: is damaged ({error}). Correct it, or test the run again.") from error
    return checked, set(record["extra"])


def _conditions(record: _Record, scores: _Scores) -> Conditions:
    objects = frozenset((normalise_name(name), row.objects) for name, row in scores.per_class.items() if row.objects)
    return Conditions(record.format, record.split, record.images, objects, scores.protocol, scores.max_detections)


def _read_run(path: Path, protocol: str | None) -> Run:
    record, _ = _read(path)
    extra, held = record.extra, {each.protocol: each for each in (record.ultralytics, record.scores)}
    scores = held.get(protocol or record.scores.protocol)
    if scores is None:
        raise UserError(
            f"{path}: has scores under {' and '.join(held)}, not {protocol}. "
            f"Choose one of those with --protocol, or test the run again with --protocol {protocol}."
        )
    training = _read_training(path.parent, extra.weights) if extra.members == 1 else None
    values = {
        **{key: getattr(scores, key) for key in ("P", "R", "AP50", "AP75", "AP")},
        **{key: getattr(extra, key) for key in ("size", "params_fused", "params_train", "gflops", "latency_ms")},
        "epochs": training and training.epochs,
    }
    # `test` calls a run after the folder of its weights, where training had called it after its config.
    unnamed = extra.weights is not None and record.name == Path(extra.weights).parent.name
    return Run(
        name=record.name,
        path=path,
        conditions=_conditions(record, scores),
        values={key: value for key, value in values.items() if value is not None},
        classes={name: {"AP": row.AP, "AP50": row.AP50} for name, row in scores.per_class.items() if row.objects},
        device=extra.device,
        options=_options(extra, scores.protocol),
        training=training,
        config=training.config if training and unnamed else None,
    )


def _options(extra: _Extra, protocol: str) -> str:
    exported = Path(extra.weights or "").suffix.lower() in (".onnx", ".xml")
    options = (
        extra.oriented != (protocol == DOTA) and ("bounds of oriented boxes" if extra.oriented else "upright boxes"),
        extra.members > 1 and f"ensemble of {extra.members}",
        extra.tile not in ("auto", "off") and f"tile {extra.tile}",
        extra.tta and "TTA",
        extra.classifier and "classifier",
        extra.runtime or (exported and "exported"),
        "INT8" if extra.int8 else extra.precision,
        extra.skipping and "skipping",
    )
    return ", ".join(option for option in options if option)


def _read_training(folder: Path, weights: str | None) -> Training | None:
    """The history of the training that a record comes from: in its folder, or beside the weights that it tested."""
    places = [folder]
    if weights:
        places = [Path(weights).parent]
        if not os.path.exists(places[0]) and folder.resolve().name == "test":  # the run has been moved
            places.append(folder.resolve().parent)
    path = next((path for place in places if os.path.isfile(path := place / "history.json")), None)
    if path is None:
        return None
    try:
        rows = msgspec.convert(read_json(path, "Restore it."), Annotated[list[_Epoch], msgspec.Meta(min_length=1)])
        validated, _ = _read(path.with_name(FILE_NAME))
    except (OSError, ValueError, msgspec.ValidationError, UserError) as error:
        logger.warning("%s is left out of the training curves (%s).", path, error)
        return None
    curves = {
        key: [(row.epoch, value) for row in rows if (value := getattr(row, key)) is not None and math.isfinite(value)]
        for key in ("AP", "AP50", "loss")
    }
    return Training(validated.name, _conditions(validated, validated.scores), rows[-1].epoch, curves)
