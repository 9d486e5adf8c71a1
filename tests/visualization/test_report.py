import base64
import io
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from helpers.scoring_cases import make_detections, make_split
from sora_det.evaluation.protocols import score
from sora_det.visualization.charts import HEIGHT, WIDTH, ticks, training_charts
from sora_det.visualization.report import write_report

# One car found, one missed and one taken for a bus, and a boat that is not there; the second image is all correct.
TRUTH = [[(10, 10, 20, 20, 0), (50, 10, 20, 20, 0), (90, 10, 20, 20, 0)], [(10, 10, 40, 40, 1)]]
FOUND = [[(10, 10, 20, 20, 0, 0.6), (90, 10, 20, 20, 1, 0.8), (10, 90, 30, 20, 2, 0.9)], [(10, 10, 40, 40, 1, 0.7)]]
HISTORY = [
    {"epoch": 1, "minutes": 1.0, "lr": 0.01, "loss": 9.0, "loss_box": 4.0},
    {"epoch": 2, "minutes": 2.0, "lr": 0.001, "loss": 5.0, "loss_box": 2.0, "AP": 10.0, "AP50": 20.0},
]


class Element:
    def __init__(self, tag, attributes):
        self.tag, self.attributes, self.text, self.inside = tag, attributes, "", []

    def all(self, tag=None, **wanted):
        wanted = {key.rstrip("_"): value for key, value in wanted.items()}
        return [each for each in self.inside if tag in (None, each.tag) and wanted.items() <= each.attributes.items()]

    def rows(self):
        return [[cell.text for cell in row.inside if cell.tag in ("th", "td")] for row in self.all("tr")]


class Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("document", {})]

    def handle_starttag(self, tag, attrs):
        element = Element(tag, dict(attrs))
        for parent in self.open:
            parent.inside.append(element)
        if tag not in ("meta", "input"):
            self.open.append(element)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        for parent in self.open:
            parent.text += data


@pytest.fixture
def report(tmp_path):
    def write(split, detections, scored=True, title="Run", **more):
        scores = score(split, detections) if scored else None
        path = write_report(tmp_path / "a.html", title=title, split=split, detections=detections, scores=scores, **more)
        parser = Parser()
        parser.feed(path.read_text("utf-8"))
        return parser.open[0]

    return write


def sections(page):
    return [section.attributes["id"] for section in page.all("section")]


def test_a_training_run(report, tmp_path):
    Image.new("RGB", (240, 200), (250, 120, 0)).save(tmp_path / "a.png")
    split = make_split(TRUTH, paths=[str(tmp_path / "a.png"), "b.png"])
    page = report(split, make_detections(FOUND), history=HISTORY, facts={"Weights": "best.safetensors"})
    assert sections(page) == ["summary", "training", "sizes", "classes", "precision", "confusion", "pictures"]
    assert "best.safetensors" in page.text and "coco (pycocotools' rule), at most 100" in page.text
    assert [row[:3] for row in page.all(id="classes")[0].rows()[1:]] == [
        ["car", "3", "33.66"],
        ["bus", "1", "50.00"],
        ["boat", "0", "-"],
    ]
    assert page.all(class_="matrix")[0].rows() == [
        ["", "car", "bus", "boat", "missed"],
        ["car", "1", "1", "", "1"],
        ["bus", "", "1", "", ""],
        ["boat", "", "", "", ""],
        ["false alarms", "", "", "1", ""],
    ]
    [picture] = page.all(class_="picture")
    marks = {
        group.attributes["class"]: [(float(box.attributes["x"]), box.text) for box in group.all("rect")]
        for group in picture.all("g")
    }
    assert marks == {
        "ignored": [],
        "correct": [(10, "car 0.60")],
        "missed": [(50, "car")],
        "confused": [(90, "bus 0.80, but is car")],
        "false": [(10, "boat 0.90")],
    }
    [link] = [each.attributes[key] for each in page.all() for key in ("href", "src") if key in each.attributes]
    photo = Image.open(io.BytesIO(base64.b64decode(link.removeprefix("data:image/jpeg;base64,"))))
    assert photo.size == (240, 200) and photo.getpixel((5, 5)) == pytest.approx((250, 120, 0), abs=4)


