import numpy as np
import pytest

from sora_det.geometry.kinds import GEOMETRIES


def scattered(seed, count=200):
    random = np.random.default_rng(seed)
    centres, halves = random.uniform(-10, 110, (count, 2)), random.uniform(5, 9, (count, 1))
    return np.hstack([centres - halves, centres + halves]), random.integers(2, size=count)


@pytest.mark.parametrize("name", ["box", "point"])
@pytest.mark.parametrize("seed", range(3))
def test_nms_equals_the_plain_greedy_loop_and_ignores_shifts_zooms_and_mirrors(name, seed):
    kind, (rows, labels), kept = GEOMETRIES[name], scattered(seed), []
    for index, row in enumerate(rows):
        if not ((kind.overlap(rows[kept], row) > 0.4) & (labels[kept] == labels[index])).any():
            kept.append(index)
    assert len(kept) < len(rows)
    for moved in (rows, kind.shift(rows, 1e6, -30), kind.scale(rows, 3, 3), kind.mirror(rows, 100)):
        assert kind.nms(moved, labels, 0.4).tolist() == kept


def test_points_overlap_by_distance_in_any_direction():
    box = np.array([0, 0, 10, 10.0])
    others = box + np.tile([[0, 0], [5, 0], [3, 4], [0, -12]], 2)
    assert GEOMETRIES["point"].overlap(box, others).tolist() == [1, 0.5, 0.5, 0]
