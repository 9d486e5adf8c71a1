"""The round trip through CVAT's and Label Studio's own libraries, which have an environment to themselves."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from helpers.oriented_cases import SHIPS, ShipFinder, assert_outlines
from helpers.predict_cases import SquareFinder, save_photo, save_video, scene
from sora_det.datasets.dataset import open_dataset
from sora_det.geometry.oriented import corners
from sora_det.workflows.predict import predict

PYTHON = Path(os.environ.get("SORA_DET_LABELLING_PYTHON", Path(sys.prefix, "labelling/bin/python")))
pytestmark = pytest.mark.skipif(not PYTHON.exists(), reason="needs tests/requirements-labelling.txt installed")

PHOTOS = {
    "day 1/a.png": [(16, 32, 0), (64, 48, 0), (90, 8, 1)],
    "day 2/a.png": [(40, 8, 1)],
    "é&b.png": [(8, 8, 0)],
    "empty.png": [],
}


def expected(geometry, *, corrected=False):
    def place(x, y):
        return [x, y, x + 16, y + 16] if geometry == "box" else [x + 8, y + 8]

    photos = PHOTOS | ({"day 1/a.png": PHOTOS["day 1/a.png"][:2]} if corrected else {})
    return {
        name[:-4]: sorted([("car", "=boat")[label], place(x, y)] for x, y, label in squares)
        for name, squares in photos.items()
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has `photos`, and for each geometry a results folder on which the tools have been played."""
    folder, finder = tmp_path_factory.mktemp("labelling"), SquareFinder()
    for name, squares in PHOTOS.items():
        save_photo(folder / "photos" / name, scene(squares))
    video = save_video(folder / "photos/v.mp4", [scene()] * 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sora_det.inference.detector.open_runtimes", lambda *_, **__: [finder])
        for geometry in ("box", "point"):
            finder.spec = msgspec.structs.replace(finder.spec, geometry=geometry)
            options = {"formats": ["cvat", "labelstudio", "coco"], "drawings": False, "track": True}
            predict(folder / "photos", out=folder / geometry, **options)
        ShipFinder().install(patch)
        predict(save_photo(folder / "harbour/a.png"), out=folder / "oriented", formats=[*options["formats"], "dota"])
    video.unlink()
    script = Path(__file__).parents[1] / "helpers/labelling_tools.py"
    done = subprocess.run(
        [PYTHON, "-I", script, *(folder / name for name in ("box", "point", "oriented"))],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize(("geometry", "kind"), [("box", "bbox"), ("point", "points")])
def test_the_tools_import_our_files(folder, geometry, kind):
    seen = json.loads((folder / geometry / "seen.json").read_text())
    for format in ("cvat", "coco"):
        objects = {name: sorted([o[0], o[2]] for o in each if o[1] == kind) for name, each in seen[format].items()}
        assert objects == expected(geometry)
    assert [[(o[0], o[1], o[3]) for o in each] for each in seen["video"].values()] == [[("car", kind, 1)]] * 3
    assert all(seen["valid"]) and not any(seen["faults"]) and not seen["accepts anything"]


def test_the_tools_see_the_same_oriented_boxes(folder):
    seen = json.loads((folder / "oriented/seen.json").read_text())
    for format in ("cvat", "coco", "dota", "labelstudio"):
        assert_outlines(seen[format], SHIPS)
    assert all(seen["valid"]) and not any(seen["faults"])


@pytest.mark.parametrize("export", ["cvat", "labelstudio-json"])
def test_their_exports_keep_the_rotation(folder, tmp_path, export):
    data = shutil.copytree(folder / "harbour", tmp_path / "harbour")
    shutil.copytree(folder / "oriented/exports" / export, data, dirs_exist_ok=True)
    dataset = open_dataset(data)
    rows = dataset.split(*dataset.split_names).oriented_boxes()
    assert_outlines(corners(rows), SHIPS if export == "cvat" else SHIPS[:-1])


@pytest.mark.parametrize(
    ("geometry", "export"),
    [
        *(("box", name) for name in ("cvat", "cvat-coco", "labelstudio-json", "labelstudio-coco")),
        *(("point", name) for name in ("cvat", "labelstudio-json")),
    ],
)
def test_their_exports_are_read_with_no_edit(folder, tmp_path, geometry, export):
    data = shutil.copytree(folder / "photos", tmp_path / "photos")
    shutil.copytree(folder / geometry / "exports" / export, data, dirs_exist_ok=True)
    dataset, read = open_dataset(data), {}
    split = dataset.split(*dataset.split_names)
    for index, path in enumerate(split.paths):
        rows = slice(*split.offsets[index : index + 2])
        places = split.boxes[rows, : 4 if geometry == "box" else 2].round(2).tolist()
        names = [split.classes[label] for label in split.labels[rows]]
        read[Path(path).relative_to(data).as_posix()[:-4]] = sorted(map(list, zip(names, places, strict=True)))
    assert split.geometry == geometry
    assert read == expected(geometry, corrected=True)
