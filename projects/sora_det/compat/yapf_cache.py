"""mmengine imports yapf, whose first import writes a cache in place: a process beside it can read half and fail."""

import os
import tempfile

_PROCESS_COUNTS = ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def repair() -> None:
    """Where a launcher has started several processes at once, import yapf with a cache of this one's own."""
    if all(os.environ.get(name, "1") == "1" for name in _PROCESS_COUNTS):
        return
    from unittest.mock import patch

    with tempfile.TemporaryDirectory() as folder, patch("platformdirs.user_cache_dir", return_value=folder):
        import yapf  # noqa: F401
