"""The shapes of each format, against hand-worked values."""

import json
import math
import pickle
import random

import numpy as np
import pytest
from PIL import Image

from helpers.dataset_cases import WRITERS, assert_holds, label_studio_tasks, make_scenes, write, write_data
from sora_det.common.errors import UserError
from sora_det.datasets.annotations import Kind
from sora_det.datasets.dataset import open_dataset

# A ship of 80 x 16 px about (80, 68), turned clockwise by 30 degrees, in an image of 200 x 100 px.
COS, SIN = math.cos(math.pi / 6), 0.5
CORNERS = np.array([[-40, -8], [40, -8], [40, 8], [-40, 8]]) @ [[COS, SIN], [-SIN, COS]] + (80, 68)
FLAT = CORNERS.ravel().tolist()
SIZE = {"original_width": 200, "original_height": 100}


def read(root, name, content, images=("a.jpg",)):
    for image in images:
        (root / image).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (200, 100)).save(root / image)
    write(root / name, content if isinstance(content, str) else json.dumps(content))
    dataset = open_dataset(root)
    return dataset.split(), {note.message: note.count for note in dataset.notes()}


def tags(names, values):
    return "".join(f"<{name}>{value}</{name}>" for name, value in zip(names, values, strict=True))


def voc(shape, name="ship"):
    return f"<annotation><object><name>{name}</name>{shape}</object></annotation>"


def cvat(shapes):
    return f'<annotations><image name="a.jpg" width="200" height="100">\n{shapes}</image></annotations>'


def task(*results):
    return [{"data": {"image": "s3://bucket/a.jpg?signed=1"}, "annotations": [{"result": [SIZE | r for r in results]}]}]


def coco(*rows, names=("ship",)):
    rows = [{"image_id": 1, "category_id": 0, "bbox": [40, 60, 80, 16]} | row for row in rows]
    categories = [{"id": number, "name": name} for number, name in enumerate(names)]
    return {"images": [{"id": 1, "file_name": "a.jpg"}], "categories": categories, "annotations": rows}


TURNED = {"x": FLAT[0] / 2, "y": FLAT[1], "width": 40, "height": 16, "rotation": 30, "rectanglelabels": ["ship"]}
DIOR_TAGS = [f"{a}_{c}" for c in ("left_top", "right_top", "right_bottom", "left_bottom") for a in "xy"]
UPRIGHT = f"<bndbox>{tags(('xmin', 'ymin', 'xmax', 'ymax'), (40, 60, 120, 76))}</bndbox>"
ROTATED = {
    "roLabelImg": (
        "a.xml",
        voc(f"<robndbox>{tags(('cx', 'cy', 'w', 'h', 'angle'), (80, 68, 80, 16, math.pi / 6))}</robndbox>"),
    ),
    "CVAT's VOC": (
        "a.xml",
        voc(f"{UPRIGHT}<attributes><attribute>{tags(('name', 'value'), ('rotation', 30))}</attribute></attributes>"),
    ),
    "CVAT": ("all.xml", cvat('<box label="ship" xtl="40" ytl="60" xbr="120" ybr="76" rotation="30"/>')),
    "CVAT's COCO": ("all.json", coco({"attributes": {"rotation": 30}})),
    "Label Studio": ("all.json", task({"type": "rectanglelabels", "value": TURNED})),
    "X-AnyLabeling": ("a.json", {"shapes": [{"label": "ship", "shape_type": "rotation", "points": CORNERS.tolist()}]}),
}
OUTLINED = {
    "DOTA": ("a.txt", " ".join(map(str, [*FLAT, "ship"]))),
    "YOLO": ("a.txt", " ".join(map(str, [0, *(CORNERS / (200, 100)).ravel()]))),
    "DroneVehicle": ("a.xml", voc(f"<polygon>{tags([a + n for n in '1234' for a in 'xy'], FLAT)}</polygon>")),
    "DIOR-R": ("a.xml", voc(f"<robndbox>{tags(DIOR_TAGS, FLAT)}</robndbox>")),
    "FAIR1M": (
        "a.xml",
        "<annotation><objects><object><possibleresult><name>ship</name></possibleresult><points>"
        + tags(["point"] * 5, [f"{x},{y}" for x, y in CORNERS[[0, 1, 2, 3, 0]]])
        + "</points></object></objects></annotation>",
    ),
    "CVAT": ("all.xml", cvat(f'<polygon label="ship" points="{";".join(f"{x},{y}" for x, y in CORNERS)}"/>')),
    "COCO": ("all.json", coco({"segmentation": [FLAT], "bbox": [*CORNERS.min(0), *np.ptp(CORNERS, axis=0)]})),
    "Label Studio": ("all.json", task({"type": "polygonlabels", "value": {"points": (CORNERS / (2, 1)).tolist()}})),
    "LabelMe": ("a.json", {"shapes": [{"label": "ship", "points": CORNERS.tolist()}]}),
    "WKT": ("all.csv", f'image_path,geometry\na.jpg,"POLYGON (({", ".join(f"{x} {y}" for x, y in CORNERS)}))"'),
}
POINTS = {
    "CVAT": ("all.xml", cvat('<points label="tree" points="30,40"/>')),
    "COCO": ("all.json", coco({"bbox": [30, 40, 0, 0]})),
    "YOLO": ("a.txt", "0 0.15 0.4 0 0"),
    "Label Studio": ("all.json", task({"type": "keypointlabels", "value": {"x": 15, "y": 40, "width": 1}})),
    "LabelMe": ("a.json", {"shapes": [{"label": "tree", "shape_type": "point", "points": [[30, 40]]}]}),
    "CSV": ("all.csv", "images,x,y,labels\na.jpg,30,40,1"),
}


