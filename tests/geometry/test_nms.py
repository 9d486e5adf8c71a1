import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms, box_iou

from sora_det.geometry.nms import nms, overlapping_pairs
from sora_det.models.heads.decode import Candidates, suppress


def clustered(seed, count, offset=0):
    random = np.random.default_rng(seed)
    centres = random.uniform(-20, 600, (count // 8 + 1, 2))[random.integers(count // 8 + 1, size=count)]
    halves = random.lognormal(2.5, 0.3, (count, 2))
    centres = centres + random.normal(0, 3, (count, 2)) + offset
    return np.hstack([centres - halves, centres + halves]).astype(np.float32), random.integers(3, size=count)


@pytest.mark.parametrize("iou", [0, 0.3, 0.7])
def test_the_sweep_finds_the_pairs_that_comparing_all_finds(iou, monkeypatch):
    monkeypatch.setattr("sora_det.geometry.nms._PAIRS_AT_ONCE", 500)
    boxes, labels = clustered(0, 700)
    boxes[:20, 2] = boxes[:20, 0]
    close = box_iou(*[torch.from_numpy(boxes).double()] * 2).numpy() > iou
    expected = np.argwhere(np.triu(close & (labels[:, None] == labels), 1))
    assert sorted(np.column_stack(overlapping_pairs(boxes, labels, iou)).tolist()) == expected.tolist()


@pytest.mark.parametrize(
    ("count", "limit", "offset"), [(0, 5, 0), (1, 5, 0), (300, 999, 8000), (7000, 7000, 0), (7000, 99, 0)]
)
@pytest.mark.parametrize("iou", [0.3, 0.7, 1.0])
def test_nms_equals_torchvisions(count, limit, offset, iou):
    boxes, labels = clustered(count, count, offset)
    expected = batched_nms(
        torch.from_numpy(boxes).double(), -torch.arange(count).double(), torch.from_numpy(labels), iou
    )
    assert nms(boxes, labels, iou, limit).tolist() == expected[:limit].tolist()


def test_a_suppressed_box_suppresses_nothing():
    chain = np.arange(50, dtype=np.float32)[:, None] * [1, 0, 1, 0] + [0, 0, 10, 10]
    assert nms(chain, np.zeros(50, int), 0.7, 50).tolist() == list(range(0, 50, 2))


def test_nms_stops_at_the_limit():
    sizes = []
    kept = nms(*clustered(0, 30_000), 0.7, 100, lambda *a: sizes.append(len(a[0])) or overlapping_pairs(*a))
    assert len(kept) == 100
    assert sum(sizes) < 3000


def test_suppress_sorts_and_drops_low_scores():
    boxes = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 11], [0, 0, 10, 10], [50, 50, 60, 60.0]])
    kept = suppress(Candidates(boxes, torch.tensor([0.5, 0.9, 0.6, 0.1]), torch.tensor([0, 0, 1, 0])), 0.2, 0.7, 9)
    assert kept.boxes.tolist() == [[0, 0, 10, 11], [0, 0, 10, 10]]
    assert kept.labels.tolist() == [0, 1]
