"""mmengine refuses a classic config, with `_base_ = ...`, on top of a Python-style one, as ours are."""

from __future__ import annotations

import os
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.config.lazy import LazyAttr, LazyObject

PACKAGE = "sora_det::"
"""Before a path, names a shipped config as a base, as `mmdet::` does MMDetection's."""

_REGISTERED = ("sora_det.", "mmcv.", "mmdet.", "mmengine.", "torch.optim.")
_read_file, _find_base = Config._file2dict, Config._get_cfg_path


def allow_python_style_bases() -> None:
    Config._file2dict, Config._get_cfg_path = staticmethod(_read_any_file), staticmethod(_find_any_base)


def _find_any_base(cfg_path: str, filename: str) -> tuple[str, str | None]:
    if not cfg_path.startswith(PACKAGE):
        return _find_base(cfg_path, filename)
    folder = Path(str(import_module("sora_det.configs").__file__)).parent
    return str((folder / cfg_path.removeprefix(PACKAGE)).with_suffix(".py")), None


def _read_any_file(
    filename: str,
    use_predefined_variables: bool = True,
    use_environment_variables: bool = True,
    lazy_import: bool | None = None,
) -> tuple[dict[str, Any], str, dict[str, Any]]:
    if lazy_import is not None or not os.path.isfile(filename) or not Config._is_lazy_import(filename):
        return _read_file(filename, use_predefined_variables, use_environment_variables, lazy_import)
    values = _as_classic(Config.fromfile(filename, format_python_code=False).to_dict())
    values.setdefault("custom_imports", {"imports": ["sora_det.registry"]})  # for whoever reads a dumped copy
    return values, f"{filename}\n", {}


def _as_classic(value: Any, key: object = None) -> Any:
    """With names in place of classes. `to_dict` spells a class with its module, which would bypass the registry."""
    if isinstance(value, LazyObject | LazyAttr):
        value = value.build()
    if isinstance(value, type):
        value = f"{value.__module__}.{value.__name__}"
    if isinstance(value, Mapping):
        return {name: _as_classic(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_as_classic(item) for item in value)
    if key in ("type", "constructor") and isinstance(value, str) and value.count(".") > 1:
        return value.rpartition(".")[2] if value.startswith(_REGISTERED) else value
    return value
