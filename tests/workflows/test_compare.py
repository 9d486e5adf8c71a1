import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from sora_det import Detector
from sora_det.cli.main import main
from sora_det.geometry.detections import Detections
from sora_det.visualization.feature_maps import activations, heat_map
from sora_det.visualization.panels import Panel, sheet, wrapped
from sora_det.workflows.compare import _relabel
from sora_det.workflows.naming import model_name


class Brightness(nn.Module):
    """A network whose maps are the brightness above the padding's, at strides 4 and 16."""

    class Neck(nn.Module):
        def forward(self, images):
            return tuple(nn.functional.avg_pool2d((images.float() - 114).relu(), stride) for stride in (4, 16))

    def __init__(self):
        super().__init__()
        self.neck, self.weight = self.Neck(), nn.Parameter(torch.zeros(1))

    def candidates(self, images, limit):
        return self.neck(images)


def test_a_heat_map_lies_over_what_caused_it():
    image = np.zeros((140, 400, 3), np.uint8)  # padding adds 26 rows to the 70 that the network sees
    image[96:128, 320:352] = 255
    maps = activations(Brightness(), image, 200)
    assert list(maps) == [4, 16]
    for activation in maps.values():
        hot = heat_map(np.zeros_like(image), activation).sum(axis=2) > 300
        assert (hot == image[..., 0].astype(bool)).mean() > 0.995 and hot[100:124, 324:348].all()
    assert heat_map(image, np.zeros((70, 200), np.float32)).shape == image.shape


@pytest.mark.parametrize(("count", "shape"), [(1, [1]), (3, [3]), (4, [2, 2]), (7, [3, 3, 1])])
def test_a_sheet_holds_every_panel_whole(count, shape):
    panels = [Panel("long name " * 20, ": 5", np.full((30, 50, 3), (n, 0, 200), np.uint8)) for n in range(count)]
    assert list(map(len, wrapped(panels))) == shape
    pixels = sheet(wrapped(panels))
    assert [(pixels == panel.pixels[0, 0]).all(axis=2).sum() for panel in panels] == [30 * 50] * count


def test_a_class_has_one_label_in_every_panel():
    found = Detections(np.zeros((2, 4)), np.ones(2), np.array([0, 1]), ("Van", "car"))
    assert _relabel(found, ("car", "bus", "van")).labels.tolist() == [2, 0]


def test_a_model_is_named_after_its_folder_where_its_file_says_nothing(tmp_path):
    (tmp_path / "int8.v2").mkdir()
    (tmp_path / "int8.v2" / "model.xml").touch()
    paths = ["run/best.safetensors", "run/last.pth", "run/small.onnx", "int8.v2/model.xml", "int8.v2"]
    assert [model_name(tmp_path / path) for path in paths] == ["run", "run", "small", "int8.v2", "int8.v2"]


def test_the_command_draws_beside_its_sources_and_never_takes_its_own_sheets(tmp_path, capsys):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        noise = np.random.default_rng(ord(folder)).integers(0, 256, (60, 90, 3), np.uint8)
        Image.fromarray(noise).save(tmp_path / folder / "photo.png")
    command = ["compare", str(tmp_path), "--out", str(tmp_path), "--size", "64", "--conf", "0.001", "--json"]
    assert main([*command, "--weights", "bundled", "--weights", "bundled", "--features"]) == 0
    images = json.loads(capsys.readouterr().out)["images"]
    expected = len(Detector(size=64, conf=0.001)(tmp_path / "a" / "photo.png"))
    assert expected and images[0]["objects"] == {"bundled (1)": expected, "bundled (2)": expected}
    sizes = [Image.open(path).size for path in {path for image in images for path in image["files"]}]
    assert sorted(width // 640 for width, _ in sizes) == [2, 2, 5, 5]
    assert main(command) == 0
    assert len(json.loads(capsys.readouterr().out)["images"]) == 2


def test_bad_input_gets_one_message(tmp_path, capsys):
    Image.new("RGB", (8, 8)).save(photo := tmp_path / "photo.png")
    (video := tmp_path / "film.mp4").touch()
    for arguments, message in [
        ([tmp_path / "none.jpg"], "matches no file"),
        ([video], "is a video"),
        ([photo, "--weights", tmp_path / "none"], "no such weights file"),
        ([photo, "--weights", "m.onnx", "--features"], "shows no feature maps"),
        ([photo, "--name", "a", "--name", "b"], "Give one each"),
    ]:
        assert main(["compare", *map(str, arguments), "--out", str(tmp_path / "out")]) == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
