"""What makes the docs' commands run in seconds: generated files under the names that they use, and tiny runs.

| The docs have | The tests use |
|---|---|
| the bundled weights | a narrow network of 64 px with VisDrone's classes |
| any config | that config, with narrow parts, 64 px, batch 2, and one epoch or a second, whatever the options say |
| a file or folder in `STAND_INS`, or `data/NAME` | a generated one. Any other must be made by the page itself |
"""

import json
import re
import shutil
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import shapely
import torch

from helpers.dataset_cases import make_scenes, write, write_coco, write_visdrone, write_yolo
from helpers.deploy_cases import scene, write_weights
from helpers.docs_pages import ROOT
from helpers.flights import Flight, texture
from helpers.predict_cases import save_photo, save_raster, save_video
from helpers.rotated_data import write_bars
from helpers.training_cases import ARCHITECTURE as NARROW
from helpers.zoo_cases import NARROW_BASELINES, network_of
from sora_det.engine.config import load_config
from sora_det.engine.settings import plain
from sora_det.models.scales import SCALES, node_widths
from sora_det.outputs.layers import Layer, write_layer
from sora_det.weights.spec import BUNDLED, ModelSpec, Preprocessing
from sora_det.workflows.score import score_results
from sora_det.workflows.train import train

ARCHITECTURE = {**NARROW, **{part: {**NARROW[part], "depth": 0} for part in ("backbone", "neck")}}
SIZE = 64
MINUTES = 1 / 60
VAL = make_scenes(3, "v")


def shrink(monkeypatch):
    """Put the tiny forms in place of the real ones, in every module that has imported them."""
    for path in (ROOT / "projects" / "sora_det" / "workflows").glob("[a-z]*.py"):
        import_module(f"sora_det.workflows.{path.stem}")  # one that was imported later would keep the tiny forms
    bundled = weights(Path("bundled.safetensors").absolute())
    for module in [module for name, module in sys.modules.items() if name.startswith("sora_det.")]:
        for name, real, tiny in (("BUNDLED", BUNDLED, bundled), ("load_config", load_config, tiny_config)):
            if vars(module).get(name) is real:
                monkeypatch.setattr(module, name, tiny)
    widths = {"stem": (8, 16), "stages": ((16, 16, 16),) * 4, "chains": (16, 16), "downs": (16, 16, 16)}
    widths |= {"nodes": node_widths(32, 32, 32, 32), "last_hidden": 32}
    for name, scale in SCALES.items():
        monkeypatch.setitem(SCALES, name, replace(scale, depth=1, first_depth=0, **widths))


def tiny_config(name, options=None):
    config = load_config(name, options)
    changes = {"model.size": SIZE, "train_dataloader.batch_size": 2, "train_cfg.max_epochs": 1}
    changes |= NARROW_BASELINES.get(Path(name).stem, {})
    for part in ("backbone", "neck"):
        if plain(config.model[part]["type"]) == ARCHITECTURE[part]["type"]:
            changes |= {f"model.{part}.{key}": ARCHITECTURE[part][key] for key in ("widths", "depth")}
    if config.train_cfg.get("minutes"):
        changes["train_cfg.minutes"] = MINUTES
    if config.train_dataloader.dataset.get("crops"):
        changes["train_dataloader.dataset.crops.side"] = SIZE
    config.merge_from_dict(changes)
    return config


def provide(text):
    """Make, in the working folder, the stand-ins that this text names."""
    named = {**dict.fromkeys(re.findall(r"\bdata/\w+", text), visdrone), **STAND_INS}
    for name, make in named.items():
        if re.search(rf"(?<![\w/.-]){re.escape(name)}(?![\w.])", text):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            make(Path(name))


def visdrone(path):
    for split, scenes in (("train", make_scenes(4)), ("val", VAL), ("test-dev", VAL)):
        write_visdrone(scenes, *(path / f"VisDrone2019-DET-{split}" / part for part in ("images", "annotations")))
    return path


def own_data(path):
    """The least that docs/data.md asks for."""
    write_yolo(make_scenes(10), path / "images", path / "labels")
    write(path / "classes.txt", "car\nvan\nbus\n")


def weights(path):
    classes = tuple(load_config("sora_det_visdrone").model.classes)
    return write_weights(path, ModelSpec(ARCHITECTURE, classes, Preprocessing(SIZE)))


def yolov9(path):
    torch.save(network_of("yolov9_s_visdrone").state_dict(), path)


def photos(path, suffix=".jpg"):
    for seed in range(2):
        save_photo(path / f"{seed}{suffix}", scene(seed=seed))


def results(path):
    rows = [
        {"image_id": each.name, "file_name": f"{each.name}.jpg", "category_name": name, "bbox": [x, y, r - x, b - y]}
        for each in VAL
        for name, x, y, r, b in each.objects
    ]
    write(path, json.dumps([{**row, "score": 0.9} for row in rows]))


def text_results(path):
    write_visdrone(VAL, Path("unused"), path)


def run(path):
    first = Path("work_dirs", "a")
    if first.exists():
        shutil.copytree(first, path)
    else:
        train("sora_det_visdrone", visdrone(Path("data", "VisDrone")), work_dir=path)


def scored(path):
    results(Path("rival.json"))
    score_results(visdrone(Path("data", "VisDrone")), "rival.json", out=path)


def card(path):
    """Three photos of a flight, and a `results.json` for them."""
    rng = np.random.default_rng(0)
    Flight(strips=1, per_strip=3).plan(rng).write(rng, path, texture(rng), 0.2, np.zeros((1, 2)))


def polygon(path):
    """On "orthomosaic.tif"."""
    write_layer(path, Layer([shapely.box(500000, 4999990, 500010, 5000000)], {"name": ["a"]}, "EPSG:32633"))


def site(path):
    """A raster, and a layer of boxes all over it."""
    path.mkdir()
    save_raster(path / "ortho.tif", scene((256, 256)))
    corners = [(500001 + 1.5 * (n % 8), 4999988 + 1.5 * (n // 8)) for n in range(64)]
    write_layer(path / "trees.gpkg", Layer([shapely.box(x, y, x + 0.6, y + 0.6) for x, y in corners], {}, "EPSG:32633"))


def ships(path):
    bars = [(30, 30, 44, 12, 35), (90, 60, 50, 14, -60)]
    write_bars(path, {"train": [bars] * 2, "val": [bars]})


STAND_INS = {
    **dict.fromkeys(("my_ships", "data/DOTA"), ships),
    "site": site,
    "card/": card,
    "DATA": visdrone,
    "my_data": own_data,
    "instances_val.json": lambda path: write_coco(VAL, Path("unused"), path),
    "photo.jpg": lambda path: save_photo(path, scene()),
    "photos": photos,
    "flights/": photos,
    "survey": lambda path: photos(path / "day1", ".png"),
    "orthomosaic.tif": lambda path: save_raster(path, scene((200, 300))),
    **dict.fromkeys(("site.geojson", "plots.geojson"), polygon),
    "flight.mp4": lambda path: save_video(path, [scene()] * 3, rate=30),
    **dict.fromkeys(("best.safetensors", "a.safetensors", "b.safetensors"), weights),
    "yolov9s.pt": yolov9,
    **dict.fromkeys(("results.json", "rival.json", "yolo11x.json"), results),
    "results/": text_results,
    **dict.fromkeys(("work_dirs/a", "work_dirs/b"), run),
    "runs/rival": scored,
}
