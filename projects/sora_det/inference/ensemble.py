"""What the members of an ensemble must share, and what follows from their descriptions. One network is the least."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sora_det.common.errors import UserError
from sora_det.datasets.annotations import class_places
from sora_det.weights.spec import ModelSpec

DEFAULT_CONF = 0.25


def check_members(specs: Sequence[ModelSpec]) -> None:
    """Raise unless all members take the same input and find the same kind of object."""
    for name, values in (
        ("bands", {", ".join(spec.preprocessing.bands) for spec in specs}),
        ("geometry", {spec.geometry for spec in specs}),
    ):
        if len(values) > 1:
            raise UserError(f"weights: they differ in {name} ({'; '.join(sorted(values))}). Run them one at a time.")


def stored_thresholds(specs: Sequence[ModelSpec], classes: tuple[str, ...]) -> np.ndarray:
    """`(C,)`: each class's mean threshold over the members that know it. One that stores none has `DEFAULT_CONF`."""
    places = np.concatenate([class_places(spec.classes, classes) for spec in specs])
    values = np.concatenate([spec.thresholds or (DEFAULT_CONF,) * len(spec.classes) for spec in specs])
    return np.bincount(places, values, len(classes)) / np.bincount(places, minlength=len(classes)).clip(min=1)


def relative_zoom(member: ModelSpec, lead: ModelSpec) -> float:
    """How much larger than `lead` a member was trained to see the same object."""
    own, other = member.preprocessing.scale, lead.preprocessing.scale
    if own and other and not (own.frames and other.frames):
        return other.gsd / own.gsd if own.gsd and other.gsd else own.zoom / other.zoom
    return member.preprocessing.size / lead.preprocessing.size
