"""Carrying what was learned on some bands over to others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor


def band_mixture(old: Sequence[str], new: Sequence[str]) -> np.ndarray:
    """`(old, new)`: each old band as a mean of new ones.

    A band of the same name stands for itself, so added bands start without effect. For a band that is gone, the new
    bands that have no namesake stand in, or else all of them.
    """
    same = np.equal.outer(np.array(old), np.array(new))
    spare = ~same.any(0) if not same.any(0).all() else np.ones(len(new), bool)
    mixture = np.where(same.any(1, keepdims=True), same, spare)
    return mixture / mixture.sum(1, keepdims=True)


def widen_stems(
    state: Mapping[str, Tensor], expected: Mapping[str, Tensor], old: Sequence[str], new: Sequence[str]
) -> dict[str, Tensor]:
    """`state`, with the kernels that read the `old` bands made to read the `new` ones."""
    if tuple(old) == tuple(new):
        return dict(state)
    mixture = torch.from_numpy(band_mixture(old, new)).float()
    kernels = [name for name, value in expected.items() if value.ndim == 4 and state.get(name, value).ndim == 4]
    stems = [
        name for name in kernels if name in state and (state[name].shape[1], expected[name].shape[1]) == mixture.shape
    ]
    if len(old) == len(new):  # then an inner kernel may have as many inputs, and the first is the stem
        stems = stems[:1]
    return {**state, **{name: torch.einsum("oihw,ij->ojhw", state[name].float(), mixture) for name in stems}}


def per_band(values: Sequence[float], old: Sequence[str], new: Sequence[str]) -> tuple[float, ...]:
    """A mean or deviation for each `new` band: its namesake's, or the average."""
    known = dict(zip(old, values, strict=True))
    return tuple(known.get(band, sum(values) / len(values)) for band in new)
