"""The user's own parts. A weights file names a part but never its code, so the user says where that is."""

from __future__ import annotations

import os
import sys
import traceback
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

import torch

from sora_det.common.errors import UserError

VARIABLE = "SORA_DET_PARTS"
"""Lists Python files that register parts, as PATH lists folders."""
LOADING_KEYS = ("init_cfg", "pretrained")
"""Entries of a part that say where its first weights come from. A config may have them; a weights file may not."""

T = TypeVar("T", bound=type)


def registered(part: T) -> T:
    """The class that MMDetection's registry holds under this one's name: the user's, if they have replaced it.

    Whoever registers a class has imported the registry, so it is never imported here.
    """
    import_own_parts()
    registry = sys.modules.get("mmdet.registry")
    return registry.MODELS.module_dict.get(part.__name__, part) if registry else part


def import_own_parts() -> None:
    """Import each file once, under its own name, so that a config may import it too."""
    for name in filter(None, os.environ.get(VARIABLE, "").split(os.pathsep)):
        path = Path(name).expanduser().resolve()
        if not (path.is_file() and path.suffix == ".py" and path.stem.isidentifier()):
            raise UserError(f"{name}: is in {VARIABLE}, and is not a module's file. Give a path such as my_parts.py.")
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        found = find_spec(path.stem)
        if found is None or Path(found.origin or "").resolve() != path:
            raise UserError(f"{name}: is in {VARIABLE}, and has the name of another module. Rename the file.")
        try:
            with torch.device("cpu"):  # the caller may be building on the meta device
                import_module(path.stem)
        except Exception as error:  # a module is a program, and can raise anything
            lines = [
                frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == found.origin
            ]
            where = f"{name}, line {lines[-1]}" if lines else name
            raise UserError(f"{where}: cannot be imported ({type(error).__name__}: {error}). Correct it.") from error
