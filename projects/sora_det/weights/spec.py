"""The description that travels inside every weights file and checkpoint."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from sora_det.common.errors import UserError
from sora_det.common.limits import MAX_RASTER_SIDE, MAX_SIZE
from sora_det.geometry.training_scale import Positive, Scale
from sora_det.media.bands import RGB
from sora_det.weights.quantisation import Quantisation
from sora_det.weights.skipping import Skipping
from sora_det.weights.zoo import DEFAULT, ZOO, zoo_file

FORMAT_VERSION = 2
SPEC_KEY = "sora_det"
"""The name under which a file's metadata holds the description."""
BUNDLED = zoo_file(DEFAULT)

MAX_INPUT_BANDS = 16

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Size = Annotated[int, msgspec.Meta(ge=32, le=MAX_SIZE)]


def weights_path(name: str | os.PathLike[str] | None) -> Path:
    """The file that a user means. None and "bundled" are the default weights.

    A name of the zoo gives way to a file or an exported model of that name, but not to any other folder.
    """
    if name is None or name == "bundled":
        return BUNDLED
    path = Path(name).expanduser()
    if os.fspath(name) in ZOO and not (path.is_file() or (path / "model.xml").is_file()):
        return zoo_file(path.name)
    return path


class Preprocessing(msgspec.Struct, frozen=True):
    """How an image becomes the network's input: resized, padded right and below, and divided by 255.

    Attributes:
        size: the long side at which a typical training image is seen.
        source_size: in format version 1, the long side of the images that `size` was chosen for.
        scale: None in format version 1.
        bands: the input's bands, in order.
        value_range: the source values that training mapped to 0 and 255; None if each source is stretched alone.
        mean, std: what the network standardises each band with, after the division; None for no change.
    """

    size: Size = 640
    resize: Literal["area"] = "area"
    pad_value: Literal[114] = 114
    pad_multiple: Literal[32] = 32
    channels: Literal["RGB"] = "RGB"
    divisor: Literal[255] = 255
    source_size: Annotated[int, msgspec.Meta(ge=32, le=MAX_RASTER_SIDE)] | None = None
    scale: Scale | None = None
    bands: Annotated[tuple[str, ...], msgspec.Meta(min_length=1, max_length=MAX_INPUT_BANDS)] = RGB
    value_range: tuple[float, float] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[Positive, ...] | None = None

    def __post_init__(self) -> None:
        if (self.mean, self.std) != (None, None) and not len(self.mean or ()) == len(self.std or ()) == len(self.bands):
            raise ValueError("mean and std need one value for each band")


class ModelSpec(msgspec.Struct, frozen=True):
    """All that is needed, besides the tensors, to run a detector.

    Attributes:
        architecture: plain data for `sora_det.models.build.build_network`.
        nms_iou: the overlap above which class-wise NMS drops a box.
        max_detections: boxes kept per image.
        held_out: the name and fingerprint of the split that training validated on.
        trained_on: a packed fingerprint of each image that training saw.
        thresholds: each class's score threshold, chosen on validation.
        geometry: what an object is. A point is the centre of the network's box.
        count_calibration: for each class, what `count_interval` needs; None for one with too few validation objects.
        int8, skipping: what `sora-det calibrate` found of each shortcut; None if it has not tried it.
    """

    architecture: dict[str, Any]
    classes: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    preprocessing: Preprocessing = Preprocessing()
    nms_iou: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.7
    max_detections: Annotated[int, msgspec.Meta(ge=1)] = 500
    held_out: tuple[str, str] | None = None
    format_version: int = FORMAT_VERSION
    trained_on: str | None = None
    thresholds: tuple[Share, ...] | None = None
    geometry: Literal["box", "point", "oriented"] = "box"
    count_calibration: tuple[tuple[Positive, Positive, Positive] | None, ...] | None = None
    int8: Quantisation | None = None
    skipping: Skipping | None = None

    def __post_init__(self) -> None:
        for name in ("thresholds", "count_calibration"):
            if getattr(self, name) is not None and len(getattr(self, name)) != len(self.classes):
                raise ValueError(f"{name} must have one entry for each class")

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
