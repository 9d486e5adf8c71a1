"""The networks and their losses, in plain PyTorch."""
