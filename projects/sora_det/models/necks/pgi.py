"""YOLOv9's programmable gradient information: a side branch with its own head, for training only."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from sora_det.models.backbones.gelan import Composite, yolov9_stages
from sora_det.models.necks.pyramid import YOLOv9Neck
from sora_det.models.scales import get_scale


class PGI(nn.Module):
    """Makes three maps, at strides 8 to 32, from the images and the backbone's output.

    At scales s and e it is a second way down the neck; at m and c, a second backbone fed by the main one.
    """

    strides = (8, 16, 32)

    def __init__(self, in_channels: Sequence[int], scale: str = "s", deep_block: str = "elan", bands: int = 3) -> None:
        super().__init__()
        sizes = get_scale(scale)
        self.neck = YOLOv9Neck(in_channels, scale, bottom_up=False) if scale in ("s", "e") else None
        if self.neck is not None:
            self.out_channels = self.neck.out_channels
        else:
            self.composite = Composite(in_channels[1:], [width for width, _, _ in sizes.stages[1:]])
            self.stages = yolov9_stages(sizes, deep_block, bands)
            self.out_channels = tuple(out for _, out, _ in sizes.stages[1:])

    def forward(self, images: Tensor, features: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.neck is not None:
            return self.neck([features[0], *features[-3:]])
        return self.stages(images, self.composite(features[-3:]))[2:]
