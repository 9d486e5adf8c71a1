"""The repairs of mmengine that `sora_det.registry` makes when it is imported."""

from __future__ import annotations

import pkgutil
from importlib.util import find_spec
from typing import Any

import numpy as np
from mmengine.logging import MessageHub

from sora_det.compat.config_bases import allow_python_style_bases
from sora_det.compat.packages import repair_package_lookup

_message_hub_state = MessageHub.state_dict


def repair_upstream() -> None:
    restore_find_loader()
    repair_package_lookup()
    allow_python_style_bases()
    MessageHub.state_dict = _plain_state


def restore_find_loader() -> None:
    """mmengine and mmcv ask `pkgutil.find_loader` whether `mmcv._ext` exists, and Python 3.14 dropped it."""
    vars(pkgutil).setdefault("find_loader", lambda name: getattr(find_spec(name), "loader", None))


def _plain_state(hub: MessageHub) -> dict[str, Any]:
    """A checkpoint's log history is pickled objects, which make `torch.load` refuse the whole file: leave it out."""
    facts = _message_hub_state(hub)["runtime_info"]
    facts = {key: value.item() if isinstance(value, np.generic) else value for key, value in facts.items()}
    return {"log_scalars": {}, "runtime_info": facts, "resumed_keys": dict.fromkeys(facts, True)}
