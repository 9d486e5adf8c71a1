"""How `samples.tar.xz` and `expected.json` were made, by the first commit that holds them. Run from `tests`.

They stand for what users hold, so they are never made again. A new format version gets a folder of its own.
"""

import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).absolute().parent
sys.path.insert(0, str(HERE.parents[1]))

from helpers.gis_cases import grid, on_ground, write_raster, write_shapes  # noqa: E402
from helpers.stored_cases import stored_facts, unpack  # noqa: E402
from sora_det.workflows.export import export  # noqa: E402
from sora_det.workflows.test import test  # noqa: E402
from sora_det.workflows.train import train  # noqa: E402

MODELS = ("points/best.safetensors", "points/last.pth", "model.onnx")
KEPT = ("site", *MODELS, "points/history.json", "points/last_checkpoint", "points/test/predictions.json")


def main():
    """The narrow network of version 1 learns points on a 16-bit raster of four bands."""
    start = unpack(Path("first")) / "run/best.safetensors"
    write_raster(Path("site/ortho.tif"), grid(12, 12), (192, 192), bands=4, dtype="uint16")
    write_shapes(Path("site/trees.geojson"), on_ground(grid(12, 12), 0))
    options = {"train_dataloader.dataset.crops": {"side": 64, "per_epoch": 240}, "optim_wrapper.optimizer.lr": 0.04}
    train("sora_det_fast", "site", work_dir="points", epochs=2, batch=4, weights=start, options=options)
    test([MODELS[0]], "site", out="points", precision="float32")
    export(MODELS[0], "onnx", "model.onnx")

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(HERE / "samples.tar.xz", "w:xz", preset=9) as archive:
        for name in KEPT:
            archive.add(name, filter=anonymous)
    (HERE / "expected.json").write_text(json.dumps(stored_facts(Path(MODELS[0]), Path("site/ortho.tif"))) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
