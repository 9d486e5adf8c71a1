"""Time the indexing of each annotation format, the first and the second time, in seconds of CPU.

    python benchmarks/indexing.py [--files 100000] [--folder D] [--formats yolo cvat] [--peer]

The data is generated: 54 objects per VisDrone and YOLO image, as in VisDrone, and 10 in the other formats, which at
100,000 images makes a million boxes. It is kept in --folder, if given, for the next run. Each time covers opening the
data, reading its split and accounting for its files, in a new process, with reading the images' sizes where the
format lacks them. --peer also times Ultralytics' scan of the YOLO files.
"""

from __future__ import annotations

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

OURS = (
    "from sora_det.datasets.dataset import open_dataset",
    "len((data := open_dataset(root)).split()); data.notes()",
)
PEER = (
    "from ultralytics.data.dataset import YOLODataset",
    "len(YOLODataset(root + '/images', data={'names': dict(enumerate('abcdefghij')), 'channels': 3}, augment=False))",
)
WIDTH, HEIGHT = 1360, 765
SETTLING_SECONDS = 2
"""Files are not cached while they are brand new."""

Row = tuple[int, int, int, int, int]


def voc_object(x: int, y: int, w: int, h: int, c: int) -> str:
    return (
        f"\t<object>\n\t\t<name>class{c}</name>\n\t\t<pose>Unspecified</pose>\n\t\t<bndbox>\n\t\t\t<xmin>{x}</xmin>\n"
        f"\t\t\t<ymin>{y}</ymin>\n\t\t\t<xmax>{x + w}</xmax>\n\t\t\t<ymax>{y + h}</ymax>\n\t\t</bndbox>\n\t</object>\n"
    )


def label_studio_result(x: int, y: int, w: int, h: int, c: int) -> dict[str, object]:
    value = {"x": x / WIDTH * 100, "y": y / HEIGHT * 100, "width": w / WIDTH * 100, "height": h / HEIGHT * 100}
    size = {"original_width": WIDTH, "original_height": HEIGHT}
    return {"type": "rectanglelabels", **size, "value": value | {"rotation": 0, "rectanglelabels": [f"class{c}"]}}


def record(format: str, rows: list[Row]) -> str:
    """One image's annotations. NAME and NUMBER stand for the image's."""
    if format == "visdrone":
        return "".join(f"{x},{y},{w},{h},1,{c + 1},0,0\n" for x, y, w, h, c in rows)
    if format == "yolo":
        return "".join(
            f"{c} {(x + w / 2) / WIDTH:.6f} {(y + h / 2) / HEIGHT:.6f} {w / WIDTH:.6f} {h / HEIGHT:.6f}\n"
            for x, y, w, h, c in rows
        )
    if format == "voc":
        size = f"\t<size>\n\t\t<width>{WIDTH}</width>\n\t\t<height>{HEIGHT}</height>\n\t</size>\n"
        return f"<annotation>\n{size}{''.join(voc_object(*row) for row in rows)}</annotation>\n"
    if format == "dota":
        return "".join(f"{x} {y} {x + w} {y} {x + w} {y + h} {x} {y + h} class{c} 0\n" for x, y, w, h, c in rows)
    if format == "labelme":
        shapes = [
            {"label": f"class{c}", "points": [[x, y], [x + w, y + h]], "shape_type": "rectangle"}
            for x, y, w, h, c in rows
        ]
        return json.dumps({"shapes": shapes, "imageHeight": HEIGHT, "imageWidth": WIDTH}, indent=2)
    if format == "coco":
        return ",".join(f'{{"image_id":NUMBER,"category_id":{c},"bbox":{box}}}' for *box, c in rows)
    if format == "cvat":
        boxes = (f'<box label="class{c}" xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}"/>\n' for x, y, w, h, c in rows)
        return f'<image name="NAME" width="{WIDTH}" height="{HEIGHT}">\n{"".join(boxes)}</image>'
    if format == "labelstudio":
        results = [label_studio_result(*row) for row in rows]
        return json.dumps({"annotations": [{"result": results}], "data": {"image": "/data/local-files/?d=images/NAME"}})
    if format == "csv":
        return "\n".join(f"NAME,{x},{y},{x + w},{y + h},class{c}" for x, y, w, h, c in rows)
    return "\n".join(f"NUMBER,{track},{x},{y},{w},{h},1,1,1" for track, (x, y, w, h, _) in enumerate(rows))


