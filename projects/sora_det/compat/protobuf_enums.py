"""NNCF's ONNX backend writes `|` on a protobuf enum in an annotation, which the protobuf that mmdeploy pins lacks."""

from __future__ import annotations


def allow_enum_unions() -> None:
    from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

    if "__or__" not in vars(EnumTypeWrapper):
        EnumTypeWrapper.__or__ = lambda self, other: type(self) | type(other)
