"""Weights files and checkpoints: reading either, and writing weights. Nothing in them is unpickled or run."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sora_det.common.errors import UserError
from sora_det.common.files import write_file
from sora_det.common.limits import MAX_CLASSES, MAX_INFLATION, MAX_TENSORS, MAX_WEIGHTS_BYTES, in_units
from sora_det.common.reading import open_file
from sora_det.models.build import build_network
from sora_det.models.detectors.network import Network
from sora_det.weights.quantisation import INT8_PREFIX
from sora_det.weights.skipping import GATE_PREFIX
from sora_det.weights.spec import SPEC_KEY, ModelSpec, weights_path
from sora_det.weights.zoo import ZOO

NETWORK_PREFIX = "network."
"""What a checkpoint puts before the names in a weights file."""
SHORTCUTS = {"int8": INT8_PREFIX, "skipping": GATE_PREFIX}
"""Each shortcut's field of `ModelSpec`, and what begins the names of its tensors."""

_NUMBER_TYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)
_USE_OURS = "Give the best.safetensors, last.safetensors or last.pth that `sora-det train` wrote."


@dataclass(frozen=True, eq=False)
class Weights:
    """An unfused network's tensors, its description, and the file that they came from.

    Attributes:
        extras: the tensors of the `SHORTCUTS`, under their names in the file. They hold for this very `state`, so
            nothing that trains takes them over.
    """

    spec: ModelSpec
    state: Mapping[str, Tensor]
    path: Path
    extras: Mapping[str, Tensor] = field(default_factory=dict)

    def without(self, *shortcuts: str) -> Weights:
        """These weights as they were before the named `SHORTCUTS` were calibrated."""
        prefixes = tuple(SHORTCUTS[name] for name in shortcuts)
        extras = {name: value for name, value in self.extras.items() if not name.startswith(prefixes)}
        return replace(self, spec=msgspec.structs.replace(self.spec, **dict.fromkeys(shortcuts)), extras=extras)

    def build(self) -> Network:
        """The network, unfused, in float32 on the CPU."""
        try:
            # On the meta device nothing is initialised, or allocated before the sizes are checked against the file.
            with torch.device("meta"), _AtMostTensors(4 * len(self.state) + 2000):
                network = build_network(self.spec.architecture, len(self.spec.classes), self.spec.preprocessing)
        except (
            TypeError,
            ValueError,
            LookupError,
            RuntimeError,
            ArithmeticError,
            AttributeError,
            MemoryError,
        ) as error:
            raise UserError(f"{self.path}: its architecture cannot be built ({error}). {_USE_OURS}") from error
        expected = network.state_dict()
        check_fit(self.path, self.state, expected)
        state = {name: self.state[name].to(like.dtype, copy=True) for name, like in expected.items()}
        network.load_state_dict(state, assign=True)
        return network.eval()


def load_weights(path: str | Path | None = None) -> Weights:
    """Read a weights file, or the averaged weights in a checkpoint; by default the bundled ones."""
    path = weights_path(path)
    if not path.is_file():
        raise UserError(f"{path}: no such weights file. {_USE_OURS} The zoo has {', '.join(ZOO)}.")
    if is_archive(path) or path.suffix.lower() in (".pt", ".pth"):
        checkpoint = load_checkpoint(path)
        description = checkpoint["meta"][SPEC_KEY]
        state = {name.removeprefix(NETWORK_PREFIX): value for name, value in checkpoint["state_dict"].items()}
    else:
        try:
            state, notes = read_safetensors(path)
        except (safetensors.SafetensorError, OSError, RuntimeError, ValueError) as error:
            raise UserError(f"{path}: is damaged or is not a weights file ({error}). {_USE_OURS}") from error
        description = notes.get(SPEC_KEY)
        if description is None:
            raise UserError(f"{path}: holds tensors but no SORA-DET model description. {_USE_OURS}")
    spec = ModelSpec.from_json(description, path)
    if len(spec.classes) > MAX_CLASSES:
        raise UserError(f"{path}: has too many classes: the limit is {MAX_CLASSES:,}. {_USE_OURS}")
    extras = {name: state.pop(name) for name in list(state) if is_extra(name)}
    # A description that was copied to other tensors, as in fine-tuning, says nothing of their shortcuts.
    absent = [name for name, prefix in SHORTCUTS.items() if not any(each.startswith(prefix) for each in extras)]
    return Weights(spec, state, path, extras).without(*absent)