PER_IMAGE = {
    "visdrone": "annotations/{}.txt",
    "yolo": "labels/{}.txt",
    "voc": "Annotations/{}.xml",
    "dota": "labelTxt/{}.txt",
    "labelme": "labels/{}.json",
}
ONE_FILE = {  # its name, what parts the images' records, and what stands around them
    "coco": ("instances.json", ",", "", "]}"),
    "cvat": ("annotations.xml", "\n", "<annotations>", "</annotations>"),
    "labelstudio": ("export.json", ",", "[", "]"),
    "csv": ("boxes.csv", "\n", "image_path,xmin,ymin,xmax,ymax,label\n", ""),
    "mot": ("gt/gt.txt", "\n", "", ""),
}


def generate_images(folder: Path, names: list[str]) -> None:
    """Hard links to a few blank images, to spare the disk; only their headers are read."""
    blank = io.BytesIO()
    Image.new("L", (WIDTH, HEIGHT)).save(blank, "JPEG")
    folder.mkdir(parents=True)
    for index, name in enumerate(names):
        if index % 1000:
            os.link(f"{folder}/{names[index - index % 1000]}", f"{folder}/{name}")
        else:
            (folder / name).write_bytes(blank.getvalue())


def generate(root: Path, format: str, files: int) -> None:
    rng, names = np.random.default_rng(0), [f"{number:07}.jpg" for number in range(1, files + 1)]
    if not (images := root.with_name(f"images-{files}")).exists():
        generate_images(images, names)
    label_path = root / (PER_IMAGE.get(format) or ONE_FILE[format][0])
    label_path.parent.mkdir(parents=True)
    (root / "images").symlink_to(images)
    counts = rng.poisson(54, 1000) if format in ("visdrone", "yolo") else [10] * 1000
    limits = (0, 0, 4, 4, 0), (WIDTH - 90, HEIGHT - 90, 90, 90, 10)
    texts = [record(format, rng.integers(*limits, (count, 5)).tolist()) for count in counts]
    if format in PER_IMAGE:
        (root / "classes.txt").write_text("".join(f"class{number}\n" for number in range(10)))
        for index, name in enumerate(names):
            with open(str(label_path).format(name[:-4]), "w") as file:
                file.write(texts[index % 1000])
        return
    _, separator, start, end = ONE_FILE[format]
    if format == "coco":
        listed = [{"id": n, "file_name": name, "width": WIDTH, "height": HEIGHT} for n, name in enumerate(names, 1)]
        categories = [{"id": number, "name": f"class{number}"} for number in range(10)]
        start = json.dumps({"images": listed, "categories": categories})[:-1] + ',"annotations":['
    records = (texts[n % 1000].replace("NAME", name).replace("NUMBER", str(n)) for n, name in enumerate(names, 1))
    label_path.write_text(start + separator.join(records) + end)


def twice(code: tuple[str, str], root: Path, files: int) -> list[float]:
    """CPU seconds for the first and the second run, without imports."""
    script = (
        f"import sys; from time import process_time as now; {code[0]}; root = sys.argv[1]; "
        f"t = now(); n = {code[1]}; print(n, now() - t)"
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--formats", nargs="*", choices=[*PER_IMAGE, *ONE_FILE], default=[*PER_IMAGE, *ONE_FILE])
    parser.add_argument("--peer", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for format in args.formats:
            root = (args.folder or Path(scratch)).absolute() / f"{format}-{args.files}"
            if not root.exists():
                generate(root, format, args.files)
                time.sleep(SETTLING_SECONDS)
            first, second = twice(OURS, root, args.files)
            print(f"{format:<12}first {first:6.2f} s, second {second:6.2f} s", flush=True)
            if args.peer and format == "yolo":
                theirs = twice(PEER, root, args.files)
                ratios = f"{theirs[0] / first:.1f}x and {theirs[1] / second:.1f}x as long"
                print(f"{'Ultralytics':<12}first {theirs[0]:6.2f} s, second {theirs[1]:6.2f} s: {ratios}")


if __name__ == "__main__":
    main()
