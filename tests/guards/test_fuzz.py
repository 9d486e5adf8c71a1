"""Damaged files give a result or a UserError, never another exception and never a hang."""

import io
import json
import zipfile

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from PIL import ExifTags, Image

from helpers.damage import damage_bytes, damage_json, damage_text, fuzz
from helpers.dataset_cases import CLASSES, make_scenes, write, write_coco, write_visdrone, write_voc, write_yolo
from helpers.oriented_cases import SHIPS, oriented_detections, outlined_split, turned
from helpers.predict_cases import UTM
from helpers.table_cases import write_run
from sora_det.datasets import index_cache
from sora_det.datasets.dataset import open_dataset
from sora_det.datasets.image_checks import image_faults
from sora_det.datasets.inspection import repeated_images, size_advice, split_problems
from sora_det.datasets.objects import Objects
from sora_det.evaluation.protocols import score
from sora_det.evaluation.results import read_results, write_results
from sora_det.geometry.detections import Detections
from sora_det.inference.geo import to_geojson
from sora_det.inference.gps import gps_position
from sora_det.inference.sources import Source
from sora_det.media.images import image_shape, read_image, verify_image
from sora_det.media.pixels import describe
from sora_det.media.rasters import Raster
from sora_det.outputs.journal import Begin, End, Journal, Part
from sora_det.workflows.table import make_tables

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
FOUND = Detections(np.array([[2.0, 3, 12, 14], [5, 5, 20, 9]]), np.array([0.9, 0.4]), np.array([0, 1]), CLASSES)


def small(shape):
    """Damage may claim a size that is allowed, but is slow to decode."""
    return shape[0] * shape[1] < 1 << 20


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, on damaged EXIF data
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "tif"])
def test_photos_and_their_gps_tags(tmp_path, suffix):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.IFD.GPSInfo] = {1: "N", 2: (48.0, 30.0, 0.0), 3: "W", 4: (9.0, 15.0, 0.0), 5: b"\0", 6: 120.5}
    Image.fromarray(PIXELS).save(path, exif=exif.tobytes())
    assert suffix == "bmp" or gps_position(path).longitude == -9.25

    def read():
        position = gps_position(path)
        assert position is None or (abs(position.latitude) <= 90 and abs(position.longitude) <= 180)
        if small(shape := image_shape(path)):
            assert read_image(path).shape == (*shape, 3) and verify_image(path) == shape

    assert fuzz(path, damage_bytes, read, 30 if suffix == "tif" else 150)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("uint8", {"compress": "lzw", "tiled": True, "blockxsize": 16, "blockysize": 16, "bigtiff": "yes"}),
        ("uint16", {"compress": "deflate", "nodata": 0, "interleave": "band", "nbits": 12}),
        ("float32", {"nodata": -1, "endianness": "big"}),
    ],
)
def test_rasters(tmp_path, dtype, options):
    path, place = tmp_path / f"{dtype}.tif", rasterio.Affine(0.1, 0, 500_000, 0, -0.1, 5_000_000)
    with rasterio.open(path, "w", "GTiff", 32, 24, 3, "EPSG:32632", place, dtype, **options) as file:
        file.write(PIXELS.transpose(2, 0, 1).astype(dtype))

    def read():
        if small((raster := Raster(path)).shape):
            assert raster.overview(64).dtype == np.uint8
            json.dumps(to_geojson(FOUND, raster), allow_nan=False)

    assert fuzz(path, damage_bytes, read, 30)


@pytest.mark.parametrize("name", ["a.pgw", "a.prj", "a.png.aux.xml", "a.vrt", "a.jp2"])
def test_side_files_mosaics_and_jpeg_2000(tmp_path, name):
    Image.fromarray(PIXELS).save(path := tmp_path / "a.png")
    write(tmp_path / "a.pgw", "0.1\n0\n0\n-0.1\n500000\n5000000\n")
    write(tmp_path / "a.prj", rasterio.CRS.from_epsg(32632).to_wkt())
    if name != "a.pgw" and name != "a.prj":
        with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 32, 24, 3, dtype="uint8", nodata=0, **UTM) as file:
            file.write(PIXELS.transpose(2, 0, 1))
        path = tmp_path / name.removesuffix(".aux.xml")
        rasterio.shutil.copy(file.name, path)

    def read():
        if small((info := describe(path)).shape):
            assert read_image(path).shape == (*info.shape, 3) and (info.gsd is None or 0 < info.gsd < np.inf)

    assert fuzz(
        tmp_path / name,
        damage_bytes if name == "a.jp2" else damage_text,
        read,
        25,
    )


