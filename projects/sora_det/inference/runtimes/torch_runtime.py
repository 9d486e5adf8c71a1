"""Running a network with PyTorch, on the CPU or a GPU."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sora_det.common.errors import UserError
from sora_det.geometry.detections import Detections
from sora_det.geometry.resize import Shape, to_canvas
from sora_det.inference.runtimes.candidates import as_detections
from sora_det.inference.runtimes.cuda_graphs import GraphCache
from sora_det.inference.runtimes.int8_layers import Calibration, has_int8_kernels, quantise_layers
from sora_det.inference.runtimes.onednn import pack_convolutions
from sora_det.inference.runtimes.sparse_head import SparseHeadNetwork
from sora_det.models.detectors.network import Network
from sora_det.models.fusion import M, fuse
from sora_det.models.precision import choose_device, fast_dtype
from sora_det.weights.files import Weights
from sora_det.weights.spec import ModelSpec

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
GPU_BATCH_PIXELS = 16 * 640 * 384
GPU_STREAMS = 4
FIRST_TOP_K = 4096
MIN_INT8_SHARE = 0.75
"""The other layers of an INT8 network run in float32. With less of it in INT8, bfloat16 is preferred."""

# A capture must not meet another thread's work, also not another network's.
gpu_turn = threading.Lock()
_thread_setting = threading.Lock()


class TorchRuntime:
    """A `Runtime` that takes `network` over: it fuses it, and moves and rewrites it for the device.

    `extras` and `path` are those of its `Weights`.

    Attributes:
        precision, precision_reason: the one in use, and why.
    """

    name = "pytorch"

    def __init__(
        self,
        network: Network,
        spec: ModelSpec,
        device: str | None,
        precision: str | None,
        extras: Mapping[str, Tensor] | None = None,
        path: Path | str = "weights",
    ) -> None:
        self._device = choose_device(device or ("cpu" if precision == "int8" else None))
        self.spec, self.device = spec, str(self._device)
        self._on_gpu = self._device.type == "cuda"
        self._threads = torch.get_num_threads()
        # Small layers share out badly: two passes side by side use the cores better, and more would take too much
        # memory for tiles. On a GPU, the other streams resize and suppress while one's pass runs.
        self.streams = GPU_STREAMS if self._on_gpu else 1 if self._threads in (1, 3) else 2
        network = fuse(network.float(), in_place=True)
        calibration, self.precision_reason = self._choose_int8(network, precision, extras or {}, path)
        dtype = torch.float32 if calibration else choose_dtype(precision, self._device, network.half_precision)
        self.precision = "int8" if calibration else str(dtype).removeprefix("torch.")
        self._network = _to_device(network, self._device, dtype)
        self._graphs = GraphCache(self._device, capture=self._on_gpu and network.capturable)
        self._sparse, self._enough = None, FIRST_TOP_K
        if not self._on_gpu:
            self._sparse = SparseHeadNetwork(self._network) if SparseHeadNetwork.fits(self._network) else None
            if calibration:
                quantise_layers(self._network, calibration)
            else:
                pack_convolutions(self._network)

    def _choose_int8(
        self, network: Network, precision: str | None, extras: Mapping[str, Tensor], path: Path | str
    ) -> tuple[Calibration | None, str]:
        """The calibration if INT8 is to run, and the reason for the precision."""
        if precision not in (None, "int8"):
            return None, "as asked"
        stored, calibration = self.spec.int8, None
        if self._on_gpu:
            obstacle, fix = "INT8 is for CPUs", "Give --device cpu"
        elif stored and not stored.enabled and precision is None:
            return None, stored.finding
        elif not (stored and network.fixed_shapes and (calibration := Calibration.read(extras, network, path))):
            obstacle, fix = "the weights are not calibrated for INT8", "Run `sora-det calibrate` on them"
        elif not has_int8_kernels():
            obstacle, fix = "INT8 needs an x86 processor with AVX2", "Use an export made with --int8"
        elif precision:
            return calibration, "as asked"
        elif fast_dtype(self._device) != torch.float32 and calibration.share(network) < MIN_INT8_SHARE:
            return None, "too little of this network runs in INT8"
        else:
            return calibration, stored.finding
        if precision:
            raise UserError(f"{path}: cannot run in int8, because {obstacle}. {fix}, or leave the precision out.")
        return None, obstacle

    def enter_stream(self) -> None:
        with _thread_setting:
            default = torch.get_num_threads()
            torch.set_num_threads(max(1, self._threads // self.streams))
            # That call also changed what new threads start with. A passing thread changes it back.
            restorer = threading.Thread(target=torch.set_num_threads, args=(default,))
            restorer.start()
            restorer.join()

    def batch_size(self, shape: Shape) -> int:
        # One image already keeps a CPU's cores busy, and more would only spill out of its caches.
        return min(max(GPU_BATCH_PIXELS // (shape[0] * shape[1]), 1), 16) if self._on_gpu else 1

    @torch.inference_mode()
    def candidates(
        self, images: Sequence[np.ndarray], shape: Shape, min_score: float, limit: int | None
    ) -> list[Detections]:
        canvas = torch.from_numpy(to_canvas(images, shape))
        with torch.autocast(self._device.type, enabled=False):
            if self._sparse:
                results = self._sparse.candidates(canvas.permute(0, 3, 1, 2), min_score, limit, self.spec.classes)
            else:
                rows = self._all_above(canvas, min_score) if limit is None else self._top_k(canvas, limit)
                results = [as_detections(each[:, :-2], each[:, -2], each[:, -1], self.spec.classes) for each in rows]
        if any(np.isnan(result.scores).any() for result in results):
            raise UserError(
                "The network's output is not a number. Try --precision float32; if that fails too, the weights "
                "come from training that diverged."
            )
        return [result[result.scores > min_score] for result in results]

    def _all_above(self, canvas: Tensor, min_score: float) -> np.ndarray:
        """A top-k whose K grows until it holds every candidate above `min_score`. Later calls start from that K."""
        while True:
            rows = self._top_k(canvas, limit := self._enough)
            if rows.shape[1] < limit or not (rows[:, -1, -2] > min_score).any():
                return rows
            self._enough = max(self._enough, 4 * limit)

    def _top_k(self, canvas: Tensor, limit: int) -> np.ndarray:
        """`candidate_rows`. On a GPU: one upload, one graph of network and decoding, and one download."""
        work = partial(candidate_rows, self._network, limit)
        if not self._on_gpu:
            return work(canvas).numpy()
        try:
            with gpu_turn:
                return self._graphs.run(limit, work, canvas.pin_memory()).numpy()
        except torch.OutOfMemoryError as error:
            count, height, width, _ = canvas.shape
            raise UserError(
                f"The GPU has too little free memory for {count} inputs of {width} x {height} px. "
                "Lower --batch (in training: default_hooks.deploy.batch), --size or --tile."
            ) from error


def open_weights(weights: Weights, device: str | None, precision: str | None) -> TorchRuntime:
    return TorchRuntime(weights.build(), weights.spec, device, precision, weights.extras, weights.path)


def candidate_rows(network: Network, limit: int, canvas: Tensor) -> Tensor:
    """float32 rows of box, score and label, K for each image and best first, of a uint8 `(B, H, W, bands)` canvas."""
    boxes, scores, labels = network.candidates(canvas.permute(0, 3, 1, 2), limit)
    return torch.cat([boxes, scores[..., None], labels[..., None].float()], -1)


def choose_dtype(precision: str | None, device: torch.device, half_precision: bool = True) -> torch.dtype:
    """The named precision, else the device's fastest. Networks that decode boxes in their own type get float32."""
    if precision is None:
        return fast_dtype(device) if half_precision else torch.float32
    if precision not in PRECISIONS:
        raise UserError(f"precision {precision!r}: is unknown. Choose from {', '.join(PRECISIONS)}, int8.")
    if precision != "float32" and not half_precision:
        raise UserError(f"precision {precision!r}: this network runs in float32 only. Leave the precision out.")
    return PRECISIONS[precision]


def for_inference(network: M, device: torch.device, dtype: torch.dtype) -> M:
    """Fuse in float32, and only then round."""
    return _to_device(fuse(network.float(), in_place=True), device, dtype)


def _to_device(network: M, device: torch.device, dtype: torch.dtype) -> M:
    """A `Network` standardises its input in float32 all the same."""
    network = network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    exact = {name: getattr(network, name) for name in ("mean", "std") if isinstance(network, Network)}
    network.to(dtype)
    for name, value in exact.items():
        setattr(network, name, value)
    return network
