"""The models that come with the product. docs/zoo.md has their cards."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple


class ZooModel(NamedTuple):
    finds: str
    terms: str


DEFAULT = "sora_det_visdrone"
ZOO = {
    DEFAULT: ZooModel("people and vehicles in streets, in colour, from a low drone", "research only (VisDrone)"),
    "thermal": ZooModel("people, cars and bicycles in thermal images, from 60 to 130 m", "CC BY 4.0 (HIT-UAV)"),
    "trees": ZooModel("urban trees as points, in red, green, blue and near infrared", "CC BY 4.0 (Ventura et al.)"),
}


def zoo_file(name: str) -> Path:
    return Path(__file__).with_name(f"{name}.safetensors")
