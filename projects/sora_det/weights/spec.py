"""The description that travels inside every weights file and checkpoint."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_RASTER_SIDE, MAX_SIZE

FORMAT_VERSION = 1
SPEC_KEY = "sora_det"
"""The name under which a file's metadata holds the description."""
BUNDLED = Path(__file__).parent / "sora_det_visdrone.safetensors"

Size = Annotated[int, msgspec.Meta(ge=32, le=MAX_SIZE)]


def weights_path(name: str | os.PathLike[str] | None) -> Path:
    """The file that a user means. None and "bundled" are the bundled weights."""
    return BUNDLED if name is None or name == "bundled" else Path(name).expanduser()


class Preprocessing(msgspec.Struct, frozen=True):
    """How an image becomes the network's input: long side resized to `size`, padded right and below.

    `source_size` is the long side of the images that `size` was chosen for, if objects at their full resolution are
    larger than any that training showed. Automatic tiles are then shrunk as those images were.
    """

    size: Size = 640
    resize: Literal["area"] = "area"
    pad_value: Literal[114] = 114
    pad_multiple: Literal[32] = 32
    channels: Literal["RGB"] = "RGB"
    divisor: Literal[255] = 255
    source_size: Annotated[int, msgspec.Meta(ge=32, le=MAX_RASTER_SIDE)] | None = None


class ModelSpec(msgspec.Struct, frozen=True):
    """All that is needed, besides the tensors, to run a detector.

    Attributes:
        architecture: plain data for `sora_det.models.build.build_network`.
        nms_iou: the overlap above which class-wise NMS drops a box.
        max_detections: boxes kept per image.
        held_out: the name and fingerprint of the split that training validated on.
    """

    architecture: dict[str, Any]
    classes: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    preprocessing: Preprocessing = Preprocessing()
    nms_iou: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.7
    max_detections: Annotated[int, msgspec.Meta(ge=1)] = 500
    held_out: tuple[str, str] | None = None
    format_version: int = FORMAT_VERSION

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_json(cls, text: str, source: str | Path) -> ModelSpec:
        """Parse and validate the description stored in the file `source`."""
        try:
            version = msgspec.json.decode(text, type=_Versioned).format_version
            if version > FORMAT_VERSION:
                raise UserError(
                    f"{source}: has format version {version}, and this SORA-DET reads up to {FORMAT_VERSION}. "
                    "Upgrade SORA-DET."
                )
            return msgspec.json.decode(text, type=cls)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise UserError(f"{source}: its model description is damaged ({error}). Copy the file again.") from error


class _Versioned(msgspec.Struct):
    format_version: int