@pytest.mark.parametrize(("name", "content"), [*ROTATED.values(), *OUTLINED.values()], ids=[*ROTATED, *OUTLINED])
def test_outlines_are_kept_and_enclosed(tmp_path, name, content):
    split = pickle.loads(pickle.dumps(read(tmp_path, name, content)[0].subset([0, 0])))
    np.testing.assert_allclose(split.polygons[1], CORNERS)
    np.testing.assert_allclose(split.boxes[1], [*CORNERS.min(0), *CORNERS.max(0)])
    if (name, content) in ROTATED.values():
        np.testing.assert_allclose(split.angles, math.pi / 6)
    else:
        assert split.angles is None


@pytest.mark.parametrize(("name", "content"), POINTS.values(), ids=POINTS)
def test_points(tmp_path, name, content):
    split, _ = read(tmp_path, name, content)
    assert (split.geometry, split.objects(0)[0].tolist()) == ("point", [[30, 40, 30, 40]])


def test_cvat_shapes(tmp_path):
    shapes = (
        '<ellipse label="a" cx="50" cy="50" rx="20" ry="10" rotation="90"/><mask label="a" left="3" top="4" width="5" '
        'height="6" rle="0, 30"/><box label="a" xtl="1" ytl="1" xbr="2" ybr="2"><attribute name="difficult">true'
        '</attribute></box><points label="a" points="1,2;3,4"/><polyline label="a" points="1,2;3,4"/>'
    )
    split, notes = read(tmp_path, "all.xml", cvat(shapes))
    np.testing.assert_allclose(split.boxes, [[40, 30, 60, 70], [3, 4, 8, 10], [1, 1, 2, 2]])
    assert split.kinds.tolist() == [0, 0, Kind.DIFFICULT] and sorted(notes.values()) == [1, 2]
    with pytest.raises(UserError, match=r"all.xml, line 2: the <box> cannot be read \(it has no 'ytl'"):
        read(tmp_path, "all.xml", cvat('<box label="a" xtl="1"/>'))


def test_cvat_video(tmp_path):
    boxes = "".join(
        f'<box frame="{frame}" outside="{outside}" xtl="{x}" ytl="0" xbr="{x + 5}" ybr="5"/>'
        for frame, outside, x in ((1, 0, 10), (3, 0, 30), (4, 1, 30))
    )
    text = f'<annotations><meta><task><size>6</size></task></meta><track label="car">{boxes}</track></annotations>'
    with pytest.raises(UserError, match="ffmpeg"):
        read(tmp_path, "annotations.xml", text, ())
    split, _ = read(tmp_path, "annotations.xml", text, [f"images/frame_{n:06}.png" for n in range(1, 6)])
    assert [split.objects(n)[0][:, 0].tolist() for n in range(5)] == [[10], [20], [30], [], []]


def test_cvat_project_subsets(tmp_path):
    images = "".join(
        f'<image name="a.jpg" subset="{subset}"><box label="a" xtl="{n}" ytl="0" xbr="9" ybr="9"/></image>'
        for n, subset in enumerate(("Train", "Validation"))
    )
    read(
        tmp_path,
        "annotations.xml",
        f"<annotations>{images}</annotations>",
        ["images/Train/a.jpg", "images/Validation/a.jpg"],
    )
    splits = open_dataset(tmp_path).for_training()
    assert [(each.paths[0].split("images")[-1][1:], each.boxes[0, 0]) for each in splits] == [
        ("Train/a.jpg", 0),
        ("Validation/a.jpg", 1),
    ]


