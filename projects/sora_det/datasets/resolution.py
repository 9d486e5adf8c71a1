"""The ground sampling distance of training images whose labels do not state it, from their georeferences."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from sora_det.datasets.annotations import Split
from sora_det.media.pixels import describe

RASTER_SUFFIXES = (".tif", ".tiff", ".vrt", ".jp2")
_SAMPLED_FILES = 64


def with_raster_gsds(split: Split) -> Split:
    """If a sample of the rasters agrees, so does the rest, and a large set is not opened file by file."""
    gsds = np.full(len(split), np.nan) if split.gsds is None else split.gsds.copy()
    rasters = [i for i in np.flatnonzero(np.isnan(gsds)).tolist() if split.paths[i].lower().endswith(RASTER_SUFFIXES)]
    if not rasters:
        return split

    def read(indices: list[int]) -> np.ndarray:
        sources = (describe(split.paths[index]) for index in indices)
        return np.array([(source.georeference and source.gsd) or np.nan for source in sources])

    sample = read(rasters[:: -(-len(rasters) // _SAMPLED_FILES)])
    alike = np.allclose(sample, sample[0], rtol=0.01, atol=0, equal_nan=True)
    gsds[rasters] = sample[0] if alike else read(rasters)
    return split if np.isnan(gsds).all() else replace(split, gsds=gsds)
