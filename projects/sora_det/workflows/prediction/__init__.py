"""The parts of a `predict` job."""
