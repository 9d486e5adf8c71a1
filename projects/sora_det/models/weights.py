"""Weights files and checkpoints: reading either, and writing weights. Nothing in them is unpickled or run."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from sora_det.common.errors import UserError
from sora_det.common.files import write_file
from sora_det.common.spec import SPEC_KEY, ModelSpec, weights_path
from sora_det.models.build import build_network
from sora_det.models.network import Network

NETWORK_PREFIX = "network."
"""What a checkpoint puts before the names in a weights file."""

_USE_OURS = "Give the best.safetensors, last.safetensors or last.pth that `sora-det train` wrote."


@dataclass(frozen=True, eq=False)
class Weights:
    """An unfused network's tensors, its description, and the file that they came from."""

    spec: ModelSpec
    state: Mapping[str, Tensor]
    path: Path

    def build(self) -> Network:
        """The network, unfused, in float32 on the CPU."""
        try:
            # On the meta device nothing is initialised, or allocated before the sizes are checked against the file.
            with torch.device("meta"):
                network = build_network(self.spec.architecture, len(self.spec.classes))
        except (TypeError, ValueError, KeyError, IndexError, RuntimeError) as error:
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
        raise UserError(f"{path}: no such weights file. {_USE_OURS}")
    if zipfile.is_zipfile(path) or path.suffix.lower() in (".pt", ".pth"):
        checkpoint = load_checkpoint(path)
        description = checkpoint["meta"][SPEC_KEY]
        state = {name.removeprefix(NETWORK_PREFIX): value for name, value in checkpoint["state_dict"].items()}
    else:
        try:
            with safetensors.safe_open(path, "pt") as file:
                description, state = (file.metadata() or {}).get(SPEC_KEY), {n: file.get_tensor(n) for n in file.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, OSError) as error:
            raise UserError(f"{path}: is damaged or is not a weights file ({error}). {_USE_OURS}") from error
        if description is None:
            raise UserError(f"{path}: holds tensors but no SORA-DET model description. {_USE_OURS}")
    return Weights(ModelSpec.from_json(description, path), state, path)


def load_checkpoint(path: str | Path) -> dict[str, Any]:
    """Read one of our checkpoints whole, allowing only tensors and plain data."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path}: is not tensors and plain data, and loading anything else could run code. {_USE_OURS}"
        ) from error
    except Exception as error:  # a damaged archive raises nearly any kind
        raise UserError(f"{path}: is damaged or is not a checkpoint ({type(error).__name__}). {_USE_OURS}") from error
    meta = checkpoint.get("meta") if isinstance(checkpoint, dict) else None
    if not (isinstance(meta, dict) and isinstance(meta.get(SPEC_KEY), str) and "state_dict" in checkpoint):
        raise UserError(f"{path}: is not a SORA-DET checkpoint. {_USE_OURS}")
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
        elif not value.sum(dtype=torch.float32).isfinite():
            faults.append(f"{name} is not finite")
    if faults:
        more = f", and {len(faults) - 1} more faults" if len(faults) > 1 else ""
        raise UserError(f"{path}: does not fit the model ({faults[0]}{more}). Use weights made for this architecture.")
