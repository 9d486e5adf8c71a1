"""Running a network with PyTorch, on the CPU or a GPU."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sora_det.common.allocator import keep_feature_maps
from sora_det.common.errors import UserError
from sora_det.geometry.detections import Detections
from sora_det.geometry.resize import Shape, to_canvas
from sora_det.inference.runtimes.cuda_graphs import GraphCache
from sora_det.inference.runtimes.device_resize import DeviceResize
from sora_det.inference.runtimes.onednn import pack_convolutions
from sora_det.inference.runtimes.sparse_head import SparseHeadNetwork
from sora_det.models.detectors.network import Network
from sora_det.models.fusion import M, fuse
from sora_det.models.heads.decode import Candidates
from sora_det.models.precision import choose_device, fast_dtype
from sora_det.weights.spec import ModelSpec

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
GPU_BATCH_PIXELS = 16 * 640 * 384
FIRST_TOP_K = 4096

# A capture must not meet another thread's work, also not another network's.
gpu_turn = threading.Lock()
_thread_setting = threading.Lock()


class TorchRuntime:
    """A `Runtime` that takes `network` over: it fuses it, and moves and rewrites it for the device."""

    def __init__(self, network: Network, spec: ModelSpec, device: str | None, precision: str | None) -> None:
        self._device = choose_device(device)
        self.spec, self.device = spec, str(self._device)
        self._on_gpu = self._device.type == "cuda"
        self._threads = torch.get_num_threads()
        # Small layers share out badly: two passes side by side use the cores better, and more would take too much
        # memory for tiles. On a GPU, one stream suppresses while the other's pass runs.
        self.streams = 1 if not self._on_gpu and self._threads in (1, 3) else 2
        self._network = for_inference(network, self._device, choose_dtype(precision, self._device, network.static))
        self._graphs = GraphCache(self._device, capture=self._on_gpu and network.static)
        self._sparse, self._enough = None, FIRST_TOP_K
        if not self._on_gpu:
            self._sparse = SparseHeadNetwork(self._network) if SparseHeadNetwork.fits(self._network) else None
            pack_convolutions(self._network)
            keep_feature_maps()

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
        with torch.autocast(self._device.type, enabled=False):
            if self._sparse:
                detections = self._sparse.candidates(_canvas(images, shape), min_score, limit)
            elif limit is not None:
                detections = self._top_k(images, shape, limit)
            else:
                detections = self._all_above(images, shape, min_score)
        results = [Detections(*(column.numpy() for column in each), self.spec.classes) for each in detections]  # type: ignore[call-arg,arg-type]
        if any(np.isnan(result.scores).any() for result in results):
            raise UserError(
                "The network's output is not a number. Try --precision float32; if that fails too, the weights "
                "come from training that diverged."
            )
        return [result[result.scores > min_score] for result in results]

    def _all_above(self, images: Sequence[np.ndarray], shape: Shape, min_score: float) -> list[Candidates]:
        """A top-k whose K grows until it holds every candidate above `min_score`. Later calls start from that K."""
        while True:
            detections = self._top_k(images, shape, limit := self._enough)
            if not any(len(each.scores) == limit and each.scores[-1] > min_score for each in detections):
                return detections
            self._enough = max(self._enough, 4 * limit)

    def _top_k(self, images: Sequence[np.ndarray], shape: Shape, limit: int) -> list[Candidates]:
        if self._on_gpu:
            return self.run_resizing_on_device(images, shape, limit)
        return _by_image(self._network.candidates(_canvas(images, shape), limit))

    def run_resizing_on_device(self, images: Sequence[np.ndarray], shape: Shape, limit: int) -> list[Candidates]:
        """The GPU's path: one upload, one graph of resize, network and decoding, and one download."""
        batch = torch.empty((len(images), *images[0].shape), dtype=torch.uint8, pin_memory=self._on_gpu)
        np.stack(images, out=batch.numpy())

        def prepare() -> partial[Tensor]:
            return partial(_whole_pass, self._network, DeviceResize(images[0].shape[:2], shape).to(self._device), limit)

        try:
            with gpu_turn:
                rows = self._graphs.run((shape, limit), prepare, batch)
        except torch.OutOfMemoryError as error:
            raise UserError(
                f"The GPU has too little free memory for {len(images)} inputs of {shape[1]} x {shape[0]} px. "
                "Lower --batch (in training: default_hooks.deploy.batch), --size or --tile."
            ) from error
        return _by_image(Candidates(rows[..., :4], rows[..., 4], rows[..., 5].long()))


def _whole_pass(network: Network, fit: DeviceResize, limit: int, batch: Tensor) -> Tensor:
    """Not a method: the runtime's cache holds it, and a cycle would keep the GPU's memory after the runtime is gone."""
    boxes, scores, labels = network.candidates(fit(batch), limit)
    return torch.cat([boxes, scores[..., None], labels[..., None].float()], -1)


def choose_dtype(precision: str | None, device: torch.device, low_is_safe: bool = True) -> torch.dtype:
    """The named precision, else the device's fastest. Networks that decode boxes in their own type get float32."""
    if precision is None:
        return fast_dtype(device) if low_is_safe else torch.float32
    if precision not in PRECISIONS:
        raise UserError(f"precision {precision!r}: is unknown. Choose from {', '.join(PRECISIONS)}.")
    if precision != "float32" and not low_is_safe:
        raise UserError(f"precision {precision!r}: this network runs in float32 only. Leave the precision out.")
    return PRECISIONS[precision]


def for_inference(network: M, device: torch.device, dtype: torch.dtype) -> M:
    """Fuse in float32, and only then round."""
    return fuse(network.float(), in_place=True).to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _canvas(images: Sequence[np.ndarray], shape: Shape) -> Tensor:
    return torch.from_numpy(to_canvas(images, shape)).permute(0, 3, 1, 2)


def _by_image(candidates: Candidates) -> list[Candidates]:
    return [Candidates(*columns) for columns in zip(*candidates, strict=True)]
