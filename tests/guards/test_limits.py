"""Input past each limit of docs/limits.md is refused, in a process that has too little memory and time to take it."""

import io
import json
import os
import struct
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image

from helpers.dataset_cases import coco_content, make_scenes, write, write_visdrone
from helpers.training_cases import ARCHITECTURE
from sora_det.common.errors import UserError
from sora_det.datasets.dataset import open_dataset
from sora_det.datasets.readers import folders, layout, text
from sora_det.evaluation.results import read_results
from sora_det.media.images import read_image
from sora_det.weights.spec import ModelSpec

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs rlimits, sparse files and pipes")

GIB, ROW = 1 << 30, "1,1,2,2,1,1,0,0\n"
TRUTH = coco_content(make_scenes(1))
DETECTION = {"image_id": 0, "category_id": 1, "bbox": [1, 1, 5, 5], "score": 1}


def encoded(format, **options):
    Image.new("RGB", (16, 16)).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def holding(content):
    """`content` is called only when the file is made."""
    return lambda path: path.write_bytes(data.encode() if isinstance(data := content(), str) else data)


def sparse(start, size):
    def make(path):
        path.write_bytes(start)
        os.truncate(path, size)

    return make


def tiff(width, height, bands=1, tile=256, bits=8):
    """Only a header: no writer would make some of these."""
    tags = {256: width, 257: height, 258: bits, 259: 8, 262: 1, 277: bands, 322: tile, 323: tile, 324: 8, 325: 8}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return sparse(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries, 1 << 20)


def zipped(content, method=zipfile.ZIP_DEFLATED, name="a000.txt", claim=None):
    def make(path):
        with zipfile.ZipFile(path, "w", method, compresslevel=1) as archive:
            archive.writestr(name, content())
            if claim:
                archive.getinfo(name).file_size = claim

    return make


def weights(classes=("car",), tensors=1, **backbone):
    architecture = {**ARCHITECTURE, "backbone": {**ARCHITECTURE["backbone"], **backbone}}
    notes = {"sora_det": ModelSpec(architecture, classes).to_json()}

    def make(path):
        entries = {str(n): {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]} for n in range(tensors)}
        header = json.dumps({"__metadata__": notes, **entries}).encode()
        path.write_bytes(struct.pack("<Q", len(header)) + header)

    return make


def one_number_repeated(path):
    state = {"weight": torch.zeros(1).expand(1 << 20, 1 << 20)}
    torch.save({"meta": {"sora_det": ModelSpec(ARCHITECTURE, ("car",)).to_json()}, "state_dict": state}, path)


def many_scans():
    data = encoded("JPEG", progressive=True)
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * 600 + data[-2:]


def wide_video(path):
    frame = encoded("JPEG").replace(b"\x08\0\x10\0\x10", b"\x08" + struct.pack(">HH", 9000, 9000))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mjpeg", 25)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = 9000, 9000, "yuvj420p"
        packet = av.Packet(frame)
        packet.stream, packet.pts, packet.dts = stream, 0, 0
        container.mux(packet)


def yolo(content):
    def make(path):
        Image.new("RGB", (16, 16)).save(path.with_suffix(".png"))
        content(path)

    return make


def coco(**changes):
    return holding(lambda: json.dumps(TRUTH | {key: make() for key, make in changes.items()}))


def voc_names():
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox>"
    return f"<annotation>{''.join(f'<object><name>{n}</name>{box}</object>' for n in range(10_001))}</annotation>"


def laughs():
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))
    return f'<!DOCTYPE annotation [<!ENTITY e0 "ha">{entities}]><annotation>&e10;</annotation>'


def aliases():
    levels = "".join(f"l{n + 1}: &l{n + 1} [{f'*l{n},' * 10}]\n" for n in range(12))
    return f"l0: &l0 [a]\n{levels}val: .\nnames: *l12"


