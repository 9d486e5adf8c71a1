"""mmengine finds the package behind a `mmdet::` config base through pkg_resources, which setuptools dropped."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path

from mmengine.config import config, utils


def repair_package_lookup() -> None:
    for module in (config, utils):
        vars(module).update(get_installed_path=_installed_path, is_installed=lambda name: find_spec(name) is not None)


def _installed_path(name: str) -> str:
    spec = find_spec(name)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"{name} is not installed")
    return str(Path(spec.origin).parent)
