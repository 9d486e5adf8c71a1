import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from sora_det.common.errors import UserError
from sora_det.datasets.dataset import open_dataset
from sora_det.geometry.detections import Detections
from sora_det.inference.inputs import as_reader
from sora_det.media.images import read_image
from sora_det.survey.crops import cut_crops
from sora_det.survey.review import Picture, ReviewObjects, review_page

ODD = "</script><img src=x onerror=document.title='run'>"
CLASSES = ("car", "van", ODD)
COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
FLAGS = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=FLAGS.split())


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page offline. Afterwards it must have raised no error, and asked for nothing but itself."""
    with browser.new_context(offline=True, viewport={"width": 1200, "height": 800}) as context:
        page, errors, requests = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))

        def open_page(*arguments):
            (tmp_path / "review.html").write_bytes(b"".join(review_page(*arguments)))
            page.goto((tmp_path / "review.html").as_uri())
            return page

        yield open_page
    assert not errors and all(url.startswith(("blob:", "data:")) or url.endswith("/review.html") for url in requests)


def painted(path, lefts, labels, scores):
    """A photo with a square of its class's colour at each box."""
    boxes = np.array([[left, 40, left + 30, 70] for left in lefts], float)
    image = Image.new("RGB", (320, 120), "grey")
    for box, label in zip(boxes, labels, strict=True):
        image.paste(COLOURS[label], tuple(box.astype(int)))
    image.save(path)
    detections = Detections(boxes, np.array(scores), np.array(labels), CLASSES)
    return Picture(path.name, path, (120, 320), detections, lambda: read_image(path))


def saved(page, button, path):
    with page.expect_download() as download:
        page.click(button)
    download.value.save_as(path)
    return json.loads(path.read_text())


def rows(page):
    return page.evaluate(
        """[...document.querySelectorAll(".row")].sort((a, b) => a.offsetTop - b.offsetTop).map((row) => [
            row.querySelector(".name").textContent, row.querySelector(".decision").textContent,
            row.querySelectorAll(".crop").length])"""
    )


def test_reviewing_a_survey(show, tmp_path):
    pictures = [
        painted(tmp_path / "a.png", [10, 90, 170, 250], [0, 1, 2, 0], [0.9, 0.6, 0.5, 0.3]),
        painted(tmp_path / "b <i>.png", [50, 130], [1, 0], [0.7, 0.95]),
    ]
    pictures[1] = replace(pictures[1], unsearched=np.array([[280.0, 0, 320, 120]]))
    positions = np.array([[8.5, 47.3], [8.5002, 47.3], [8.5, 47.3002], [np.nan, np.nan]])
    objects = ReviewObjects(
        owners=np.array([0, 1, 2, 3, 1, 0]),
        labels=np.array([0, 1, 2, 0]),
        scores=np.array([0.95, 0.7, 0.5, 0.3]),
        positions=positions,
        errors=np.array([3, 3, 3, np.nan]),
        missed=np.array([[2, 1, 200, 10, 230, 40]]),
    )
    page = show(pictures, ODD, objects)
    assert rows(page) == [["car", "", 2], ["van", "", 2], [ODD, "", 1], ["car", "", 1]]
    assert page.title() == f"Review: {ODD}" and not page.locator("img").count()
    assert page.locator(".crop").first.get_attribute("title") == "b <i>.png"
    page.locator(".crop").nth(2).screenshot(path=tmp_path / "crop.png")
    assert np.allclose(read_image(tmp_path / "crop.png")[64, 64], COLOURS[1], atol=12)

    for key in "ar2rz":
        page.keyboard.press(key)
    page.reload()
    assert rows(page) == [["car", "accepted", 2], ["van", "rejected", 2], ["van", "accepted", 1], ["car", "", 1]]

    features = saved(page, "#save-layer", tmp_path / "layer.geojson")["features"]
    assert [(each["properties"]["id"], each["properties"]["class"]) for each in features] == [
        (1, "car"), (3, "van"), (4, "car")
    ]  # fmt: skip
    assert features[1]["geometry"]["coordinates"] == [8.5, 47.3002] and features[2]["geometry"] is None
    saved(page, "#save-labels", tmp_path / "downloads" / "labels.json")
    dataset = open_dataset(tmp_path / "downloads" / "labels.json")
    taught = {
        path: (split.objects(i)[0][:, 0].tolist(), split.objects(i)[1].tolist(), split.ignored(i)[:, 0].tolist())
        for split in map(dataset.split, dataset.split_names)
        for i, path in enumerate(split.paths)
    }
    assert taught == {
        str(pictures[0].path): ([10, 170], [0, 1], [250]),
        str(pictures[1].path): ([130], [0], [200, 280]),
    }

    page.select_option("#class-filter", "car")
    assert len(rows(page)) == 2
    page.fill("#score-filter", "0.4")
    assert rows(page) == [["car", "accepted", 2]]


