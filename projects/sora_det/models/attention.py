"""YOLOv9-TH's attention: Adaptive-SimAM and the transformer block (Barr, CMES 143(1), 2025)."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sora_det.models.layers import Conv

HEAD_WIDTH = 32


class SimAM(nn.Module):
    """Weights each value by how far it stands out from its channel. It has no parameters."""

    def forward(self, x: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        distance = (wide - wide.mean((2, 3), keepdim=True)).square()
        # Not a sum over n - 1: a runtime that lowers an exported graph to float16 holds neither past 65,504.
        variance = distance.mean((2, 3), keepdim=True) * (1 + 1 / max(x.shape[2] * x.shape[3] - 1, 1))
        return x * torch.sigmoid(distance / (4 * (variance + 1e-4)) + 0.5).to(x.dtype)


class AdaptiveSimAM(nn.Module):
    """x plus a 1x1 convolution of SimAM(x)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.simam = SimAM()
        self.mix = Conv(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mix(self.simam(x))


class Encoder(nn.Module):
    """A pre-norm transformer layer on PyTorch's fused attention, whose memory is linear in the tokens."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: Tensor, real: Tensor | None = None) -> Tensor:
        """`tokens`: `(G, T, D)`, in G groups that attend within themselves. `real`: bool `(G, T)`, False on padding."""
        query, key, value = self.qkv(self.attention_norm(tokens)).unflatten(2, (3, -1, HEAD_WIDTH)).unbind(2)
        mixed = F.scaled_dot_product_attention(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            attn_mask=None if real is None else real[:, None, None],
        )
        tokens = tokens + self.project(mixed.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)


class TransformerBlock(nn.Module):
    """Half of the hidden channels pass an encoder: within square windows of side `window`, or globally if None.

    The paper has no windows, but global attention at stride 4 would span 147,456 tokens at 1536 px.
    """

    def __init__(self, in_channels: int, out_channels: int, window: int | None = None) -> None:
        super().__init__()
        width = out_channels // 2 + -(out_channels // 2) % HEAD_WIDTH
        self.enter = Conv(in_channels, 2 * width)
        self.position = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.encoder = Encoder(width)
        self.leave = Conv(2 * width, out_channels)
        self.window = window

    def forward(self, x: Tensor) -> Tensor:
        worked, kept = self.enter(x).chunk(2, 1)
        grid = (worked + self.position(worked)).permute(0, 2, 3, 1)
        return self.leave(torch.cat([self._attend(grid).permute(0, 3, 1, 2), kept], 1))

    def _attend(self, grid: Tensor) -> Tensor:
        """`(B, H, W, D)` to the same shape."""
        batch, height, width, depth = grid.shape
        side = self.window
        if side is None:
            return self.encoder(grid.flatten(1, 2)).reshape(grid.shape)
        rows, columns = (height + side - 1) // side, (width + side - 1) // side

        def windows(maps: Tensor) -> Tensor:
            maps = F.pad(maps, (0, 0, 0, columns * side - width, 0, rows * side - height))
            return maps.reshape(batch, rows, side, columns, side, -1).transpose(2, 3).flatten(0, 2).flatten(1, 2)

        padded = torch.jit.is_tracing() or height % side or width % side  # a trace must hold at every size
        real = windows(torch.ones_like(grid[..., :1]))[..., 0] > 0 if padded else None
        tokens = self.encoder(windows(grid), real).reshape(batch, rows, columns, side, side, depth)
        return tokens.transpose(2, 3).reshape(batch, rows * side, columns * side, depth)[:, :height, :width]
