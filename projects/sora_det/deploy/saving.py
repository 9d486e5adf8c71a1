"""Where an export goes, and writing it so that a failure leaves what was there."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path

from sora_det.common.errors import UserError
from sora_det.common.files import atomic_path
from sora_det.weights.exports import FOLDER_MODEL, Export


def destination(out: str | Path, target: str) -> Path:
    """The graph's file. For OpenVINO, `out` is an .xml file, or else a folder for one."""
    path = Path(out).expanduser()
    suffix = path.suffix.lower()
    if target == "openvino":
        if suffix != ".xml" and (path.is_file() or suffix in (".onnx", ".bin", ".engine", ".safetensors", ".pth")):
            raise UserError(f"{path}: an OpenVINO model is an .xml and a .bin file. Name an .xml file or a folder.")
        path = path if suffix == ".xml" else path / FOLDER_MODEL
        if path.with_suffix(".bin").exists() and not path.is_file():
            raise UserError(f"{path.with_suffix('.bin')}: is no part of an earlier export. Move it, or change --out.")
    elif suffix != ".onnx":
        why = " The engine is built from it on the GPU that will run it." if target == "tensorrt" else ""
        raise UserError(f"{path}: --to {target} writes an ONNX file.{why} Give a name that ends in .onnx.")
    if path.is_dir():
        raise UserError(f"{path}: is a folder. Give a file's name.")
    return path


def save(export: Export) -> None:
    """Both of OpenVINO's files are written in full before either takes its name."""
    with ExitStack() as stack:
        for path, content in ((export.path, export.graph), (export.path.with_suffix(".bin"), export.tensors)):
            if content is not None:
                stack.enter_context(atomic_path(path, durable=True)).write_bytes(content)
