"""YOLOv9-TH's second opinion on classes: a ResNet-18 that sees one object at a time, and its file."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import cv2
import msgspec
import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from torchvision.models import resnet18

from sora_det.common.errors import UserError
from sora_det.common.files import write_file
from sora_det.geometry.resize import PAD_VALUE, resize
from sora_det.weights.files import check_fit, read_safetensors

CROP_SIZE = 64
CONTEXT = 1.5
"""A crop's sides over its box's. A few pixels say little without the road or rider around them."""

_KEY = "sora_det_classifier"
_USE_OURS = "Give a file that `sora-det train-classifier` wrote."


class ClassifierSpec(msgspec.Struct, frozen=True):
    """`mix` is the classifier's share in a detection's score."""

    classes: Annotated[tuple[str, ...], msgspec.Meta(min_length=2)]
    mix: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.5


class CropClassifier(nn.Module):
    """uint8 or float `(N, 64, 64, 3)` crops, RGB from 0 to 255, to `(N, C)` logits."""

    def __init__(self, spec: ClassifierSpec) -> None:
        super().__init__()
        self.spec = spec
        self.resnet = resnet18(num_classes=len(spec.classes))

    def forward(self, crops: Tensor) -> Tensor:
        # About ImageNet's mean and spread, which pretrained weights expect.
        return self.resnet(((crops.permute(0, 3, 1, 2).float() - 114) / 58).to(self.resnet.fc.weight.dtype))

    def start_from(self, path: str | Path) -> None:
        """Take all but the last layer from one of our classifiers, or a ResNet-18 under torchvision's names."""
        state = {name.removeprefix("resnet."): value for name, value in _read(Path(path))[0].items()}
        expected = self.resnet.state_dict()
        state |= {name: value for name, value in expected.items() if name.startswith("fc.") or "num_batches" in name}
        check_fit(Path(path), state, expected)
        self.resnet.load_state_dict(state)

    def save(self, path: str | Path) -> None:
        tensors = {name: value.cpu().contiguous() for name, value in self.state_dict().items()}
        write_file(path, safetensors.torch.save(tensors, {_KEY: msgspec.json.encode(self.spec).decode()}), durable=True)


def load_classifier(path: str | Path) -> CropClassifier:
    """In eval mode, on the CPU."""
    path = Path(path).expanduser()
    state, metadata = _read(path)
    if _KEY not in metadata:
        raise UserError(f"{path}: is not a crop classifier. {_USE_OURS}")
    try:
        spec = msgspec.json.decode(metadata[_KEY], type=ClassifierSpec)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{path}: its description is damaged ({error}). {_USE_OURS}") from error
    with torch.device("meta"):
        classifier = CropClassifier(spec)
    expected = classifier.state_dict()
    check_fit(path, state, expected)
    classifier.load_state_dict({name: state[name].to(like.dtype) for name, like in expected.items()}, assign=True)
    return classifier.eval()


def cut_crops(image: np.ndarray, boxes: np.ndarray, margin: int = 0) -> np.ndarray:
    """uint8 `(N, S, S, 3)`: each box and its surroundings, stretched to a square, with `margin` more on each side."""
    side = CROP_SIZE + 2 * margin
    centres, reach = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]) * CONTEXT / 2 * side / CROP_SIZE
    size = np.array(image.shape[1::-1])
    low = np.minimum(np.rint(centres - reach).astype(int), size - 1)
    high = np.maximum(np.rint(centres + reach).astype(int), np.maximum(low, 0) + 1)
    crops = np.empty((len(boxes), side, side, 3), np.uint8)
    for crop, (left, top), (right, bottom) in zip(crops, low.tolist(), high.tolist(), strict=True):
        missing = (max(beyond, 0) for beyond in (-top, bottom - image.shape[0], -left, right - image.shape[1]))
        part = image[max(top, 0) : bottom, max(left, 0) : right]
        crop[:] = resize(cv2.copyMakeBorder(part, *missing, cv2.BORDER_CONSTANT, value=(PAD_VALUE,) * 3), (side, side))  # type: ignore[call-overload]
    return crops


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    if not path.is_file():
        raise UserError(f"{path}: no such file. Check the path.")
    try:
        return read_safetensors(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{path}: is damaged or is not a safetensors file ({error}). {_USE_OURS}") from error
