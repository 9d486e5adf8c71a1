"""Finding the list that names a folder's classes."""

from __future__ import annotations

import os
from pathlib import Path

from sora_det.datasets.readers.folders import Tree
from sora_det.datasets.readers.yolo import _nearby_classes


def class_names(folder: str | Path) -> tuple[str, ...]:
    """The names that YOLO labels in `folder` or its `labels` are numbered by; none if nothing lists them."""
    tree = Tree(os.path.abspath(folder))
    return _nearby_classes(tree, tree[tree.root].child("labels") or tree.root)
