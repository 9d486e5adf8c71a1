"""The widths and depths of YOLOv9 and YOLOv9-TH at each scale."""

from __future__ import annotations

from dataclasses import dataclass, replace

from sora_det.models.layers import AConv, ADown


@dataclass(frozen=True)
class ModelScale:
    """Attributes:

    down: the downsampling layer.
    depth: bottlenecks in each RepNCSP.
    stem: widths of the two strided convolutions.
    stages: for C2 to C5, the width after downsampling (for C2, the stem's), of the output, and inside the block.
    first_depth: the depth of C2's block.
    chains: the hidden widths of C4 and C5 when they are HG blocks.
    nodes: output widths of the neck's nodes. O2 and O3 exist with a stride-4 level.
    downs: widths of the downsampling layers that feed O3, O4 and O5.
    last_hidden: the width inside O5 without a stride-4 level.
    two_backbones: whether a second backbone, fed by the first, stays at inference.
    """

    down: type[AConv] | type[ADown]
    depth: int
    stem: tuple[int, int]
    stages: tuple[tuple[int, int, int], ...]
    first_depth: int
    chains: tuple[int, int]
    nodes: dict[str, int]
    downs: tuple[int, int, int]
    last_hidden: int
    two_backbones: bool = False


def node_widths(o2: int, o3: int, o4: int, o5: int) -> dict[str, int]:
    """Every node of a neck is as wide as the output at its stride."""
    return {"o2": o2, "m3": o3, "o3": o3, "m4": o4, "o4": o4, "s5": o5, "o5": o5}


_C = ModelScale(
    down=ADown,
    depth=1,
    stem=(64, 128),
    stages=((128, 256, 128), (256, 512, 256), (512, 512, 512), (512, 512, 512)),
    first_depth=1,
    chains=(256, 256),
    nodes=node_widths(128, 256, 512, 512),
    downs=(128, 256, 512),
    last_hidden=512,
)

SCALES = {
    "s": ModelScale(
        down=AConv,
        depth=3,
        stem=(32, 64),
        stages=((64, 64, 64), (128, 128, 128), (192, 192, 192), (256, 256, 256)),
        first_depth=0,
        chains=(96, 128),
        nodes=node_widths(64, 128, 192, 256),
        downs=(64, 96, 128),
        last_hidden=256,
    ),
    "m": ModelScale(
        down=AConv,
        depth=1,
        stem=(32, 64),
        stages=((64, 128, 128), (240, 240, 240), (360, 360, 360), (480, 480, 480)),
        first_depth=1,
        chains=(180, 240),
        nodes=node_widths(128, 240, 360, 480),
        downs=(128, 184, 240),
        last_hidden=480,
    ),
    "c": _C,
    "e": replace(
        _C,
        depth=2,
        stages=((128, 256, 128), (256, 512, 256), (512, 1024, 512), (1024, 1024, 512)),
        first_depth=2,
        chains=(176, 176),
        last_hidden=1024,
        two_backbones=True,
    ),
}


def get_scale(name: str) -> ModelScale:
    if name not in SCALES:
        raise ValueError(f"scale is {name!r}; choose one of {', '.join(SCALES)}")
    return SCALES[name]
