import json
import zipfile

import numpy as np
import pytest

from helpers.scoring_cases import CLASSES, make_detections, make_split, random_case
from sora_det.common.errors import UserError
from sora_det.datasets.readers.visdrone import CLASSES as VISDRONE
from sora_det.evaluation.results import coco_records, read_results, visdrone_text, write_results

ROWS = "10,20,30,40,0.25,4,-1,-1\n1.5,2,3,4,0.75,10,-1,-1\n"
READ = [[("car", 0.25, [10, 20, 40, 60]), ("motor", 0.75, [1.5, 2, 4.5, 6])], []]


def listed(detections):
    return [list(zip(d.names, d.scores.tolist(), d.boxes.round(6).tolist(), strict=True)) for d in detections]


def visdrone_split(images=2, **fields):
    stems = [f"{index:04}" for index in range(images)]
    return make_split([[]] * images, VISDRONE, "visdrone", image_ids=stems, **fields)


@pytest.fixture
def read_json(tmp_path):
    def read(entries, split):
        path = tmp_path / "results.json"
        path.write_text(json.dumps([{"bbox": [1, 2, 3, 4], "score": 0.5} | entry for entry in entries]))
        return read_results(path, split)

    return read


def test_records_and_text():
    [found] = make_detections([[(1, 2, 3.5, 4, 0, 0.25), (5, 6, 7, 8, 2, 0.5), (np.nan, 1, 1, 1, 0, 0.9)]])
    assert coco_records(found, "a", "a.jpg")[0] == {
        "image_id": "a",
        "file_name": "a.jpg",
        "category_id": 1,
        "category_name": "car",
        "bbox": [1, 2, 3.5, 4],
        "score": 0.25,
    }
    assert [each["category_id"] for each in coco_records(found, 1, "a.jpg", (7, 8, 0))] == [7, 0]
    assert visdrone_text(found) == "5.0,6.0,7.0,8.0,0.5,11,-1,-1\n1.0,2.0,3.5,4.0,0.25,4,-1,-1\n"


@pytest.mark.parametrize(
    ("classes", "categories"),
    [(sorted(VISDRONE), ["8", "3"]), (("Van", "ignored regions"), ["5", "0"]), (("swimmer", "boat"), ["1", "2"])],
)
def test_visdrone_text_numbers_classes_by_name(classes, categories):
    [found] = make_detections([[(1, 2, 3, 4, 0, 0.9), (1, 2, 3, 4, 1, 0.5)]], tuple(classes))
    assert [row.split(",")[5] for row in visdrone_text(found).split()] == categories


def test_namesakes_of_an_image_are_not_taken_for_it(read_json):
    split = make_split([[]] * 3, paths=[f"/data/images/val/{name}.jpg" for name in ("1", "2", "a")])

    def counts(*names):
        return list(map(len, read_json([{"file_name": name, "category_name": "car"} for name in names], split)))

    assert counts("train/1.jpg", "val/1.jpg") == [1, 0, 0]
    assert counts("train/1.jpg", "2.jpg") == [0, 1, 0]
    assert counts("day2/1.jpg", "val/1.jpg", "a.jpg", "a.mp4", "2.jpg", "002.jpg") == [1, 1, 1]
    assert counts("/elsewhere/valid/1.jpg", "moved/2.png") == [1, 1, 0]
    with pytest.raises(UserError, match=r"'day1/1\.jpg' and 'day2/1\.jpg' both fit"):
        counts("day1/1.jpg", "day2/1.jpg")


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("format", "files"), [("visdrone", 2), ("seadronessee", 2), ("yolo", 1), ("dior", 1)])
def test_what_is_written_reads_back(tmp_path, seed, format, files):
    rows = [sorted(image, key=lambda row: -row[5]) for image in random_case(seed)[1]]
    found = make_detections(rows, VISDRONE)
    split = visdrone_split(len(rows)) if format == "visdrone" else make_split([[]] * len(rows), VISDRONE, format)
    paths = write_results(split, found, tmp_path)
    assert len(paths) == files
    for path in (tmp_path, *paths):
        assert listed(read_results(path, split)) == listed(found)


