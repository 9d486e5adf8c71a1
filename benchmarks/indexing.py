"""Time the indexing of 100,000 annotation files in each format, the first and the second time.

    python benchmarks/indexing.py [--files 100000] [--folder D] [--formats visdrone yolo voc] [--peer]

The data is generated: 54 objects per VisDrone and YOLO file and 8 per XML file, the averages of VisDrone and DIOR.
It is kept in --folder, if given, for the next run. The files are in the operating system's cache in both runs.
Each time covers `open_dataset(path).split()` in a new process, with reading the images' sizes where the format
lacks them. --peer also times Ultralytics' scan of the YOLO files; --photos times JPEG decoding beside OpenCV.
"""

from __future__ import annotations

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
from PIL import Image

OURS = "from sora_det.datasets.dataset import open_dataset", "len(open_dataset(root).split())"
PEER = (
    "from ultralytics.data.dataset import YOLODataset",
    "len(YOLODataset(root + '/images', data={'names': dict(enumerate('abcdefghij')), 'channels': 3}, augment=False))",
)
SUFFIXES = {"visdrone": "annotations/{}.txt", "yolo": "labels/{}.txt", "voc": "Annotations/{}.xml"}
WIDTH, HEIGHT = 1360, 765
SETTLING_SECONDS = 2
"""Files are not cached while they are brand new."""


def annotation(format: str, rng: np.random.Generator) -> str:
    count = rng.poisson(8 if format == "voc" else 54)
    rows = rng.integers((0, 0, 4, 4, 0), (WIDTH - 90, HEIGHT - 90, 90, 90, 10), (count, 5)).tolist()
    if format == "visdrone":
        return "".join(f"{x},{y},{w},{h},1,{c + 1},0,0\n" for x, y, w, h, c in rows)
    if format == "yolo":
        return "".join(
            f"{c} {(x + w / 2) / WIDTH:.6f} {(y + h / 2) / HEIGHT:.6f} {w / WIDTH:.6f} {h / HEIGHT:.6f}\n"
            for x, y, w, h, c in rows
        )
    objects = "".join(
        f"\t<object>\n\t\t<name>class{c}</name>\n\t\t<pose>Unspecified</pose>\n\t\t<bndbox>\n\t\t\t<xmin>{x}</xmin>\n"
        f"\t\t\t<ymin>{y}</ymin>\n\t\t\t<xmax>{x + w}</xmax>\n\t\t\t<ymax>{y + h}</ymax>\n\t\t</bndbox>\n\t</object>\n"
        for x, y, w, h, c in rows
    )
    size = f"\t<size>\n\t\t<width>{WIDTH}</width>\n\t\t<height>{HEIGHT}</height>\n\t\t<depth>3</depth>\n\t</size>\n"
    return f"<annotation>\n\t<filename>a.jpg</filename>\n{size}\t<segmented>0</segmented>\n{objects}</annotation>\n"


def generate(root: Path, format: str, files: int) -> None:
    """The images are hard links to a few blank ones, to spare the disk; only their headers are read."""
    rng = np.random.default_rng(0)
    texts = [annotation(format, rng) for _ in range(min(files, 1000))]
    blank = io.BytesIO()
    Image.new("L", (WIDTH, HEIGHT)).save(blank, "JPEG")
    for folder in ("images", Path(SUFFIXES[format]).parent):
        (root / folder).mkdir(parents=True)
    (root / "classes.txt").write_text("".join(f"class{number}\n" for number in range(10)))
    for index in range(files):
        image = root / "images" / f"{index:07}.jpg"
        if index % 1000:
            os.link(image.with_stem(f"{index - index % 1000:07}"), image)
        else:
            image.write_bytes(blank.getvalue())
        (root / SUFFIXES[format].format(image.stem)).write_text(texts[index % len(texts)])


def twice(code: tuple[str, str], root: Path, files: int) -> list[float]:
    """Seconds for the first and the second run, without imports."""
    script = (
        f"import sys, time; {code[0]}; root = sys.argv[1]; t = time.time(); n = {code[1]}; print(n, time.time() - t)"
    )
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "SORA_DET_CACHE": cache, "YOLO_VERBOSE": "false", "YOLO_OFFLINE": "true"}
        (root / "labels.cache").unlink(missing_ok=True)
        for _ in range(2):
            *_, count, taken = subprocess.check_output([sys.executable, "-c", script, root], env=environment).split()
            assert int(count) == files
            seconds.append(float(taken))
    return seconds


def time_decoding(photos: Path) -> None:
    import cv2

    from sora_det.media.images import read_image, verify_image

    paths = [str(path) for path in sorted(photos.glob("*.jpg"))[:100]]
    readers = {"OpenCV": lambda path: cv2.imread(path, cv2.IMREAD_COLOR_RGB), "read": read_image, "check": verify_image}
    taken = {
        name: min(timeit.repeat(lambda read=read: [read(path) is None for path in paths], number=1, repeat=3))
        for name, read in readers.items()
    }
    for name, seconds in taken.items():
        print(
            f"{name:<12}{1000 * seconds / len(paths):6.2f} ms per JPEG, {taken['OpenCV'] / seconds:.2f}x OpenCV's speed"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--formats", nargs="*", choices=SUFFIXES, default=list(SUFFIXES))
    parser.add_argument("--peer", action="store_true")
    parser.add_argument("--photos", type=Path, metavar="FOLDER")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for format in args.formats:
            root = (args.folder or Path(scratch)).absolute() / f"{format}-{args.files}"
            if not root.exists():
                generate(root, format, args.files)
                time.sleep(SETTLING_SECONDS)
            for path in root.glob("*/*"):  # into the operating system's cache
                path.read_bytes()
            first, second = twice(OURS, root, args.files)
            print(f"{format:<12}first {first:6.2f} s, second {second:6.2f} s", flush=True)
            if args.peer and format == "yolo":
                theirs = twice(PEER, root, args.files)
                ratios = f"{theirs[0] / first:.1f}x and {theirs[1] / second:.1f}x as long"
                print(f"{'Ultralytics':<12}first {theirs[0]:6.2f} s, second {theirs[1]:6.2f} s: {ratios}")
    if args.photos:
        time_decoding(args.photos)


if __name__ == "__main__":
    main()