def test_many_objects_of_plain_photos_keep_the_page_small(show, tmp_path):
    rng, image = np.random.default_rng(0), np.zeros((1000, 1000, 3), np.uint8)
    corners = np.stack(np.meshgrid(*[np.arange(0.0, 1000, 10)] * 2), axis=2).reshape(-1, 2)
    scores = rng.permutation(10_000) / 10_000
    detections = Detections(np.hstack([corners, corners + 8]), scores, np.zeros(10_000, int), CLASSES)
    page = show([Picture("a.png", tmp_path / "a.png", (1000, 1000), detections, lambda: image)], "many")
    page.keyboard.press("End")
    assert f"#{scores.argmin() + 1}," in page.inner_text(".chosen") and page.locator(".row").count() < 12
    x, y = page.evaluate("toScreen(objects[5000].place)")
    page.click("#map", position={"x": x, "y": y})
    assert "score 0.50" in page.inner_text(".chosen")


def test_a_picture_that_is_gone_and_a_job_without_objects(show, tmp_path):
    def gone():
        raise UserError("a.png: is missing.")

    detections = Detections(np.array([[0.0, 0, 5, 5]]), np.ones(1), np.zeros(1, int), CLASSES)
    assert len(rows(show([Picture("a.png", tmp_path / "a.png", (9, 9), detections, gone)], "gone"))) == 1
    page = show([], "empty")
    page.keyboard.press("a")
    assert page.inner_text("#tally").startswith("0 of 0")


def test_a_crop_at_the_edge_stays_centred():
    image = np.full((60, 60, 3), 200, np.uint8)
    image[:4, :4] = 255
    crop = cut_crops(as_reader(image), np.array([[0.0, 0, 4, 4]]), 48)[0, ..., 0]
    assert (crop[22:26, 22:26] == 255).all() and (crop[:22] == 32).all() and (crop[26:, 26:] == 200).all()


def test_oriented_boxes_are_outlined_and_saved_as_they_lie(show, tmp_path):
    picture = painted(tmp_path / "a.png", [], [], [])
    ship = Detections(
        np.array([[100, 60, 100, 20, np.arctan2(3, 4)]]), np.ones(1), np.zeros(1, int), CLASSES, "oriented"
    )
    objects = ReviewObjects(
        ship.labels,
        ship.labels,
        ship.scores,
        np.array([[8.5, 47.3]]),
        np.ones(1),
        dimensions=np.array([[10, 2, 127.0]]),
    )
    page = show([replace(picture, detections=ship)], "harbour", objects)
    outline = page.locator(".crop i").bounding_box()
    assert (outline["width"], outline["height"]) == pytest.approx((128 / 1.6, 128 / 1.6 * 76 / 92), abs=1)
    assert "2.0 m, 127°" in page.locator(".facts").inner_text()
    page.keyboard.press("a")
    [feature] = saved(page, "#save-layer", tmp_path / "layer.geojson")["features"]
    assert [feature["properties"][name] for name in ("length_m", "width_m", "heading")] == [10, 2, 127]
    [label] = saved(page, "#save-labels", tmp_path / "labels.json")["annotations"]
    assert (label["bbox"], label["segmentation"]) == ([54, 22, 92, 76], [[66, 22, 146, 82, 134, 98, 54, 38]])
    dataset = open_dataset(tmp_path / "labels.json")
    [taught] = map(dataset.split, dataset.split_names)
    np.testing.assert_allclose(taught.oriented_boxes(), ship.boxes, atol=1e-3)
