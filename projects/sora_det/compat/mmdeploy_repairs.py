"""Importing this makes mmdeploy 1.3.1 work with today's PyTorch and OpenVINO."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from functools import cache, wraps
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from mmdeploy.backend.base import BACKEND_MANAGERS, BaseWrapper
from mmdeploy.backend.openvino.backend_manager import OpenVINOManager
from mmdeploy.core import FUNCTION_REWRITER
from mmdeploy.core.rewriters.function_rewriter import FunctionRewriter
from mmdeploy.core.rewriters.rewriter_utils import import_function
from mmdeploy.utils import IR
from torch import Tensor

from sora_det.compat.signal_stack import openvino_core
from sora_det.compat.telemetry import import_silently
from sora_det.compat.tracing import tracing


def _with_one_heap_walk(method: Callable[..., None]) -> Callable[..., None]:
    """mmdeploy walks the whole heap for each function that it swaps, which is half of a small model's conversion."""

    @wraps(method)
    def swap(rewriter: Any, *args: Any, **kwargs: Any) -> None:
        get_referrers = gc.get_referrers

        @cache
        def walk() -> tuple[set[int], list[Any]]:
            found = [import_function(entry["func_path"]) for entry in rewriter._origin_functions]
            functions = tuple(function for function, owner in found if owner is None)
            return set(map(id, functions)), get_referrers(*functions)

        def holders(*targets: Any) -> list[Any]:
            """Those of all the functions: mmdeploy searches each for the one that it wants."""
            known, referrers = walk()
            return referrers if known.issuperset(map(id, targets)) else get_referrers(*targets)

        with mock.patch.object(gc, "get_referrers", holders):
            method(rewriter, *args, **kwargs)

    return swap


FunctionRewriter.enter, FunctionRewriter.exit = map(
    _with_one_heap_walk, (FunctionRewriter.enter, FunctionRewriter.exit)
)


@FUNCTION_REWRITER.register_rewriter("torch.onnx.export")
def _export_by_tracing(*args: Any, **kwargs: Any) -> Any:
    """mmdeploy's rewriters need the tracing exporter, which is no longer PyTorch's default."""
    with tracing():
        return FUNCTION_REWRITER.get_context().origin_func(*args, **kwargs, dynamo=False)


@FUNCTION_REWRITER.register_rewriter("torch.nn.functional.scaled_dot_product_attention", ir=IR.ONNX)
def _attention_as_it_is(*args: Any, **kwargs: Any) -> Any:
    """mmdeploy's own rewrite fails on a boolean mask. PyTorch exports the operator by itself now."""
    return FUNCTION_REWRITER.get_context().origin_func(*args, **kwargs)


@BACKEND_MANAGERS.register("openvino")
class CurrentOpenVINOManager(OpenVINOManager):
    """mmdeploy calls the `mo` program and `openvino.inference_engine`, both of which OpenVINO has removed."""

    @classmethod
    def to_backend(cls, ir_files: Sequence[str], work_dir: str, *_: Any, **__: Any) -> list[str]:
        openvino = import_silently("openvino")
        files = [str(Path(work_dir, Path(file).stem + ".xml")) for file in ir_files]
        for source, file in zip(ir_files, files, strict=True):
            openvino.save_model(openvino.convert_model(source), file, compress_to_fp16=False)
        return files

    @classmethod
    def build_wrapper(
        cls,
        backend_files: Sequence[str],
        device: str = "cpu",
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        *_: Any,
        **__: Any,
    ) -> BaseWrapper:
        return _OpenVINOWrapper(backend_files[0], output_names)


class _OpenVINOWrapper(BaseWrapper):
    def __init__(self, file: str, output_names: Sequence[str] | None) -> None:
        model = openvino_core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        super().__init__(output_names or [output.get_any_name() for output in model.outputs])
        self._model = model

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs = self._model({name: value.cpu().numpy() for name, value in inputs.items()})
        return {name: torch.from_numpy(outputs[name]) for name in self.output_names}
