"""From a VisDrone file to the gradient, through the fast path's cache, mosaic, flip and crop."""

import numpy as np
import pytest
import torch

from helpers.training_cases import narrow_network
from sora_det.datasets.training import Draw
from sora_det.engine.data import AerialTrainingSet, collate
from sora_det.media.images import write_jpeg
from sora_det.models.detectors.one_stage import head_loss
from sora_det.models.heads.dfl import Predictions


@pytest.mark.parametrize("row", ["200,40,160,200,0,0,0,0", "200,40,160,200,0,11,0,0"], ids=["region", "others"])
def test_no_anchor_on_ignored_pixels_learns_background(tmp_path, row):
    image = np.zeros((300, 400, 3), np.uint8)
    image[40:240, 200:360, 1] = 255
    for split in ("train", "val"):
        folder = tmp_path / f"VisDrone2019-DET-{split}"
        write_jpeg(folder / "images" / f"{split}.jpg", image)
        (folder / "annotations").mkdir()
        (folder / "annotations" / f"{split}.txt").write_text(f"20,20,60,60,1,4,0,0\n{row}\n")
    samples = AerialTrainingSet(str(tmp_path), 128, augmentation={"hsv": (0, 0, 0)})
    batch = collate([samples[Draw(epoch, 0)] for epoch in range(8)])

    network = narrow_network(classes=10)
    predictions = Predictions(*(each.detach() for each in network(batch.images)))
    predictions.class_logits.requires_grad_()
    [targets] = network.make_targets(batch.ground_truths, (128, 128))
    head_loss(predictions, targets, network.assigner, network.criterion)["loss_cls"].backward()

    learns = predictions.class_logits.grad.abs().sum(2) > 0
    x, y = predictions.anchors[:, :2].long().T
    green = (batch.images[:, 1:2] > 200).float()
    inside, outside = (
        torch.max_pool2d(other, side, 1, side // 2)[:, 0, y, x] == 0 for other, side in ((1 - green, 3), (green, 15))
    )
    assert inside.sum() > 500 and not learns[inside].any()
    assert learns[outside].float().mean() > 0.99