def write_data(root, format):
    scenes = make_scenes(3)
    writer, place = {
        "visdrone": (write_visdrone, "annotations"),
        "yolo": (write_yolo, "labels"),
        "voc": (write_voc, "annotations"),
        "coco": (write_coco, "val.json"),
    }[format]
    writer(scenes, root / "images", root / place)
    if format == "yolo":
        write(root / "data.yaml", "path: .\nval: [list.txt]\nnc: 3\nnames:\n  0: car\n  1: van\n  2: bus\n")
        write(root / "list.txt", "".join(f"./images/{scene.name}.jpg\n" for scene in scenes))
    elif format == "voc":
        write(root / "classes.txt", "\n".join(CLASSES))
        write(root / "ImageSets/Main/val.txt", "\n".join(scene.name for scene in scenes))
    return root


@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("visdrone", "annotations/a000.txt"),
        *(("yolo", name) for name in ("labels/a000.txt", "data.yaml", "list.txt")),
        *(("voc", name) for name in ("annotations/a000.xml", "classes.txt", "ImageSets/Main/val.txt")),
        ("coco", "val.json"),
    ],
)
def test_annotations(tmp_path, format, name):
    root = write_data(tmp_path / "data", format)

    def read():
        """What is accepted must also be fit to inspect, score and write results for."""
        split = open_dataset(root).split()
        objects = Objects.of(split)
        assert np.isfinite(split.boxes).all() and (split.shapes > 0).all()
        split_problems(split, objects, list(image_faults(split).values()), 640), repeated_images([split])
        size_advice([objects], 640), split.identify()
        score(split, [FOUND] * len(split)).table()
        write_results(split, [FOUND] * len(split), tmp_path / "out")

    assert fuzz(root / name, damage_json if format == "coco" else damage_text, read, 100 if format == "coco" else 40)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("predictions.json", damage_json),
        ("ids.json", damage_json),
        ("submission.zip", damage_bytes),
        ("a000.txt", damage_text),
    ],
)
def test_results(tmp_path, name, damage):
    split = open_dataset(write_data(tmp_path / "data", "visdrone")).split()
    named, submission = write_results(split, [FOUND] * len(split), tmp_path)
    rows = [{key: row[key] for key in row if not key.endswith("name")} for row in json.loads(named.read_text())]
    write(tmp_path / "ids.json", json.dumps(rows))
    with zipfile.ZipFile(submission) as archive:
        archive.extract("a000.txt", tmp_path)
    assert fuzz(tmp_path / name, damage, lambda: score(split, read_results(tmp_path / name, split)).table(), 60)


@pytest.mark.parametrize(
    ("name", "damage"),
    [("predictions.json", damage_json), ("submission.zip", damage_bytes), ("Task1_car.txt", damage_text)],
)
def test_oriented_results(tmp_path, name, damage):
    split = outlined_split([[(turned(*ship[:5]), ship[5], 0) for ship in SHIPS]] * 2)
    _, submission = write_results(split, [oriented_detections(SHIPS)] * len(split), tmp_path)
    with zipfile.ZipFile(submission) as archive:
        archive.extract("Task1_car.txt", tmp_path)
    assert fuzz(tmp_path / name, damage, lambda: score(split, read_results(tmp_path / name, split)).table(), 40)


def test_dota_labels(tmp_path):
    rows = [" ".join(map(str, [*turned(*ship[:5]).round(1).ravel(), "car", n % 2])) for n, ship in enumerate(SHIPS)]
    for name in ("a", "b"):
        file = write(tmp_path / f"labelTxt/{name}.txt", "\n".join(["gsd:0.3", *rows]))
    found = [oriented_detections(SHIPS)] * 2
    assert fuzz(file, damage_text, lambda: score(open_dataset(file.parent).split(), found).table(), 40)


