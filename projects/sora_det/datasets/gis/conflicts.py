"""What else lies in a GIS project's folder: copies of layers, outlines, and rasters of heights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import shapely
from scipy.spatial import KDTree

from sora_det.common.errors import UserError
from sora_det.datasets.gis.scene import Scene

_SAME_PIXELS = 0.5
_OBJECTS_IN_AN_OUTLINE = 10


def repeated(scene: Scene, owners: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """bool `(N,)`: the features that an earlier layer has too. `owners` are their layers' places in `names`."""
    pairs = KDTree(scene.boxes).query_pairs(_SAME_PIXELS, p=np.inf, output_type="ndarray")
    pairs = pairs[owners[pairs[:, 0]] != owners[pairs[:, 1]]]
    agree = scene.labels[pairs[:, 0]] == scene.labels[pairs[:, 1]]
    for two, count in zip(*np.unique(owners[pairs[~agree]], axis=0, return_counts=True), strict=True):
        if 2 * count > np.bincount(owners)[two].min():
            raise UserError(
                f"{names[two[0]]} and {names[two[1]]}: give the same objects different classes. Name the right one "
                "with --labels, or move the other away."
            )
    return np.isin(np.arange(len(owners)), pairs[agree, 1])


def refuse_outline(scene: Scene, own: np.ndarray, name: str) -> None:
    """Raise if a layer's polygons, the rows `own`, are drawn around the objects of other layers."""
    others = shapely.STRtree(shapely.points(scene.centres[~own]))
    if others.query(scene.shapes[own], "intersects").shape[1] > _OBJECTS_IN_AN_OUTLINE * own.sum():
        raise UserError(
            f"{name}: is drawn around the objects of other layers. If it is the labelled ground, give it with --area; "
            "if it is a class, give it a field called class; else name the labels with --labels."
        )


def derived(singles: Sequence[Scene], others: Sequence[Scene]) -> set[str]:
    """The paths of the rasters of one band, such as heights or an index, that lie on a raster of several."""
    if not (singles and others):
        return set()
    crs = others[0].georeference.crs
    ground = shapely.STRtree([scene.on_ground(scene.whole, crs) for scene in others])
    return {s.path for s in singles if len(ground.query(s.on_ground(s.whole, crs).centroid, "intersects"))}
