"""The training step: optimisers, mixed precision, EMA and CUDA graphs."""
