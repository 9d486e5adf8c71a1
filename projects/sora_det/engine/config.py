"""Finding, reading and adjusting configs."""

from __future__ import annotations

import copy
import difflib
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from mmengine.config import Config

from sora_det.common.errors import UserError
from sora_det.engine.conventions import adapt, dataset_of, reads_any_format

DEFAULT_DATA = "data/VisDrone"
ROLES = ("train", "val", "test")

Data = str | Path | Sequence[str | Path]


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
    import_module("sora_det.registry")
    try:
        config = Config.fromfile(path, format_python_code=False)
        config.merge_from_dict(copy.deepcopy(dict(options or {})))
    except Exception as error:  # a config is a program, and can raise anything
        raise UserError(f"{path}: cannot be read as a config ({type(error).__name__}: {error}). Correct it.") from error
    if "model" not in config:
        raise UserError(f"{path}: defines no model. Start from a shipped config, such as sora_det_visdrone.")
    object.__setattr__(config, "_format_python_code", False)  # `fromfile` ignores it for a classic config
    adapt(config)
    return config


def set_data(config: Config, data: Data | None, options: Mapping[str, Any] | None = None) -> None:
    """Point each of our loaders at one data set, which is read with these fields of `DataOptions`."""
    for dataset in (dataset_of(config, role) for role in ROLES if reads_any_format(config, role)):
        if data is not None:
            dataset.data_root = str(data) if isinstance(data, str | Path) else [str(each) for each in data]
        if options:
            dataset.options = {**(dataset.get("options") or {}), **options}