@pytest.mark.parametrize("name", ["scores.json", "history.json"])
def test_run_records(tmp_path, name):
    from sora_det.visualization.table_formats import WRITERS

    history = [{"epoch": 1, "loss": 2.5, "AP": 3.0, "AP50": 9.0}]
    extra = {"size": 640, "latency_ms": 9.5, "device": "cpu", "tile": "off", "weights": str(tmp_path / "best.pth")}
    write_run(tmp_path, objects={"car": 3}, history=history, extra=extra)

    def read():
        for _, writer in WRITERS.values():
            writer(make_tables([tmp_path]).main[0]).encode()

    refused = fuzz(tmp_path / name, damage_json, read, 100)
    assert bool(refused) == (name == "scores.json")  # a damaged history only loses the curves


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("kind", ["weights", "description", "checkpoint", "pickle"])
def test_tensor_files(tmp_path, kind):
    import safetensors.torch
    import torch

    from helpers.training_cases import ARCHITECTURE
    from sora_det.weights.files import check_fit, load_weights
    from sora_det.weights.spec import ModelSpec
    from sora_det.weights.transfer import read_source

    state, spec = {"a.weight": torch.ones(2, 3), "a.steps": torch.tensor(4)}, ModelSpec(ARCHITECTURE, CLASSES).to_json()
    path, part = tmp_path / ("a.pth" if kind in ("checkpoint", "pickle") else "a.safetensors"), tmp_path / kind
    torch.save({"meta": {"sora_det": spec}, "state_dict": state}, checkpoint := io.BytesIO())
    members = zipfile.ZipFile(checkpoint)
    clean = {
        "weights": safetensors.torch.save(state, {"sora_det": spec}),
        "description": spec.encode(),
        "checkpoint": checkpoint.getvalue(),
        "pickle": members.read("archive/data.pkl"),
    }
    part.write_bytes(clean[kind])

    def pack(data):
        """Inner parts get a sound container, so that their damage reaches the code that reads them."""
        if kind == "pickle":
            with zipfile.ZipFile(path, "w") as archive:
                for name in members.namelist():
                    archive.writestr(name, data if name.endswith(".pkl") else members.read(name))
        else:
            notes = {"sora_det": data.decode(errors="replace")}
            path.write_bytes(safetensors.torch.save(state, notes) if kind == "description" else data)
        return path

    def load():
        weights = load_weights(pack(part.read_bytes()))
        check_fit(path, weights.state, state)

    damage = damage_json if kind == "description" else damage_bytes
    assert fuzz(part, damage, load, 60) and fuzz(part, damage, lambda: read_source(pack(part.read_bytes())), 60)


def test_architectures(tmp_path):
    from helpers.training_cases import ARCHITECTURE, narrow_network
    from sora_det.weights.files import Weights
    from sora_det.weights.spec import ModelSpec

    path, state = write(tmp_path / "architecture", json.dumps(ARCHITECTURE)), narrow_network().state_dict()
    start = ModelSpec({}, CLASSES).to_json()

    def build():
        description = start.replace("{}", path.read_text(errors="replace"), 1)
        Weights(ModelSpec.from_json(description, path), state, path).build()

    assert fuzz(path, damage_json, build, 8)


def test_the_index_cache_gives_what_was_stored_or_reads_again(tmp_path, monkeypatch):
    monkeypatch.setenv("SORA_DET_CACHE", str(tmp_path))
    columns = {"rows": np.arange(3000).reshape(-1, 6), "counts": np.array([500])}

    def read():
        found = index_cache.cached_columns("test", [__file__], lambda: dict(columns))
        assert found.keys() == columns.keys() and all(np.array_equal(found[key], columns[key]) for key in columns)

    read()
    [entry] = tmp_path.rglob("*.npz")
    assert not fuzz(entry, damage_bytes, read, 150)


def test_a_journal_gives_its_first_entries_unchanged_and_can_go_on(tmp_path):
    journal = Journal(tmp_path, Source(__file__, "a", "a"), "")
    parts = [Part([(2.0, 3.0, 12.0, 14.0)], [0.9], [label]) for label in (0, 1)]
    journal.add(Begin(24, 32), *parts, End(True))

    def read():
        count = journal.load().count
        assert journal.begin == Begin(24, 32) or (journal.begin, count) == (None, 0)
        journal.add(*parts[count:])
        assert list(journal.load().parts()) == parts

    assert not fuzz(journal.path, damage_bytes, read, 150) and not fuzz(journal.path, damage_text, read, 150)


def test_a_journal_of_the_first_release_goes_on(tmp_path):
    journal = Journal(tmp_path, Source(__file__, "a", "a"), "")
    write(journal.path, '{"type":"Part","boxes":[[2.0,3.0,12.0,14.0]],"scores":[0.9],"labels":[0]}\n')
    journal.load().add(Part.of(FOUND))
    assert [len(part.scores) for part in journal.load().parts()] == [1, 2]