def test_a_visdrone_submission_has_a_file_for_every_image(tmp_path):
    found = make_detections([[(1, 2, 3, 4, 0, 0.1), (1, 2, 3, 4, 1, 0.9), (1, 2, 3, 4, 2, 1)], []])
    with zipfile.ZipFile(write_results(visdrone_split(labelled=False), found, tmp_path)[1]) as archive:
        assert archive.namelist() == ["0000.txt", "0001.txt"] and not archive.read("0001.txt")
        rows = np.loadtxt(archive.open("0000.txt"), delimiter=",")
    assert rows.tolist() == [[1, 2, 3, 4, 0.9, 9, -1, -1], [1, 2, 3, 4, 0.1, 4, -1, -1]]  # bus, car, and no boat


def test_a_seadronessee_submission_has_the_data_sets_ids(tmp_path):
    split = make_split([[]], ("swimmer", "boat"), "seadronessee", image_ids=[917], labelled=False)
    submission = write_results(split, make_detections([[(1, 2, 3, 4, 2, 0.5)]]), tmp_path)[1]
    assert json.loads(submission.read_text()) == [
        {"image_id": 917, "category_id": 2, "bbox": [1, 2, 3, 4], "score": 0.5}
    ]


@pytest.mark.parametrize(
    ("entry", "image"),
    [
        ({"image_id": 7}, 0),
        ({"image_id": "7"}, 0),
        ({"image_id": 7.0}, 0),
        ({"image_id": "Ünï b"}, 2),
        ({"image_id": "ünï B.JPG"}, 2),
        ({"image_id": "7", "file_name": "007.jpg"}, 1),  # as `predict` writes it: the stem, not the data set's id
        ({"file_name": "C:\\photos\\007.png"}, 1),
        ({"image_id": 12}, 0),  # a stem made a number
        ({"file_name": "y/c.jpg"}, 4),
        ({"image_id": 4, "file_name": "c.jpg"}, 3),
    ],
)
def test_images_are_found_by_id_or_name(read_json, entry, image):
    paths = ["/d/0012.jpg", "/d/007.jpg", "/d/Ünï b.jpg", "/d/x/c.jpg", "/d/y/c.jpg"]
    found = read_json([entry | {"category_id": 1}], make_split([[]] * 5, image_ids=[7, 2, 3, 4, 5], paths=paths))
    assert [len(each) for each in found] == [index == image for index in range(5)]


def test_results_for_other_images_are_left_out_and_reported(read_json, caplog):
    found = read_json([{"image_id": name, "category_id": 1} for name in ("0001", "far")], visdrone_split())
    assert [len(each) for each in found] == [0, 1] and "far" in caplog.text


@pytest.mark.parametrize(
    ("format", "own_ids", "used", "names"),
    [
        ("coco", (5, 0, 9), [9, 0], ["boat", "bus"]),
        ("yolo", (0, 1, 2), [0, 1], ["car", "bus"]),
        ("yolo", (0, 1, 2), [1, 3], ["car", "boat"]),
        ("seadronessee", (1, 2, 3), [0, 3], ["ignored", "boat"]),
        ("seadronessee", (1, 2, 3), [0, 2], None),
        ("coco", (1, 2, 3), [0, 1], None),
        ("coco", (0, 1, 2), [1, 3], None),
        ("yolo", (0, 1, 2), [1, 2], None),
        ("yolo", (0, 1, 2), [0, 3], None),
        ("yolo", (1, 2, 3), [0, 3], ["ignored", "boat"]),
        ("cvat", (1, 2, 3), [1, 3], None),
        ("dior", (1, 2, 3), [1, 3], None),
    ],
)
def test_category_ids_are_read_only_when_their_meaning_is_clear(read_json, format, own_ids, used, names):
    split, entries = (
        make_split([[]], format=format, category_ids=own_ids),
        [{"image_id": 1, "category_id": n} for n in used],
    )
    if names:
        assert read_json(entries, split)[0].names == names
    else:
        with pytest.raises(UserError, match="category_name"):
            read_json(entries, split)


