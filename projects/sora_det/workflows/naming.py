"""What a model is called in tables and captions."""

from __future__ import annotations

from pathlib import Path

from sora_det.weights.exports import export_file


def model_name(path: Path) -> str:
    """The file's stem; where every run or export has a file of that name, its folder's name."""
    file = export_file(path) or path
    return file.resolve().parent.name if file.stem in ("best", "last", "model") else file.stem