@pytest.mark.parametrize(
    ("name", "rows", "frames", "classes"),
    [
        (
            "annotations/s.txt",
            "3,0,5,6,7,8,1,4,0,0\n1,1,1,2,3,4,1,4,0,0\n1,2,9,9,9,9,0,0,0,0",
            "sequences/s/{:07}.jpg",
            10,
        ),
        ("s/gt/gt.txt", "3,1,5,6,7,8,1,1,0.5\n1,2,1,2,3,4,1,1,1\n1,3,9,9,9,9,0,7,1", "s/img1/{:06}.jpg", 1),
        (
            "gt/gt.txt",
            "3,1,5,6,7,8,1,-1,-1,-1\n1,2,1,2,3,4,1,-1,-1,-1\n1,3,9,9,9,9,0,-1,-1,-1",
            "img1/DJI_004{}.jpg",
            1,
        ),
    ],
)
def test_sequences(tmp_path, monkeypatch, name, rows, frames, classes):
    monkeypatch.setattr("sora_det.datasets.readers.layout.MAX_BOXES_PER_IMAGE", 2)  # it holds for each frame
    split, notes = read(tmp_path, name, rows, map(frames.format, (1, 2, 3)))
    assert [split.objects(n)[0].tolist() for n in range(3)] == [[[1, 2, 4, 6]], [], [[5, 6, 12, 14]]]
    assert (len(split.classes), len(split.ignored(0)), len(set(split.groups)), notes) == (classes, 1, 1, {})


def test_label_studio_takes_finished_work_only(tmp_path):
    scenes = make_scenes(4)
    write_data("labelstudio", scenes, tmp_path)
    tasks = label_studio_tasks(scenes)
    tasks[0]["annotations"] = [
        {"result": [], "updated_at": "2024"},
        tasks[0]["annotations"][0] | {"updated_at": "2025"},
    ][::-1]
    tasks[2]["predictions"] = tasks[2].pop("annotations")
    tasks[3]["annotations"][0]["was_cancelled"] = True
    split, notes = read(tmp_path, "export.json", tasks, ())
    assert_holds(split, scenes[:2])
    assert sorted(notes.values()) == [1, 2]
    with pytest.raises(UserError, match="no annotations yet"):
        read(tmp_path, "export.json", tasks[2:], ())


def test_labelme_circles_and_groups(tmp_path):
    shapes = [
        {"label": "tank", "shape_type": "circle", "points": [[50, 50], [53, 54]]},
        {"label": "car", "group_id": 1, "points": [[0, 0], [4, 0], [4, 4]]},
        {"label": "car", "group_id": 1, "points": [[8, 0], [9, 0], [9, 6]]},
        {"label": "car", "group_id": 1, "shape_type": "point", "points": [[1, 1]]},
    ]
    assert read(tmp_path, "a.json", {"shapes": shapes})[0].boxes.tolist() == [[45, 45, 55, 55], [0, 0, 9, 6]]


@pytest.mark.parametrize(
    "rows",
    [
        "0 .2 .4 .2 .2 .91\n0 .2 .4 .2 .2",
        "0 .2 .4 .2 .2 1\n0 .2 .4 .2 .2 17",
        "0 .2 .4 .2 .2 .9 1\n0 .2 .4 .2 .2 .8 0",
        "0 .2 .4 .2 .2 7 .9\n0 .2 .4 .2 .2 8 .9",
        "0 1 .2 .4 .2 .2\n0 2 .2 .4 .2 .2",
        "0 .2 .4 .2 .2 .9 .9 2 0 0 0\n0 .2 .4 .2 .2 .1 .1 1 .5 .5 2",
        "0 .1 .3 .3 .3 .3 .5\n0 .1 .3 .3 .3 .3 .5 .1 .5",
    ],
    ids=["score", "track", "score and track", "track and score", "track first", "keypoints", "triangle"],
)
def test_yolo_columns(tmp_path, rows):
    np.testing.assert_allclose(read(tmp_path, "a.txt", rows)[0].boxes, [[20, 30, 60, 50]] * 2)


@pytest.mark.parametrize("rows", ["0 .2 .4 .2 .2 90\n0 .6 .4 .2 .2 90", "0 .2 .4 .2 .2 -0.7", "0 .2 .4 .2 .2 .9 .3"])
def test_yolo_columns_that_could_mean_something_else(tmp_path, rows):
    with pytest.raises(UserError, match=r"a.txt, line 1: .* (angle|triangle)"):
        read(tmp_path, "a.txt", rows)


