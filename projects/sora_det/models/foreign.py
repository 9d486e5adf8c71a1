"""Parts that come from MMDetection, MMYOLO or a user's own module. Only these pay for importing mmdet."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn


def build_foreign(config: Mapping[str, Any]) -> nn.Module:
    from mmdet.registry import MODELS

    MODELS.import_from_location()
    if config.get("type") not in MODELS.module_dict:
        raise ValueError(f"no part is registered as {config.get('type')!r}; import the module that defines it first")
    return MODELS.build(dict(config))
