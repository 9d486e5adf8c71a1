"""Choosing between annotations that are about the same images: conversions, and older versions."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import partial

import numpy as np

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_TEXT_BYTES
from sora_det.common.reading import read_file
from sora_det.datasets.annotations import Kind, marks_region
from sora_det.datasets.readers.folders import LABEL_FOLDER, Tree
from sora_det.datasets.readers.ledger import Ledger
from sora_det.datasets.readers.source import LabelSource
from sora_det.geometry.boxes import area

_OLD, _ORIENTED, _UPRIGHT = "old|backup|bak|unused|orig|original", "oriented", "horizontal|hbb"


def without_rivals(
    tree: Tree, sources: Sequence[LabelSource], ledger: Ledger, *, oriented: bool = False
) -> list[LabelSource]:
    """The sources to use, with no image in two formats or two folders. Earlier formats are preferred."""
    if len(sources) == 1:
        return list(sources)
    stale = partial(_is_stale, tree, f"{_OLD}|{_UPRIGHT if oriented else _ORIENTED}")
    formats = list(dict.fromkeys(source.format for source in sources))
    with_images = {source.format for source in sources if source.found}
    kept: list[LabelSource] = []
    taken: dict[str | None, LabelSource] = {}
    for source in sorted(sources, key=lambda each: (formats.index(each.format), stale(each))):
        if not source.found and source.format not in (with_images or formats[:1]):
            ledger.leave("unused_labels", f"{source.format.title} files whose images were not found", source.files)
            continue
        rivals = dict.fromkeys(taken[image] for image in source.images if image in taken)
        older = next((each for each in rivals if each.format is source.format and source.format.per_image), None)
        if older and not (stale(source) > stale(older) or _same_files(older, source)):
            raise UserError(
                f"{older.path} and {source.path}: both hold annotations. Choose one with --labels, by its path; or by "
                "its name alone, for every folder of that name."
            )
        if older:
            _pass_over(source, f"Reading {older.path}. To use {source.path} instead, give it with --labels.", ledger)
            continue
        for rival in (each for each in rivals if each.format is not source.format):
            if rival.format.name != "visdrone":  # its conversions leave out rows in many ways
                _check_agreement(rival, source)
            how = f"To use its {source.format.title} annotations, add --label-format {source.format.name}."
            _pass_over(source, f"Reading {tree.root} as {rival.format.title}. {how}", ledger)
        if rivals:
            source.images = [i if taken.get(i, source).format is source.format else None for i in source.images]
        if any(source.images) or source.background:
            taken.update(dict.fromkeys(filter(None, source.images), source))
            kept.append(source)
    return kept


def _pass_over(source: LabelSource, message: str, ledger: Ledger) -> None:
    ledger.use(source.files)
    ledger.notes.say("other_labels", message)


def _is_stale(tree: Tree, words: str, source: LabelSource) -> bool:
    """Whether one of the `words` in its name sets it aside, as `labels_old` does and `labels_v2` does not."""
    pattern = re.compile(rf"(?<![a-z])({words})(?![a-z])", re.IGNORECASE)
    return any(map(pattern.search, filter(LABEL_FOLDER.search, tree.below_root(source.folder))))


def _same_files(first: LabelSource, second: LabelSource) -> bool:
    files = dict(zip(first.images, first.files, strict=True))
    pairs = ((files.get(image), file) for image, file in zip(second.images, second.files, strict=True) if image)
    return all(one and read_file(one, MAX_TEXT_BYTES) == read_file(other, MAX_TEXT_BYTES) for one, other in pairs)


def _check_agreement(first: LabelSource, second: LabelSource) -> None:
    """Refuse two formats whose numbers of objects differ, since one then holds corrections that the other lacks."""
    shared = set(first.images) & set(second.images) - {None}
    try:
        ranges = [_object_counts(source, shared) for source in (first, second)]
    except UserError:  # if it is the chosen one's, it is raised when that is read
        return
    for image, (least, most) in ranges[0].items():
        other_least, other_most = ranges[1][image]
        if least > other_most or other_least > most:
            raise UserError(
                f"{first.path} and {second.path}: both label {os.path.basename(image)}, with {most} and {other_most} "
                f"objects. Choose with --label-format {first.format.name} or --label-format {second.format.name}."
            )


def _object_counts(source: LabelSource, images: set[str | None]) -> dict[str, tuple[int, int]]:
    """For each image, its plain objects and all its rows: a conversion keeps something in between."""
    records = [index for index, image in enumerate(source.images) if image in images]
    files = [source.files[index] for index in records] if source.table is None else []
    table = source.table.take(records) if source.table else source.format.read(files, None)
    plain = (table.kinds == Kind.OBJECT) & (area(table.boxes) > 0)
    plain &= ~np.isin(table.labels, [n for n, name in enumerate(table.header.names or ()) if marks_region(name)])
    owners = np.repeat(np.arange(len(records)), table.counts)
    counts = zip(np.bincount(owners[plain], minlength=len(records)).tolist(), table.counts.tolist(), strict=True)
    return {source.images[index] or "": pair for index, pair in zip(records, counts, strict=True)}
