"""One small set of scenes, written out in every annotation format. The scenes are the answer that readers must give."""

import json
from dataclasses import dataclass

import numpy as np
from PIL import Image

CLASSES = ("car", "van", "bus")
VISDRONE_IDS = {"car": 4, "van": 5, "bus": 9}


@dataclass
class Scene:
    name: str
    pixels: np.ndarray
    objects: list  # of (class name, left, top, right, bottom)

    @property
    def size(self):
        return self.pixels.shape[1], self.pixels.shape[0]

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(self.pixels).save(folder / f"{self.name}.jpg")


def make_scenes(count, prefix="a", seed=0):
    """Every class occurs in the first scene, and the second has no objects."""
    rng = np.random.default_rng([seed, *prefix.encode()])
    scenes = []
    for index in range(count):
        height, width = rng.integers(40, 90, 2).tolist()
        objects = []
        for place in range({0: 3, 1: 0}.get(index, rng.integers(1, 5))):
            left, top, wide, high = rng.integers(2, 20, 4).tolist()
            objects.append((CLASSES[(index + place) % 3], left, top, left + wide, top + high))
        scenes.append(Scene(f"{prefix}{index:03}", rng.integers(0, 256, (height, width, 3), np.uint8), objects))
    return scenes


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def write_visdrone(scenes, images, annotations):
    for scene in scenes:
        scene.save(images)
        rows = [f"{x},{y},{r - x},{b - y},1,{VISDRONE_IDS[name]},0,0\n" for name, x, y, r, b in scene.objects]
        write(annotations / f"{scene.name}.txt", "".join(rows))


def write_yolo(scenes, images, labels):
    for scene in scenes:
        scene.save(images)
        w, h = scene.size
        rows = [
            f"{CLASSES.index(name)} {(x + r) / 2 / w:.6f} {(y + b) / 2 / h:.6f} {(r - x) / w:.6f} {(b - y) / h:.6f}\n"
            for name, x, y, r, b in scene.objects
        ]
        write(labels / f"{scene.name}.txt", "".join(rows))


def write_voc(scenes, images, annotations):
    for scene in scenes:
        scene.save(images)
        objects = [
            f"<object><name>{name}</name><difficult>0</difficult>"
            f"<bndbox><xmin>{x}</xmin><ymin>{y}</ymin><xmax>{r}</xmax><ymax>{b}</ymax></bndbox></object>\n"
            for name, x, y, r, b in scene.objects
        ]
        size = "<size><width>{}</width><height>{}</height></size>".format(*scene.size)
        write(annotations / f"{scene.name}.xml", f"<annotation>\n{size}\n{''.join(objects)}</annotation>\n")


def coco_content(scenes, ids=(1, 2, 3)):
    ids = dict(zip(CLASSES, ids, strict=True))
    rows = [(index, *row) for index, scene in enumerate(scenes) for row in scene.objects]
    return {
        "images": [
            {"id": index, "file_name": f"{scene.name}.jpg", "width": scene.size[0], "height": scene.size[1]}
            for index, scene in enumerate(scenes)
        ],
        "categories": [{"id": number, "name": name} for name, number in ids.items()],
        "annotations": [
            {"id": number, "image_id": index, "category_id": ids[name], "bbox": [x, y, r - x, b - y]}
            for number, (index, name, x, y, r, b) in enumerate(rows)
        ],
    }


def write_coco(scenes, images, path, ids=(1, 2, 3)):
    for scene in scenes:
        scene.save(images)
    write(path, json.dumps(coco_content(scenes, ids), indent=1))


def assert_holds(split, scenes):
    """The split has these scenes' images, sizes and objects, and nothing else."""
    assert len(split) == len(scenes)
    for index, scene in enumerate(scenes):
        with Image.open(split.paths[index]) as image:
            assert image.filename.lower().rpartition(".")[0].endswith(scene.name.lower())
        assert tuple(split.shapes[index]) == scene.pixels.shape[:2]
        boxes, labels = split.objects(index)
        assert [split.classes[label].lower() for label in labels] == [row[0] for row in scene.objects]
        np.testing.assert_allclose(boxes, np.reshape([row[1:] for row in scene.objects], (-1, 4)), atol=1e-3)


def write_dota(scenes, images, labels):
    for scene in scenes:
        scene.save(images)
        rows = [f"{x} {y} {r} {y} {r} {b} {x} {b} {name} 0\n" for name, x, y, r, b in scene.objects]
        write(labels / f"{scene.name}.txt", "imagesource:GoogleEarth\ngsd:0.25\n" + "".join(rows))


def write_labelme(scenes, images, labels):
    for scene in scenes:
        scene.save(images)
        shapes = [
            {"label": n, "points": [[r, y], [x, b]], "shape_type": "rectangle"} for n, x, y, r, b in scene.objects
        ]
        content = {"shapes": shapes, "imagePath": f"{scene.name}.jpg", "imageWidth": scene.size[0]}
        write(labels / f"{scene.name}.json", json.dumps(content | {"imageHeight": scene.size[1]}, indent=1))


def write_cvat(scenes, images, path):
    labels = "".join(f"<label><name>{name}</name></label>" for name in CLASSES)
    lines = ["<annotations>", f"<meta><task><labels>{labels}</labels></task></meta>"]
    for scene in scenes:
        scene.save(images)
        lines.append('<image name="{}.jpg" width="{}" height="{}">'.format(scene.name, *scene.size))
        lines += ['<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(*row) for row in scene.objects]
        lines.append("</image>")
    write(path, "\n".join([*lines, "</annotations>\n"]))


def label_studio_tasks(scenes):
    def result(size, name, x, y, r, b):
        percent = (100 * np.array([x, y, r - x, b - y]) / (size * 2)).tolist()
        value = dict(zip(("x", "y", "width", "height"), percent, strict=True)) | {"rectanglelabels": [name]}
        return {"type": "rectanglelabels", "original_width": size[0], "original_height": size[1], "value": value}

    return [
        {
            "annotations": [{"result": [result(scene.size, *row) for row in scene.objects]}],
            "data": {"image": f"/data/upload/3/0a1b2c3d-{scene.name}.jpg"},
        }
        for scene in scenes
    ]


def write_label_studio(scenes, images, path):
    for scene in scenes:
        scene.save(images)
    write(path, json.dumps(label_studio_tasks(scenes), indent=1))


def write_csv(scenes, images, path):
    lines = ["image_path,xmin,ymin,xmax,ymax,label"]
    for scene in scenes:
        scene.save(images)
        lines += [f"{scene.name}.jpg,{x},{y},{r},{b},{n}" for n, x, y, r, b in scene.objects or [("car", 0, 0, 0, 0)]]
    write(path, "\n".join([*lines, ""]))


WRITERS = {
    "visdrone": (write_visdrone, "annotations"),
    "yolo": (write_yolo, "labels"),
    "voc": (write_voc, "Annotations"),
    "dota": (write_dota, "labelTxt"),
    "labelme": (write_labelme, "json"),
    "coco": (write_coco, "boxes.json"),
    "cvat": (write_cvat, "annotations.xml"),
    "labelstudio": (write_label_studio, "export.json"),
    "csv": (write_csv, "boxes.csv"),
}
"""Each format's writer, and where its labels go beside `images`."""


def write_data(format, scenes, root):
    writer, labels = WRITERS[format]
    writer(scenes, root / "images", root / labels)
    if format == "yolo":
        write(root / "classes.txt", "\n".join(CLASSES))
    return root
