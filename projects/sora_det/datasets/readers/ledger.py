"""Accounting for every file of a data set: each is used, or is reported with the reason."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from itertools import chain

from sora_det.datasets.notes import Note, Notes
from sora_det.datasets.readers.folders import Folder, Tree, stem
from sora_det.datasets.readers.text import is_class_list
from sora_det.datasets.readers.unread import unread_format

ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".rar", ".7z")
LAYER_SUFFIXES = (".json", ".geojson", ".gpkg", ".shp")

_LABELS = (".txt", ".xml", ".jsonl", ".csv", ".tsv", ".xlsx", ".mat", ".kml", *LAYER_SUFFIXES)
_LISTS = (".names", ".labels", ".yaml", ".yml")
_PICTURES = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".raw", ".heic", ".heif", ".avif", ".gif", ".ecw", ".sid", ".ppm")
_VIDEOS = (".mp4", ".mov", ".avi", ".mkv", ".m4v", ".mpg", ".webm")
_SETTINGS = re.compile(r"(labelmap\.txt|\.ya?ml|\.labels)$|[\\/]ImageSets[\\/]", re.IGNORECASE)
_NO_LABELS = re.compile(r"(readme|licen[cs]e|notes\.json$|dataset_meta\.json$)|.*\.(aux|tif|shp)\.xml$", re.IGNORECASE)


class Ledger:
    """The files that are accounted for so far, and the notes on them.

    With `chosen`, the user said which labels to use, so that others are no problem.
    """

    def __init__(self, tree: Tree, *, chosen: bool = False) -> None:
        self.notes = Notes()
        self._tree, self._chosen = tree, chosen
        self._settled: list[Iterable[str | None]] = []
        self._closed = False

    def use(self, paths: Iterable[str | None]) -> None:
        self._settled.append(paths)

    def leave(self, kind: str, message: str, paths: Sequence[str], *, split: str | None = None) -> None:
        """Report files that are not used."""
        self.use(paths)
        self.notes.add(kind, message, paths, split=split)

    def report(self) -> list[Note]:
        """The notes, with those on the files that nothing has spoken for."""
        if not self._closed:
            self._closed = True
            settled = set(chain.from_iterable(self._settled))
            for folder in () if self._tree.file else self._tree.folders:
                self._close(folder, settled)
            self.notes.add("unused_folders", "Folders that lie too deep to be searched", self._tree.too_deep)
        return list(self.notes)

    def _close(self, folder: Folder, settled: set[str | None]) -> None:
        def left(*suffixes: str) -> list[str]:
            paths = (path for path in folder.files(*suffixes) if path not in settled)
            return [path for path in paths if not _NO_LABELS.match(os.path.basename(path))]

        add = self.notes.add
        add("unused_images", "Images that no annotations go with", [i for i in folder.images if i not in settled])
        mosaics = [path for path in left(".vrt") if path not in folder.images]
        add("other_files", "VRT mosaics, whose rasters are taken one by one", mosaics, problem=False)
        pictures = [path for path in left(*_PICTURES) if not folder.image_finder.matches(stem(path))]
        add("unused_images", "Pictures of a type that is not read. Convert them to JPEG, PNG or TIFF", pictures)
        add("other_files", "Videos, of which only extracted frames can be used", left(*_VIDEOS), problem=False)
        add("other_files", "Archives, which are not looked into", left(*ARCHIVES), problem=False)
        passed = [path for path in folder.passed_over if path not in settled]
        add("other_files", "Results of earlier runs, which are passed over", passed, problem=False)
        lists = [path for path in left(".txt", *_LISTS) if _SETTINGS.search(path) or is_class_list(path)]
        add("other_files", "Lists and settings that the labels do not need", lists, problem=False)
        settled.update(lists)
        for suffix in _LABELS:
            if files := left(suffix):
                known = unread_format(files)
                why = f"Files in {known.title}, which is not read" if known else "Files that are not read as labels"
                if suffix in LAYER_SUFFIXES[1:] and not known:
                    why = "GIS layers that are not used. To use one, give it with --labels"
                add("unused_labels", why, files, problem=not self._chosen)
