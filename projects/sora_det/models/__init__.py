"""The networks, their loss and their weights, in plain PyTorch."""
