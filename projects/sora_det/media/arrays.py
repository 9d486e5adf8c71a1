"""An image that is already in memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sora_det.common.errors import UserError
from sora_det.media.bands import ALPHA, RGB, Bands, is_alpha, name_bands
from sora_det.media.radiometry import ValueRange, sample_values
from sora_det.media.reader import Masked, PixelReader


class ArrayReader(PixelReader):
    """An array's windows, as copies: its owner may refill it while they wait their turn.

    An array with as many bands as are wanted is taken to hold those. Any other is grey or RGB, with alpha or infrared.
    """

    small = _only_whole = False

    def __init__(self, pixels: np.ndarray, bands: Sequence[str] = RGB, value_range: ValueRange | None = None) -> None:
        count = pixels.shape[2] if pixels.ndim == 3 else 1
        if pixels.ndim not in (2, 3) or count > max(4, len(bands)) or not pixels.size or pixels.dtype.kind not in "uif":
            forms = "(H, W), (H, W, 3) in RGB order or (H, W, 4)"
            forms = forms if tuple(bands) == RGB else f"(H, W, {len(bands)}), with the bands {', '.join(bands)}"
            raise UserError(
                f"An array of shape {pixels.shape} and type {pixels.dtype} is not an image. Give numbers as {forms}, "
                "and several images as a list."
            )
        self._pixels = np.atleast_3d(pixels)
        names = tuple(bands)
        if count != len(bands):
            has_alpha = count in (2, 4) and is_alpha(sample_values(self._pixels[..., -1:]))
            names = name_bands([None] * count, [*[None] * (count - 1), ALPHA if has_alpha else None])
        super().__init__("An array", (pixels.shape[0], pixels.shape[1]), names, pixels.dtype, bands, value_range)

    def with_bands(self, bands: Bands) -> ArrayReader:
        return ArrayReader(self._pixels, [str(band) for band in bands], self._asked_range)

    def samples(self, count: int) -> np.ndarray:
        valid = self._pixels[..., -1] > 0 if self._names[-1] == ALPHA else None
        return sample_values(self._pixels, valid, count)[:, self._places]

    def _read_whole(self) -> Masked:
        return self._read_part(0, 0, *self._file_shape)

    def _read_part(self, top: int, left: int, height: int, width: int) -> Masked:
        part = self._pixels[top : top + height, left : left + width]
        whole = self._places == [*range(part.shape[2])]
        return self._to_uint8(part.copy() if whole else part.take(self._places, axis=2)), None

    def _camera_gsd(self) -> None:
        return None
