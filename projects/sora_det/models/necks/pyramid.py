"""Necks. Each takes C2 to C5 and returns the maps that the head reads, described by `out_channels` and `strides`."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from sora_det.models.attention import AdaptiveSimAM, SimAM, TransformerBlock
from sora_det.models.blocks import ELAN, PRepConvBlock
from sora_det.models.layers import SPPELAN, ADown, Conv, upsample
from sora_det.models.own_parts import registered
from sora_det.models.scales import get_scale, node_widths


class Pyramid(nn.Module):
    """The wiring that all our necks share. Its digit gives a node's stride, from 2 (stride 4) to 5 (stride 32).

    S5 pools C5. M4, M3 and O2 go down the pyramid, each joining the enlarged node above to the backbone's map.
    O3, O4 and O5 come back up, each joining the node below, halved by its D, to the node of the way down.

    Args:
        in_channels: widths of C2 to C5.
        widths: each node's output width.
        block: makes a node from its name and input width.
        down: the downsampling layer, and `down_widths` those of D3, D4 and D5; None stops after the way down.
        p2: whether there is a stride-4 level. Without it M3 takes the place of O3.
        skips: Bi-FPN's links, from C3 to O3 and from C4 to O4.
        shallow: SB-FPN's links X3 and X4, from C2 to M3 and from C3 to M4.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        widths: Mapping[str, int],
        block: Callable[[str, int], nn.Module],
        down: Callable[[int, int], nn.Module] | None,
        down_widths: Sequence[int] = (),
        *,
        p2: bool,
        skips: bool = False,
        shallow: bool = False,
    ) -> None:
        super().__init__()
        self.finest = 2 if p2 else 3
        self.skips = skips
        backbone = dict(enumerate(in_channels, 2))
        self.nodes = nn.ModuleDict({"s5": block("s5", backbone[5])})
        self.way_down = {5: "s5", 4: "m4", 3: "m3", **({2: "o2"} if p2 else {})}
        for level in range(4, self.finest - 1, -1):
            name = self.way_down[level]
            joined = widths[self.way_down[level + 1]] + backbone[level]
            if shallow and level > 2:
                self.nodes[f"x{level}"] = Conv(backbone[level - 1], widths[name], 3, 2)
                joined += widths[name]
            self.nodes[name] = block(name, joined)
        outputs = [self.way_down[level] for level in range(self.finest, 6)]
        if down is not None:
            for i, level in enumerate(range(self.finest + 1, 6), 1):
                self.nodes[f"d{level}"] = down(widths[outputs[i - 1]], down_widths[level - 3])
                joined = down_widths[level - 3] + widths[outputs[i]] + (backbone[level] if skips and level < 5 else 0)
                outputs[i] = f"o{level}"
                self.nodes[outputs[i]] = block(outputs[i], joined)
        self.out_channels = tuple(widths[name] for name in outputs)
        self.strides = tuple(2**level for level in range(self.finest, 6))

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor, ...]:
        backbone = dict(enumerate(features, 2))
        maps = {5: self.nodes["s5"](backbone[5])}
        for level in range(4, self.finest - 1, -1):
            parts = [upsample(maps[level + 1]), backbone[level]]
            if f"x{level}" in self.nodes:
                parts.append(self.nodes[f"x{level}"](backbone[level - 1]))
            maps[level] = self.nodes[self.way_down[level]](torch.cat(parts, 1))
        if "d5" in self.nodes:
            for level in range(self.finest + 1, 6):
                parts = [self.nodes[f"d{level}"](maps[level - 1]), maps[level]]
                if self.skips and level < 5:
                    parts.append(backbone[level])
                maps[level] = self.nodes[f"o{level}"](torch.cat(parts, 1))
        return tuple(maps[level] for level in range(self.finest, 6))


class SBFPN(Pyramid):
    """SORA-DET's neck. Turning off `shallow`, then `skips`, then `p2` gives the rows of the paper's Table 4.

    The paper's equations add the maps, and one feeds O5 into M4, a cycle. As its text says, we concatenate,
    and M4 reads S5.

    Args:
        widths: of the outputs at strides 4 to 32; multiples of 4.
        depth: Rep pairs in each block.
    """

    def __init__(
        self,
        in_channels: Sequence[int] = (64, 128, 192, 256),
        widths: Sequence[int] = (96, 128, 192, 256),
        depth: int = 3,
        p2: bool = True,
        skips: bool = True,
        shallow: bool = True,
    ) -> None:
        nodes = node_widths(*widths)

        def block(name: str, joined: int) -> nn.Module:
            return (
                SPPELAN(joined, nodes[name]) if name == "s5" else registered(PRepConvBlock)(joined, nodes[name], depth)
            )

        super().__init__(in_channels, nodes, block, ADown, widths[:3], p2=p2, skips=skips, shallow=shallow)


class YOLOv9Neck(Pyramid):
    """The neck of YOLOv9 and, with all its options on, of YOLOv9-TH.

    Args:
        scale: s, m, c or e.
        p2: adds the stride-4 level.
        attention: what follows each join on the way down: None, simam or adaptive_simam.
        transformers: the nodes with a transformer block, of s5, o2, o3, o4 and o5. It follows the pooling in s5
            and replaces the ELAN elsewhere.
        window: the side of the attention windows below stride 32.
        bottom_up: False stops after the way down, as PGI does.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        scale: str = "s",
        p2: bool = False,
        attention: str | None = None,
        transformers: Collection[str] = (),
        window: int = 8,
        bottom_up: bool = True,
    ) -> None:
        sizes = get_scale(scale)
        if attention not in (None, "simam", "adaptive_simam"):
            raise ValueError(f"attention is {attention!r}; choose None, simam or adaptive_simam")
        allowed = ["s5", *(["o2", "o3"] if p2 else []), "o4", "o5"]
        if not set(transformers) <= set(allowed):
            raise ValueError(f"transformers is {transformers!r}; choose among {', '.join(allowed)}")

        def block(name: str, joined: int) -> nn.Module:
            width = sizes.nodes[name]
            layers: list[nn.Module] = []
            if attention and name in ("m4", "m3", "o2"):
                layers.append(SimAM() if attention == "simam" else AdaptiveSimAM(joined))
            if name == "s5":
                layers.append(SPPELAN(joined, width))
                joined = width
            if name in transformers:
                layers.append(TransformerBlock(joined, width, None if name.endswith("5") else window))
            elif name != "s5":
                layers.append(ELAN(joined, width, sizes.last_hidden if name == "o5" and not p2 else width, sizes.depth))
            # Named by kind, so that a block keeps its name in the weights whatever stands beside it.
            return nn.Sequential(OrderedDict((type(layer).__name__.lower(), layer) for layer in layers))

        super().__init__(in_channels, sizes.nodes, block, sizes.down if bottom_up else None, sizes.downs, p2=p2)