def nested_vrts(depth, sources, side=16):
    """Each names the next one `sources` times, and the last a PNG."""

    def make(path):
        path.with_name(str(depth)).write_bytes(PNG)
        for level in range(depth):
            source = f'<SimpleSource><SourceFilename relativeToVRT="1">{level + 1}</SourceFilename></SimpleSource>'
            band = f'<VRTRasterBand dataType="Byte">{source * sources}</VRTRasterBand>'
            text = f'<VRTDataset rasterXSize="{side}" rasterYSize="16">{band}</VRTDataset>'
            (path.with_name(str(level)) if level else path).write_text(text)

    return make


def beside_png(content):
    def make(path):
        path.with_name("a.png").write_bytes(PNG)
        content(path)

    return make


def endless(path):
    path.symlink_to("/dev/zero")


PNG = encoded("PNG")
# By name: the reader in capped.py, the file's name, what makes the file, and what the message must say.
CASES = {
    "pixels": (
        "image",
        "a.png",
        holding(lambda: PNG[:16] + struct.pack(">II", 60_000, 50_000) + PNG[24:]),
        "at most 268,435,456",
    ),
    "tiff pixels": ("image", "a.tif", tiff(20_000, 20_000), "at most 268,435,456"),
    **{
        f"{kind} bytes": ("image", "a", sparse(encoded(kind), 3 * GIB), "limit of 2 GiB")
        for kind in ("JPEG", "PNG", "WebP", "BMP")
    },
    "jpeg header": ("image", "a.jpg", sparse(b"\xff\xd8", GIB), "200,000 pieces"),
    "png header": ("image", "a.png", sparse(PNG[:33], GIB), "200,000 pieces"),
    "jpeg scans": ("image", "a.jpg", holding(many_scans), "over 500 scans"),
    "image pipe": ("image", "a.jpg", os.mkfifo, "pipe or a device"),
    "tile pixels": ("image", "a.tif", tiff(16, 16, tile=32_768), "pieces of over 268,435,456"),
    "tile bytes": ("raster", "a.tif", tiff(16, 16, bands=4000, tile=1024, bits=16), "4 GiB"),
    "bands": ("raster", "a.tif", tiff(16, 16, bands=60_000, tile=16), "60,000 bands"),
    "raster side": ("raster", "a.tif", tiff(3_000_000, 256), "over 2,000,000"),
    "raster pixels": ("raster", "a.tif", tiff(1_500_000, 1_500_000, tile=8192), "over 1,000,000,000,000"),
    "raster pipe": ("raster", "a.tif", os.mkfifo, "pipe or a device"),
    "vrt bytes": ("raster", "a.vrt", sparse(b"<VRTDataset>", 2 * GIB), "limit of 64 MiB"),
    "vrt entities": ("raster", "a.vrt", holding(lambda: laughs().replace("annotation", "VRTDataset")), "Entities"),
    "vrt side": ("raster", "a.vrt", nested_vrts(1, 1, side=3_000_000), "over 2,000,000"),
    "vrt depth": ("raster", "a.vrt", nested_vrts(6, 1), "over 4 deep"),
    "vrt sources": ("raster", "a.vrt", nested_vrts(4, 100), "over 500,000 sources"),
    "side file bytes": ("side file", "a.png.aux.xml", beside_png(sparse(b"<PAMDataset>", 2 * GIB)), "limit of 64 MiB"),
    "frame pixels": ("video", "a.mkv", wide_video, "over 67,108,864 pixels"),
    "visdrone bytes": ("data", "a.txt", sparse(ROW.encode() * 9, 2 * GIB), "limit of 64 MiB"),
    "visdrone boxes": ("data", "a.txt", holding(lambda: ROW * 1_000_001), "over 1,000,000 boxes"),
    "yolo bytes": ("folder", "a.txt", yolo(sparse(b"0 .5 .5 .1 .1\n" * 9, 2 * GIB)), "limit of 64 MiB"),
    "yolo boxes": ("folder", "a.txt", yolo(holding(lambda: "0 1 1 1 1\r" * 1_000_001)), "over 1,000,000 boxes"),
    "yaml bytes": ("data", "data.yaml", sparse(b"names: [a]", 2 * GIB), "limit of 1 MiB"),
    "yaml aliases": ("data", "data.yaml", holding(aliases), "should be text"),
    "yaml blank lines": ("folder", "a.yaml", holding(lambda: "\n" * 1_000_000), "holds no annotations"),
    "yaml classes": ("data", "data.yaml", holding(lambda: "nc: 99999999"), "classes: the limit is 10,000"),
    "yaml device": ("data", "data.yaml", holding(lambda: "val: /dev/zero\nnames: [a]"), "pipe or a device"),
    "label pipe": ("folder", "a.txt", os.mkfifo, "holds no annotations"),
    "voc bytes": ("data", "a.xml", sparse(b"<annotation>", 2 * GIB), "limit of 64 MiB"),
    "voc entities": ("data", "a.xml", holding(laughs), "declares entities"),
    "voc classes": ("data", "a.xml", holding(voc_names), "classes: the limit is 10,000"),
    "coco bytes": ("data", "a.json", sparse(b"{", 9 * GIB), "limit of 8 GiB"),
    "coco classes": (
        "data",
        "a.json",
        coco(categories=lambda: [{"id": n, "name": n} for n in range(10_001)]),
        "classes: the limit is 10,000",
    ),
    "class name": (
        "data",
        "a.json",
        coco(categories=lambda: [{"id": n, "name": str(n) * 1001} for n in (1, 2, 3)]),
        "1,000 letters",
    ),
    "result bytes": ("results", "a.json", sparse(b"[", 5 * GIB), "limit of 4 GiB"),
    "result device": ("results", "a.json", endless, "pipe or a device"),
    "result classes": (
        "results",
        "a.json",
        holding(lambda: json.dumps([DETECTION | {"category_name": str(n)} for n in range(10_001)])),
        "classes: the limit is 10,000",
    ),
    "result text": ("results", "a000.txt", sparse(ROW.encode(), 2 * GIB), "limit of 64 MiB"),
    "zip bytes": ("results", "a.zip", sparse(b"PK", 5 * GIB), "limit of 4 GiB"),
    "zip member": ("results", "a.zip", zipped(lambda: ROW, claim=GIB), "over 64 MiB"),
    "zip boxes": ("results", "a.zip", zipped(lambda: ROW * 1_000_001), "over 1,000,000 boxes"),
    "zip that lies": ("results", "a.zip", zipped(lambda: ROW * 100_000, claim=len(ROW)), "cannot be unpacked"),
    "zip method": ("results", "a.zip", zipped(lambda: ROW, zipfile.ZIP_BZIP2), "not compressed with deflate"),
    "Task1 bytes": ("results", "Task1_car.txt", sparse(b"", 5 * GIB), "limit of 4 GiB"),
    "Task1 line": ("results", "Task1_car.txt", sparse(b"", 2 * GIB), "line of over 65,536 bytes"),
    "Task1 zip": ("results", "a.zip", zipped(lambda: ROW, name="Task1_car.txt", claim=5 * GIB), "over 4 GiB"),
    "record bytes": ("record", "scores.json", sparse(b"{", 2 * GIB), "limit of 64 MiB"),
    **{
        f"{reader} {what}": (reader, *case)
        for reader in ("weights", "transfer")
        for what, case in {
            "bytes": ("a.safetensors", sparse(b"", 9 * GIB), "limit of 8 GiB"),
            "checkpoint bytes": ("a.pth", sparse(b"", 9 * GIB), "limit of 8 GiB"),
            "unpacked": ("a.pth", zipped(lambda: bytes(1 << 20), name="a/data.pkl"), "over 10 times its size"),
            "values": ("a.pth", one_number_repeated, "tensors take over 8 GiB"),
            "tensors": ("a.safetensors", weights(tensors=50_001), "over 50,000 tensors"),
        }.items()
    },
    "depth": ("weights", "a.safetensors", weights(depth=10**9), "far more layers"),
    "width": ("weights", "a.safetensors", weights(widths=[1 << 20] * 5), "does not fit"),
    "weights classes": (
        "weights",
        "a.safetensors",
        weights(tuple(map(str, range(10_001)))),
        "classes: the limit is 10,000",
    ),
    **{f"{kind} bytes": ("export", f"a.{kind}", sparse(b"", 3 * GIB), "limit of 2 GiB") for kind in ("onnx", "xml")},
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    root, jobs = tmp_path_factory.mktemp("limits"), []
    write(root / "truth.json", json.dumps(TRUTH))
    for number, (name, (reader, file_name, make, _)) in enumerate(CASES.items()):
        (path := root / str(number) / file_name).parent.mkdir()
        make(path)
        jobs.append((name, reader, str(path)))
    command = [
        sys.executable,
        Path(__file__).parents[1] / "helpers" / "capped.py",
        write(root / "jobs", json.dumps(jobs)),
    ]
    child = subprocess.run(command, capture_output=True, text=True, timeout=600)
    for _, _, path in jobs:  # they take no room, but would for whatever copies the folder
        os.unlink(path)
    found = {name: rest for name, *rest in map(json.loads, child.stdout.splitlines())}
    return lambda name: (
        found.get(name) or pytest.fail(f"the child ended with {child.returncode}: {child.stderr[-500:]}")
    )


@pytest.mark.parametrize("name", CASES)
def test_input_past_a_limit_is_refused(outcomes, name):
    outcome, seconds = outcomes(name)
    print(f"{seconds:.2f} s of CPU time: {outcome}")
    assert outcome.startswith("UserError: /") and CASES[name][3] in outcome


def test_boxes_are_counted_in_every_format_and_over_a_split(tmp_path, monkeypatch):
    """At their real values, these limits would take JSON files of gigabytes."""
    ground_truth = write(tmp_path / "truth.json", json.dumps(TRUTH))
    results = write(tmp_path / "results.json", json.dumps([DETECTION] * 4))
    for module in (layout, text):
        monkeypatch.setattr(module, "MAX_BOXES_PER_IMAGE", 3)
    with pytest.raises(UserError, match=r"results\.json: has over 3 boxes"):
        read_results(results, open_dataset(ground_truth).split())
    task1 = write(tmp_path / "Task1_car.txt", "a000 0.5 0 0 9 0 9 9 0 9\n" * 4)
    with pytest.raises(UserError, match=r"Task1_car\.txt: has over 3 boxes"):
        read_results(task1, open_dataset(ground_truth).split())
    monkeypatch.setattr(layout, "MAX_BOXES_PER_IMAGE", 2)
    with pytest.raises(UserError, match=r"a000\.jpg: has over 2 boxes"):
        open_dataset(ground_truth).split()

    monkeypatch.undo()
    scenes = make_scenes(5)
    write_visdrone(scenes, tmp_path / "data/images", tmp_path / "data/annotations")
    monkeypatch.setattr(text, "_BATCH_LINES", 2)
    monkeypatch.setattr(layout, "MAX_BOXES", total := sum(len(scene.objects) for scene in scenes))
    assert np.diff(open_dataset(tmp_path / "data").split().offsets).tolist() == [len(scene.objects) for scene in scenes]
    monkeypatch.setattr(layout, "MAX_BOXES", total - 1)
    with pytest.raises(UserError, match=f"over {total - 1} boxes"):
        open_dataset(tmp_path / "data").split()


def test_folders_and_a_rasters_pieces_are_counted(tmp_path, monkeypatch):
    for name in "abc":
        (tmp_path / name).mkdir()
    monkeypatch.setattr(folders, "MAX_FOLDERS", 2)
    with pytest.raises(UserError, match="over 2 folders"):
        open_dataset(tmp_path)
    monkeypatch.setattr("sora_det.media.raster_files.MAX_BLOCKS", 3)
    tiff(512, 512)(tmp_path / "a.tif")
    with pytest.raises(UserError, match="over 3 pieces"):
        read_image(tmp_path / "a.tif")


def test_results_may_still_come_through_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "results")
    threading.Thread(target=pipe.write_text, args=[json.dumps([DETECTION])], daemon=True).start()
    [found] = read_results(pipe, open_dataset(write(tmp_path / "truth.json", json.dumps(TRUTH))).split())
    assert found.boxes.tolist() == [[1, 1, 6, 6]]