def is_extra(name: str) -> bool:
    """Whether a tensor of a weights file is a shortcut's, and not the network's."""
    return name.startswith(tuple(SHORTCUTS.values()))


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata."""
    check_file(path)
    with safetensors.safe_open(path, "pt") as file:
        _check_count(path, len(names := file.keys()))
        return {name: file.get_tensor(name) for name in names}, file.metadata() or {}


def is_archive(path: str | Path) -> bool:
    """As PyTorch tells. A zip's closing record, which Python looks for, can occur by chance among a file's numbers."""
    with open_file(path) as file:
        return file.read(4) == b"PK\x03\x04"


def check_file(path: str | Path) -> None:
    """Refuse a file that is past the limits, or that unpacks to be."""
    open_file(path, MAX_WEIGHTS_BYTES).close()
    if is_archive(path):
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > min(MAX_WEIGHTS_BYTES, MAX_INFLATION * Path(path).stat().st_size):
            raise UserError(
                f"{path}: unpacks to over {MAX_INFLATION} times its size or {in_units(MAX_WEIGHTS_BYTES)}, which "
                "no file of PyTorch's does. If it is an archive, unpack it and give the weights inside."
            )


def check_state(path: str | Path, state: Mapping[str, Tensor]) -> None:
    """A tensor can repeat one stored number any number of times, so the file's size does not bound it."""
    _check_count(path, len(state))
    if sum(value.numel() * value.element_size() for value in state.values()) > MAX_WEIGHTS_BYTES:
        raise UserError(
            f"{path}: its tensors take over {in_units(MAX_WEIGHTS_BYTES)}. Check that it is the right file."
        )


def is_plain(value: Any) -> bool:
    """Whether it is a dense tensor of real numbers."""
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and not value.is_meta
        and value.dtype in _NUMBER_TYPES
    )


def load_checkpoint(path: str | Path) -> dict[str, Any]:
    """Read one of our checkpoints whole, allowing only tensors and plain data."""
    try:
        check_file(path)
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except UserError:
        raise
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path}: is not tensors and plain data, and loading anything else could run code. {_USE_OURS}"
        ) from error
    except Exception as error:  # a damaged archive raises nearly any kind
        raise UserError(f"{path}: is damaged or is not a checkpoint ({type(error).__name__}). {_USE_OURS}") from error
    meta = checkpoint.get("meta") if isinstance(checkpoint, dict) else None
    state = checkpoint.get("state_dict") if isinstance(meta, dict) and isinstance(meta.get(SPEC_KEY), str) else None
    if not (
        isinstance(state, dict) and all(isinstance(name, str) and is_plain(value) for name, value in state.items())
    ):
        raise UserError(f"{path}: is not a SORA-DET checkpoint. {_USE_OURS}")
    check_state(path, state)
    return checkpoint


def save_weights(path: str | Path, spec: ModelSpec, state: Mapping[str, Tensor]) -> None:
    tensors = {name: value.detach().cpu().contiguous() for name, value in state.items()}
    write_file(path, safetensors.torch.save(tensors, {SPEC_KEY: spec.to_json()}), durable=True)


def check_fit(path: Path, state: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """Raise unless `state` has exactly the expected names and shapes, and finite values."""
    faults = [f"{name} is missing" for name in expected if name not in state]
    for name, value in state.items():
        if name not in expected:
            faults.append(f"{name} is not in the model")
        elif value.shape != expected[name].shape:
            faults.append(f"{name} is {tuple(value.shape)}, not {tuple(expected[name].shape)}")
        elif not is_plain(value):
            faults.append(f"{name} holds {value.dtype}")
        elif not value.sum(dtype=torch.float32).isfinite():
            faults.append(f"{name} is not finite")
    if faults:
        more = f", and {len(faults) - 1} more faults" if len(faults) > 1 else ""
        raise UserError(f"{path}: does not fit the model ({faults[0]}{more}). Use weights made for this architecture.")


def _check_count(path: str | Path, tensors: int) -> None:
    if tensors > MAX_TENSORS:
        raise UserError(f"{path}: holds over {MAX_TENSORS:,} tensors. Check that it is the right file.")


class _AtMostTensors(TorchFunctionMode):
    """Stops this thread from building a network that the file could never fill: a description may ask for any depth."""

    def __init__(self, limit: int) -> None:
        self._left = limit

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._left -= func is torch.empty
        if self._left < 0:
            raise ValueError("it has far more layers than the file has tensors")
        return func(*args, **(kwargs or {}))
