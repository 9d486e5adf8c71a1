"""Building other libraries' modules on the meta device, as loading a weights file does."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook


@contextmanager
def only_parameters_on_meta() -> Iterator[None]:
    """Weights files are built on the meta device, but upstream's constructors need their other tensors' values."""
    if torch.get_default_device().type != "meta":
        yield
        return
    builder = threading.get_ident()

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        own = threading.get_ident() == builder
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad) if own else None

    with register_module_parameter_registration_hook(to_meta), torch.device("cpu"):
        yield


def on_default_device(module: nn.Module) -> nn.Module:
    """A buffer that is not stored stays off the meta device, since no weights file will give it its values back."""
    device, stored = torch.get_default_device(), module.state_dict()
    constants = {name: value for name, value in module.named_buffers(remove_duplicate=False) if name not in stored}
    module.to(device)
    if device.type == "meta":
        for name, value in constants.items():
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, value)
    return module
