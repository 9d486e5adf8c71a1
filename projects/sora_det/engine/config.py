"""Finding, reading and adjusting configs."""

from __future__ import annotations

import copy
import difflib
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.config.lazy import LazyAttr, LazyObject

from sora_det.common.errors import UserError
from sora_det.compat.packages import repair_package_lookup

RESOLVED = ".resolved"
"""Marks the copy of a config in a work folder, where the plain name would replace the original."""
DEFAULT_DATA = "data/VisDrone"
LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")


def shipped_configs() -> dict[str, Path]:
    """Every shipped config, by name."""
    folder = Path(str(import_module("sora_det.configs").__file__)).parent
    paths = sorted(path for path in folder.rglob("*.py") if not path.name.startswith("_"))
    return {path.stem: path for path in paths if not {"_base_", "deploy"} & set(path.relative_to(folder).parts)}


def load_config(name: str | Path, options: Mapping[str, Any] | None = None) -> Config:
    """A config file or a shipped config's name, with dotted `options` as in `--cfg-options`."""
    shipped = shipped_configs()
    path = Path(name) if Path(name).is_file() else shipped.get(str(name))
    if path is None:
        close = difflib.get_close_matches(Path(name).stem, shipped, n=3, cutoff=0.3) or ["sora_det_visdrone"]
        raise UserError(f"{name}: is neither a config file nor a shipped config. Try {', '.join(close)}.")
    if path.suffix != ".py":
        raise UserError(f"{path}: is not a config. Give a .py file, or a name such as sora_det_visdrone.")
    repair_package_lookup()
    import_module("sora_det.registry")
    try:
        config = Config.fromfile(path, format_python_code=False)
        config.merge_from_dict(copy.deepcopy(dict(options or {})))
    except Exception as error:  # a config is a program, and can raise anything
        raise UserError(f"{path}: cannot be read as a config ({type(error).__name__}: {error}). Correct it.") from error
    if "model" not in config:
        raise UserError(f"{path}: defines no model. Start from a shipped config, such as sora_det_visdrone.")
    return config


def config_name(config: Config) -> str:
    return Path(config.filename or "run").stem.removesuffix(RESOLVED)


def set_data(config: Config, data: str | Path | None) -> None:
    """Point every loader at one data set."""
    for loader in LOADERS:
        if data is not None and config.get(loader):
            config[loader].dataset.data_root = str(data)


def plain(value: Any) -> Any:
    """Part of a config as JSON data, with classes replaced by their names."""
    if isinstance(value, LazyObject | LazyAttr):
        value = value.build()
    if isinstance(value, Mapping):
        data = {key: plain(item) for key, item in value.items()}
        if isinstance(data.get("type"), str) and data["type"].count(".") > 1:  # a class, as a dumped config spells it
            data["type"] = data["type"].rpartition(".")[2]
        return data
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.__name__ if callable(value) else value


def dotted(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under flat keys, as `--cfg-options` spells them."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat
