import json
import os
import pickle
import re
from pathlib import Path

import msgspec
import pytest
import safetensors.torch
import torch

from helpers.training_cases import ARCHITECTURE, narrow_network
from sora_det import UserError
from sora_det.cli.main import main
from sora_det.models.precision import fast_dtype
from sora_det.weights.files import load_weights, save_weights
from sora_det.weights.finetune import adopt_weights
from sora_det.weights.spec import ModelSpec

SPEC = ModelSpec(ARCHITECTURE, ("car", "boat", "tent"))


@pytest.fixture
def saved(tmp_path):
    save_weights(tmp_path / "w.safetensors", SPEC, narrow_network().state_dict())
    return tmp_path / "w.safetensors"


def test_weights_come_back_whole(saved):
    weights = load_weights(saved)
    assert weights.spec == SPEC
    torch.testing.assert_close(weights.build().state_dict(), narrow_network().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("source", [[], ["sora_det_visdrone"]])
def test_info_gives_the_specified_counts_for_the_bundled_weights_and_their_config(source, capsys):
    assert main(["info", *source, "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["params_train"], facts["params_fused"], round(facts["gflops"], 1)) == (7_971_112, 6_945_832, 48.8)
    assert facts["classes"][3] == "car"


@pytest.mark.skipif(fast_dtype(torch.device("cpu")) != torch.bfloat16, reason="takes minutes without bfloat16")
def test_the_bundled_weights_score_as_their_card_says_and_beat_those_they_started_from(real_data, tmp_path, capsys):
    size = "960"
    card = (Path(__file__).parents[2] / "docs" / "model-card.md").read_text()
    expected = map(float, re.search(rf"\| {size} \| (\S+) \| (\S+) ", card).groups())
    first = json.loads((real_data / "weights" / "scores.json").read_text())[size]
    options = ["--protocol", "coco", "--json", "--out", str(tmp_path)]
    assert main(["test", "--data", str(real_data / "VisDrone"), *options]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert [scores["AP"], scores["AP50"]] == pytest.approx(list(expected), abs=0.3)
    assert scores["AP"] > first["AP"] + 1


def _change(path, spec=SPEC, **tensors):
    state = {**safetensors.torch.load_file(path), **tensors}
    save_weights(path, spec, {name: value for name, value in state.items() if value is not None})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.unlink(), "no such weights file"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-99]), "damaged"),
        (lambda path: safetensors.torch.save_file({"a": torch.zeros(1)}, path), "no SORA-DET model description"),
        (lambda path: torch.save({"state_dict": {}}, path), "not a.* checkpoint"),
        (lambda path: _change(path, msgspec.structs.replace(SPEC, format_version=99)), "Upgrade"),
        (lambda path: _change(path, msgspec.structs.replace(SPEC, classes=("a",))), r"\(3,.*not \(1,"),
        (lambda path: _change(path, ModelSpec({"backbone": {}}, SPEC.classes)), "cannot be built"),
        (lambda path: _change(path, **{"head.box.0.2.bias": None}), "head.box.0.2.bias is missing"),
        (lambda path: _change(path, **{"head.box.0.2.bias": torch.full((64,), torch.nan)}), "not finite"),
    ],
)
def test_wrong_weights_are_named(saved, spoil, cause):
    spoil(saved)
    with pytest.raises(UserError, match=f"w.safetensors: .*{cause}"):
        load_weights(saved).build()


@pytest.mark.parametrize("write", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value, 2))])
def test_pickled_code_is_refused_and_not_run(write, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write({"meta": Payload()}, tmp_path / "w.pth")
    with pytest.raises(UserError, match="could run code"):
        load_weights(tmp_path / "w.pth")
    assert not (tmp_path / "ran").exists()


def test_fine_tuning_keeps_everything_but_the_outputs_of_new_classes(saved):
    source, network = load_weights(saved), narrow_network(classes=2, seed=1)
    fresh = network.head.cls[0][2].weight.clone()
    adopt_weights(network, ("kayak", "Tent"), source)
    assert torch.equal(network.head.cls[0][2].weight[0], fresh[0])
    assert torch.equal(network.head.cls[0][2].weight[1], source.state["head.cls.0.2.weight"][2])
    changed = {name for name, value in network.state_dict().items() if not torch.equal(value, source.state[name])}
    assert changed == {f"head.cls.{level}.2.{kind}" for level in range(4) for kind in ("weight", "bias")}


def test_fine_tuning_on_so_many_classes_that_the_branch_widens(saved):
    source, network = load_weights(saved), narrow_network(classes=200, seed=1)
    adopt_weights(network, ["car", *map(str, range(199))], source)
    for name, value in network.state_dict().items():
        assert name.startswith("head.cls.") or torch.equal(value, source.state[name])


def test_fine_tuning_refuses_any_other_missing_weight(saved):
    _change(saved, **{"neck.nodes.x3.conv.weight": None})
    with pytest.raises(UserError, match=r"x3\.conv\.weight is missing"):
        adopt_weights(narrow_network(classes=2), ("a", "b"), load_weights(saved))