def test_the_category_name_wins(read_json):
    assert read_json([{"image_id": 1, "category_id": 1, "category_name": "Boat"}], make_split([[]]))[0].names == [
        "Boat"
    ]


def test_an_empty_list_is_no_detections(read_json):
    [found] = read_json([], make_split([[]]))
    assert (len(found), found.boxes.shape, found.classes) == (0, (0, 4), CLASSES)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 99}, "image_id 99 is not in the split"),
        ({"image_id": None}, "neither `image_id`"),
        ({"file_name": "far.jpg"}, "no image of the split"),
        ({"category_id": None}, "neither `category_id`"),
        ({"bbox": [1, 2, 3]}, r"\$\[0\].bbox"),
        ({"bbox": [1, 2, -3, 4]}, r"\$\[0\].bbox\[2\]"),
        ({"bbox": [0.1, 0.2, 0.3, 0.4]}, "fractions"),
        ({"score": float("nan")}, "line 1"),
        ({"score": "nan"}, r"\$\[0\].score"),
    ],
)
def test_bad_json_is_refused(read_json, change, message):
    with pytest.raises(UserError, match=rf"results\.json.*{message}"):
        read_json([{"image_id": 1, "category_id": 1} | change] * 2, make_split([[]]))


def test_a_name_that_fits_two_images_is_refused(read_json):
    with pytest.raises(UserError, match=r"x/c\.jpg and .*y/c\.jpg"):
        read_json([{"file_name": "c.jpg", "category_id": 1}], make_split([[], []], paths=["/x/c.jpg", "/y/c.jpg"]))


@pytest.fixture(params=["folder", "zip"])
def read_text(request, tmp_path):
    def read(files):
        with zipfile.ZipFile(tmp_path / "out.zip", "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
            archive.extractall(tmp_path / "out")
        return read_results(tmp_path / ("out" if request.param == "folder" else "out.zip"), visdrone_split())

    return read


@pytest.mark.parametrize(
    "files",
    [
        {"0000.txt": ROWS, "0001.txt": ""},
        {"0000.TXT": "\ufeff" + ROWS.replace("\n", ",\r\n\r\n")},
        {"0000.txt": ROWS.replace(",-1,-1", "").replace(",", ", ")},
        {"run 1/0000.txt": ROWS, "__MACOSX/run 1/._0000.txt": b"\0\xff", "README.txt": "Hello", "0000.jpg": ""},
    ],
)
def test_visdrone_text_is_read_in_file_order(read_text, files):
    assert listed(read_text(files)) == READ


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"0000.txt": ROWS + "\n3 0.5 0.5 0.1 0.1 0.9\n"}, r"out(\.zip)?/0000\.txt, line 4.*left,top"),
        ({"0000.txt": ROWS, "0001.txt": "1,2,3,4,nan,1,-1,-1"}, r"0001\.txt, line 1"),
        ({"0000.txt": ROWS + "1,2,-3,4,0.5,1,-1,-1"}, "line 3.*below 0"),
        ({"0000.txt": "1,2,3,4,0.5,12,-1,-1"}, "category outside"),
        ({"0000.txt": "1,2,3,4,0.5,0,-1,-1"}, "from 1, not 0"),
        ({"a/0000.txt": ROWS, "b/0000.txt": ROWS}, "same image"),
        ({"0002.txt": ROWS}, "no image of the split"),
        ({"0000.jpg": ""}, "holds no results"),
    ],
)
def test_bad_text_is_refused(read_text, files, message):
    with pytest.raises(UserError, match=message):
        read_text(files)


def test_damaged_and_oversized_archives_are_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "big.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("0000.txt", b" " * (65 << 20))
    (tmp_path / "cut.zip").write_bytes((tmp_path / "big.zip").read_bytes()[:100])
    for name, message in (("big.zip", "over 64 MiB"), ("cut.zip", "cannot be unpacked"), ("no.zip", "does not exist")):
        with pytest.raises(UserError, match=message):
            read_results(tmp_path / name, visdrone_split())