@pytest.mark.parametrize("marker", ["DontCare", "ignored regions", "__ignore__", "Don't care"])
def test_markers_are_no_class(tmp_path, marker):
    write(tmp_path / "yolo" / "classes.txt", f"{marker}\nship")
    splits = [
        read(tmp_path / "yolo", "a.txt", "0 .5 .5 .1 .1\n1 .5 .5 .1 .1")[0],
        read(tmp_path / "coco", "all.json", coco({}, {"category_id": 1}, names=(marker, "ship")))[0],
        read(
            tmp_path / "csv",
            "all.csv",
            f"filename,class,xmin,ymin,xmax,ymax\na.jpg,{marker},1,1,2,2\na.jpg,ship,1,1,2,2",
        )[0],
    ]
    for split in splits:
        assert split.with_classes([marker, "ship"]).labels.tolist() == [-1, 1]  # for weights that learned it
        assert (split.classes, split.kinds.tolist(), split.category_ids) == (
            ("ship",),
            [Kind.REGION, Kind.OBJECT],
            (1,),
        )


def test_coco_masks_crowds_and_other_keys(tmp_path):
    mask = {"iscrowd": 1, "segmentation": {"counts": [1], "size": [1, 1]}}
    content = coco(mask, mask | {"attributes": {"occluded": False}}, {"uncertain": True})
    assert read(tmp_path, "all.json", content)[0].kinds.tolist() == [Kind.CROWD, Kind.OBJECT, Kind.DIFFICULT]
    content["boxes"] = content.pop("annotations")
    with pytest.raises(UserError, match="has boxes, but not under `annotations`"):
        read(tmp_path, "all.json", content)


def test_csv_from_a_spreadsheet(tmp_path):
    text = 'Plot 7\r\n\r\nLabel;Image Path;X min;Y min;X max;Y max\r\n"a;b";a.jpg;1,5;2;3;4\r\n;;;;;\r\n'
    split, _ = read(tmp_path, "all.csv", text)
    assert (split.classes, split.boxes.tolist()) == (("a;b",), [[1.5, 2, 3, 4]])
    with pytest.raises(UserError, match=r"all.csv, line 2: the row has 7 values"):
        read(tmp_path, "all.csv", "image_path,xmin,ymin,xmax,ymax,label\na.jpg,1,5,2,3,4,tree")
    with pytest.raises(UserError, match=r"all.csv, line 3: 'Total' is not an image"):
        read(tmp_path, "all.csv", "image_path,xmin,ymin,xmax,ymax,label\na.jpg,1,2,3,4,tree\nTotal,1,2,3,4,")


def test_dota_gsd_and_difficult(tmp_path):
    split, _ = read(tmp_path, "a.txt", "gsd:0.25\n1 1 5 1 5 5 1 5 storage tank 1\n")
    assert (split.gsd(0), split.classes, split.kinds.tolist()) == (0.25, ("storage tank",), [Kind.DIFFICULT])


@pytest.mark.parametrize(
    ("name", "content", "title"),
    [
        ("x.geojson", '{"features": [{"properties": {"bounds_imcoords": "1,2,3,4"}}]}', "xView"),
        ("ground truth/a.txt", "(20,30),(60,50),1", "NWPU"),
        ("GT/M0101_gt_whole.txt", "1,1,20,30,40,20,1,1,1", "UAVDT"),
        ("a.txt", "Car 0 0 0 1 2 3 4 0 0 0 0 0 0 0\n", "KITTI"),
        ("all.json", '[{"image": "a.jpg", "label": [{"rectanglelabels": ["a"]}]}]', "JSON-MIN"),
        ("all.json", coco() | {"images": [{"id": 1, "file_name": "a.jpg", "corner": [0, 0, 9, 9]}]}, "TinyPerson"),
    ],
)
def test_formats_that_are_not_read_are_named(tmp_path, name, content, title):
    with pytest.raises(UserError, match=title):
        read(tmp_path, name, content)


@pytest.mark.parametrize("format", ["dota", "labelme", "cvat", "labelstudio", "csv"])
def test_damaged_files_are_read_or_refused(tmp_path, format):
    path = write_data(format, make_scenes(2), tmp_path) / WRITERS[format][1]
    path = min(path.iterdir()) if path.is_dir() else path
    data, rng = path.read_bytes(), random.Random(0)
    pieces = [b"", b"nan", b"1e999", b"-", b"null", b'"', b"\xff", b"\0", b"\n", b"<", b"[]", b"9" * 30, b","]
    refused = 0
    for _ in range(60):
        start = rng.randrange(len(data))
        path.write_bytes(data[:start] + rng.choice(pieces) + data[start + rng.randrange(4) :])
        try:
            split = open_dataset(tmp_path).split()
            assert np.isfinite(split.boxes).all() and (split.shapes > 0).all()
        except UserError as error:
            assert str(tmp_path) in str(error) or ".jpg: is missing" in str(error)
            refused += 1
    assert refused
