"""The public name of `weights.transfer.transfer_weights`."""

from sora_det.weights.transfer import transfer_weights

__all__ = ["transfer_weights"]
