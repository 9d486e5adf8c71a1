"""The class of each feature of a layer: from a field, or from the layer's name."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_NAME_LETTERS
from sora_det.common.names import normalise_name
from sora_det.datasets.gis.layers import VectorLayer

_EVIDENT = (
    ("label", "class", "classname", "class_name", "category"),
    ("species", "type", "kind"),
    ("class_id", "label_id", "category_id"),
)


def class_field(layers: Sequence[VectorLayer], asked: str | None) -> str | None:
    """The field that holds the class, in lower case; None if there is no evident one."""
    filled = {name.lower() for layer in layers for name in layer.fields if any(_texts(layer, name.lower()))}
    if asked is not None:
        if asked.lower() not in filled:
            raise UserError(
                f"{layers[0].path}: has no values in a field {asked!r}. Give --label-field one of: "
                f"{', '.join(sorted(filled)) or 'its fields, once they are filled'}."
            )
        return asked.lower()
    for names in _EVIDENT:
        fields = [name for name in names if name in filled]
        for layer in layers if len(fields) > 1 else ():
            columns = [_texts(layer, name) for name in fields]
            if len(set(zip(*columns, strict=True))) > min(len(set(column)) for column in columns):
                raise UserError(
                    f"{layer.path}: any of {', '.join(fields)} may hold the class. Choose with --label-field."
                )
        if fields:
            return fields[0]
    return None


def class_names(layer: VectorLayer, field: str | None, default: str) -> list[str | None]:
    """None for a feature that was left without a class, in a layer of several."""
    if field is None or not any(names := _texts(layer, field)):
        return [default] * len(layer.geometries)
    distinct = {normalise_name(name): name for name in names if name}
    if max(map(len, distinct)) > MAX_NAME_LETTERS:
        raise UserError(f"{layer.path}: the field {field} holds text too long for a class. Choose with --label-field.")
    only = next(iter(distinct.values())) if len(distinct) == 1 else None
    return [name or only for name in names]


def _texts(layer: VectorLayer, field: str) -> list[str | None]:
    column = next((values for name, values in layer.fields.items() if name.lower() == field), None)
    return [None] * len(layer.geometries) if column is None else [_text(value) for value in column.tolist()]


def _text(value: Any) -> str | None:
    if isinstance(value, float):  # as a field of whole numbers is read once it has a null
        value = None if math.isnan(value) else int(value) if value.is_integer() else value
    return None if value is None else str(value).strip() or None
