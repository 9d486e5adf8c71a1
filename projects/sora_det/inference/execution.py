"""What ran a network, with which shortcuts, and why."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec

from sora_det.inference.skipping.runtime import SkippingRuntime

if TYPE_CHECKING:
    from sora_det.inference.runtimes.loading import Runtime


class Execution(msgspec.Struct, frozen=True):
    """How one network runs.

    Attributes:
        runtime: a name in `RUNTIMES`.
        precision: "int8", "float32", "bfloat16" or "float16".
        skipping: whether a gate skips empty ground.
        precision_reason, skipping_reason: why, as clauses.
    """

    runtime: str
    device: str
    precision: str
    precision_reason: str
    skipping: bool
    skipping_reason: str

    @classmethod
    def of(cls, runtime: Runtime, precision_reason: str | None, skipping_reason: str | None) -> Execution:
        """The reasons are the caller's, where its options overruled the weights."""
        name, stored = getattr(runtime, "name", type(runtime).__name__), runtime.spec.skipping
        skipping = isinstance(runtime, SkippingRuntime)
        if stored is None:
            finding = "the weights have no gate"
        elif skipping:
            finding = f"it lost {stored.lost:,} of {stored.found:,} objects in validation"
        else:
            finding = stored.reason or "only PyTorch on a CPU skips by default"
        precision = getattr(runtime, "precision", "float32")
        precision_reason = precision_reason or getattr(runtime, "precision_reason", "the runtime's default")
        return cls(name, runtime.device, precision, precision_reason, skipping, skipping_reason or finding)

    def __str__(self) -> str:
        ground = "skipping empty ground" if self.skipping else "on all ground"
        return (
            f"{self.runtime} on {self.device} in {self.precision} ({self.precision_reason}), "
            f"{ground} ({self.skipping_reason})"
        )
