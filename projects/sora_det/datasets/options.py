"""How to read a data set, where its files leave a choice. Imports little, since `--help` needs it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from sora_det.common.errors import UserError

LABEL_FORMATS = ("visdrone", "mot", "voc", "coco", "cvat", "labelstudio", "labelme", "dota", "yolo", "csv", "gis")
UNLABELLED = ("background", "skip")


@dataclass(frozen=True)
class DataOptions:
    """Each is None for what the files suggest.

    Attributes:
        labels: the annotation file, folder or GIS layer. The data's path then only gives the images.
        label_field: the field of a GIS layer that holds the class.
        area: a GIS layer of the ground that was labelled.
        bands: the bands to train on, by name or by number from 1.
        label_format: one of `LABEL_FORMATS`, where annotations of several lie together.
        unlabelled: whether images without labels are "background", or to "skip".
        oriented: where folders of upright and of oriented labels lie side by side, as DIOR's do, read the oriented.
    """

    labels: str | None = None
    label_field: str | None = None
    area: str | None = None
    bands: tuple[str, ...] | None = None
    label_format: str | None = None
    unlabelled: str | None = None
    oriented: bool | None = None

    def __post_init__(self) -> None:
        for name in ("labels", "area"):  # absolute, so that a resumed run finds them from any folder
            if (path := getattr(self, name)) is not None:
                object.__setattr__(self, name, os.path.abspath(os.path.expanduser(path)))
        if self.bands is not None:
            bands = self.bands.split(",") if isinstance(self.bands, str) else self.bands
            object.__setattr__(self, "bands", tuple(map(str, bands)))
        for name, choices in (("label_format", LABEL_FORMATS), ("unlabelled", UNLABELLED)):
            if getattr(self, name) not in (None, *choices):
                raise UserError(f"{name} is {getattr(self, name)!r}. Choose from: {', '.join(choices)}.")

    @classmethod
    def of(cls, options: DataOptions | Mapping[str, Any] | None) -> DataOptions:
        """Also from the plain data that a config holds."""
        if isinstance(options, DataOptions):
            return options
        names = [field.name for field in fields(cls)]
        if unknown := sorted(set(options or ()) - set(names)):
            raise UserError(f"The data has no option {unknown[0]!r}. Choose from: {', '.join(names)}.")
        return cls(**(options or {}))

    def for_geometry(self, geometry: str | None) -> DataOptions:
        """These options, for the labels that suit weights or results of that geometry."""
        return replace(self, oriented=True) if geometry == "oriented" and self.oriented is None else self

    def to_dict(self) -> dict[str, Any]:
        """The options that are set, for a config."""
        return {name: value for name, value in asdict(self).items() if value is not None}
