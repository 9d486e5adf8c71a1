"""The files that the first release wrote: among them a narrow network that has learned its four scenes."""

import tarfile
from pathlib import Path

V1 = Path(__file__).parents[1] / "stored" / "v1"
EPOCHS = 150


def unpack(folder):
    with tarfile.open(V1 / "samples.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder
