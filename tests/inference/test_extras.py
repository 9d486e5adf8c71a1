import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from helpers.painted import ShapeFinder, assert_boxes, paint
from sora_det import Detections, Detector, UserError
from sora_det.cli.main import main
from sora_det.datasets.dataset import open_dataset
from sora_det.inference.classifier import Rescorer, rescore
from sora_det.inference.fusion import joint_classes, weighted_box_fusion
from sora_det.weights.classifier import ClassifierSpec, CropClassifier, cut_crops, load_classifier
from sora_det.weights.spec import BUNDLED
from sora_det.workflows.train_classifier import gather_crops, train_classifier


def detections(rows, classes):
    rows = np.array(rows, np.float32).reshape(-1, 6)
    return Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(np.int64), classes)


def test_tta_looks_six_times_and_brings_boxes_back():
    finder, box = ShapeFinder(640), [100, 50, 220, 130]
    found = Detector(finder, tta=True)(paint((360, 640), box))
    assert_boxes(found, box, within=1)
    assert sorted(shape[1] for _, shape in finder.passes) == [544, 544, 704, 704, 832, 832]
    assert found.scores == pytest.approx([0.8], abs=0.01)


def test_fusion_worked_by_hand():
    first = detections([[0, 0, 10, 10, 0.9, 0], [50, 50, 60, 60, 0.8, 0], [0, 0, 10, 10, 0.5, 1]], ("car", "van"))
    second = detections([[1, 0, 11, 10, 0.3, 1], [80, 80, 90, 90, 0.7, 0]], ("boat", "Car"))
    classes = joint_classes([first.classes, second.classes])
    fused = weighted_box_fusion([first, second], classes)
    assert classes == ("car", "van", "boat")
    assert fused.names == ["boat", "car", "van", "car"]
    assert fused.scores == pytest.approx([0.7, (0.9 + 0.3) / 2, 0.5, 0.8 / 2])
    assert fused.boxes[1] == pytest.approx([0.25, 0, 10.25, 10])
    assert len(weighted_box_fusion([Detections.empty(classes)] * 2, classes)) == 0


def test_members_of_an_ensemble_keep_their_sizes_and_join_classes_by_name():
    members = [
        ShapeFinder(128, classes=("car", "bus")),
        ShapeFinder(256, classes=("CAR",)),
        ShapeFinder(64, classes=("bus",)),
    ]
    detector, box = Detector(members, exclusive=False), [40, 20, 120, 100]
    found = detector(paint((128, 256), box))
    assert [member.passes for member in members] == [[(1, (64, 128))], [(1, (128, 256))], [(1, (32, 64))]]
    assert (detector.classes, detector.size, found.names) == (("car", "bus"), 256, ["car", "bus"])
    assert found.boxes.tolist() == [box, box]
    assert found.scores == pytest.approx([0.8, 0.4], abs=0.01)


def test_rescoring_worked_by_hand():
    found = detections([[0, 0, 9, 9, 0.8, 0], [20, 0, 29, 9, 0.6, 1], [40, 0, 49, 9, 0.5, 2]], ("car", "van", "boat"))
    probabilities = np.array([[0.1, 0.9], [0.2, 0.8], [0.5, 0.5]], np.float32)
    rescored = rescore(found, probabilities, ("Van", "Car"), 0.5, 0.7)
    assert rescored.names == ["car", "boat", "van", "car"]
    assert rescored.scores == pytest.approx([0.8 * 0.95, 0.5, 0.6 * 0.6, 0.6 * 0.5 * 0.8])
    assert rescored.boxes[:, 0].tolist() == [0, 40, 20, 20]


def test_a_crop_centres_its_box_also_at_the_edge():
    boxes = np.array([[40, 30, 60, 70], [0, 0, 20, 20], [99.9, 99.9, 100, 100]], np.float32)
    crops = cut_crops(paint((100, 100), boxes[:2]), boxes)
    for crop in crops[:2]:
        assert (crop[13:51, 13:51, 1] == 255).all() and (crop[-8:, 12:, 1] == 0).all()
    assert (crops[1, :8] == 114).all()


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """A YOLO data set in which red squares are common and blue ones rare."""
    root, random = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    (root / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [red, blue]\n")
    for split, images in (("train", 6), ("val", 2)):
        for kind in ("images", "labels"):
            (root / kind / split).mkdir(parents=True)
        for index in range(images):
            image, labels = random.integers(60, size=(64, 256, 3), dtype=np.uint8), random.permutation([0, 0, 0, 1])
            for place, label in enumerate(labels):
                image[16:48, 64 * place + 16 : 64 * place + 48, 2 * label] = 255
            Image.fromarray(image).save(root / "images" / split / f"{index}.png")
            rows = [f"{label} {(place + 0.5) / 4} 0.5 0.125 0.5\n" for place, label in enumerate(labels)]
            (root / "labels" / split / f"{index}.txt").write_text("".join(rows))
    return root


def test_a_trained_classifier_corrects_a_detector(colours, tmp_path, capsys):
    out = tmp_path / "classifier.safetensors"
    command = ["train-classifier", "--data", str(colours), "--out", str(out), "--batch", "6", "--epochs", "6", "--json"]
    assert main([*command, "--mix", "1"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["crops"], result["class_accuracy"]) == (24, {"red": 100, "blue": 100})

    class SeesRed(ShapeFinder):
        def candidates(self, images, *_):
            return [detections([[16, 16, 48, 48, 0.9, 1]], self.spec.classes) for _ in images]

    image = np.full((64, 64, 3), 30, np.uint8)
    image[16:48, 16:48, 2] = 255
    assert Detector(SeesRed(64, classes=("blue", "red")), classifier=out, conf=0.45)(image).names == ["blue"]
    with pytest.raises(UserError, match="none of the detector's classes"):
        Detector(ShapeFinder(), classifier=out)

    saved = out.read_bytes()
    assert main(command) == 2
    assert "exists already" in capsys.readouterr().err and out.read_bytes() == saved


def test_rare_classes_keep_their_crops_under_the_limit(colours):
    crops, labels = gather_crops(open_dataset(colours).split("train"), 14, 0, np.random.default_rng(0))
    assert np.bincount(labels).tolist() == [8, 6]
    assert (crops[:, 32, 32].argmax(1) == 2 * labels).all()


def test_a_start_from_torchvisions_names_skips_only_the_last_layer(tmp_path):
    source, target = (CropClassifier(ClassifierSpec(tuple(names))) for names in ("abcde", "ab"))
    safetensors.torch.save_file(source.resnet.state_dict(), tmp_path / "resnet.safetensors")
    target.start_from(tmp_path / "resnet.safetensors")
    assert torch.equal(target.resnet.layer4[1].conv2.weight, source.resnet.layer4[1].conv2.weight)
    with pytest.raises(UserError, match="does not fit"):
        target.start_from(BUNDLED)


def test_other_files_are_refused_as_classifiers(tmp_path):
    (tmp_path / "empty").touch()
    for path, cause in (
        (BUNDLED, "not a crop classifier"),
        (tmp_path / "empty", "damaged"),
        (tmp_path, "no such file"),
    ):
        with pytest.raises(UserError, match=cause):
            load_classifier(path)


def test_no_seed_shows_a_classifier_the_images_that_a_detector_holds_out(colours, tmp_path, monkeypatch):
    data = shutil.copytree(colours, tmp_path / "data", ignore=shutil.ignore_patterns("val"))
    (data / "data.yaml").write_text("train: images/train\nnames: [red, blue]\n")
    held_out, seen = set(open_dataset(data).split("val").paths), set()

    def stop(split, *_):
        seen.update(split.paths)
        raise InterruptedError

    monkeypatch.setattr("sora_det.workflows.train_classifier.gather_crops", stop)
    for seed in (1, 2, 3):
        with pytest.raises(InterruptedError):
            train_classifier(data, tmp_path / "c.safetensors", seed=seed)
    assert held_out and seen and seen.isdisjoint(held_out)


def test_the_classifier_runs_beside_an_export_on_a_gpu_that_torch_lacks(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    CropClassifier(ClassifierSpec(("a", "b"), mix=0)).save(tmp_path / "c")
    found = detections([[4, 4, 20, 20, 0.5, 1]], ("a", "b"))
    rescored = Rescorer(tmp_path / "c", found.classes, 0.7, "cuda:0", None)(np.zeros((32, 32, 3), np.uint8), found)
    assert (rescored.scores[0], rescored.names[0]) == (0.5, "b")