def test_a_large_photo_is_cut_to_its_boxes(report, tmp_path):
    pixels = np.zeros((2000, 3000, 3), np.uint8)
    pixels[1500:1520, 2900:2920] = 255
    Image.fromarray(pixels).save(tmp_path / "a.jpg")
    split = make_split([[(2900, 1500, 20, 20, 0)]], shape=(2000, 3000), paths=[str(tmp_path / "a.jpg")])
    [image] = report(split, make_detections([[]])).all("image")
    photo = Image.open(io.BytesIO(base64.b64decode(image.attributes["href"].partition(",")[2])))
    assert photo.size == (640, 400)
    assert min(photo.getpixel((2910 - int(image.attributes["x"]), 1510 - int(image.attributes["y"])))) > 200


def test_names_stay_text(report):
    names = ("<script>alert(1)</script>", '"><img src=x> $a_$ {{ 7 * 7 }} &amp;', "行人 سيارة")
    split = make_split(TRUTH, names, paths=["<b>\udcff.jpg", "b.jpg"], name="<u>")
    history = [{"epoch": 1, "loss_<u>": 1.0}]
    page = report(split, make_detections(FOUND, names), title="</title><u>", facts={"<u>": "<u>"}, history=history)
    assert not page.all("script") + page.all("img") + page.all("u")
    assert tuple(row[0] for row in page.all(id="classes")[0].rows()[1:]) == names
    assert page.all("h1")[0].text == "</title><u>" and "<b>?.jpg" in page.text


@pytest.mark.parametrize(("classes", "shown"), [(1, 1), (200, 20)])
def test_any_number_of_classes(report, classes, shown):
    names = [f"class {n}" for n in range(classes)]
    ground_truth = [[(20 * n, 0, 10, 10, n) for n in range(classes)]]
    found = [[(*row[:4], 0 if row[4] == 150 else row[4], 0.9) for row in ground_truth[0]]]
    page = report(make_split(ground_truth, names), make_detections(found, names))
    matrix = page.all(class_="matrix")[0].rows()
    assert len(page.all(id="classes")[0].rows()) == classes + 1 and len(matrix) == shown + 2
    assert ("class 150" in matrix[0]) == (classes == 200)
    assert len(page.all(id="precision")[0].all("li")) <= 12


def test_a_split_without_labels_shows_its_detections(report):
    page = report(make_split([[], []], labelled=False), make_detections(FOUND), scored=False)
    assert sections(page) == ["detected", "pictures"]
    assert [row[:2] for row in page.all(id="detected")[0].rows()[1:]] == [["car", "1"], ["bus", "2"], ["boat", "1"]]
    assert [len(picture.all("rect")) for picture in page.all(class_="picture")] == [3, 1]


@pytest.mark.parametrize(("split", "detections"), [(None, None), (make_split(TRUTH), [])])
def test_a_run_stopped_before_validation(report, split, detections):
    page = report(split, detections, scored=False, history=HISTORY[:1])
    assert sections(page) == ["training"] and len(page.all(class_="chart")) == 3


def test_chart_points_lie_where_the_axes_say():
    history = [{"epoch": n, "loss": loss} for n, loss in enumerate([8, float("nan"), 5, None, 2], 1)]
    [chart] = training_charts(history)
    assert chart["lines"][0]["points"] == f"0,0 {WIDTH // 2},{HEIGHT // 2} {WIDTH},{HEIGHT}"
    assert (WIDTH / 2, 3) in chart["x_ticks"] and (HEIGHT / 2, 5) in chart["y_ticks"]


@pytest.mark.parametrize(("low", "high"), [(0, 0), (3, 3), (0, 1e-7), (0, 100), (-2.5, 0.3), (1.01, 1.02), (4, 1e30)])
def test_ticks_enclose_their_range(low, high):
    values = ticks(low, high)
    assert 2 <= len(values) <= 8 and values[0] <= low + 1e-12 and values[-1] >= high * (1 - 1e-12)
