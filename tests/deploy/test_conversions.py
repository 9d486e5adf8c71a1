import shutil

import pytest

from helpers.deploy_cases import crowd_weights
from sora_det.deploy import conversions


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SORA_DET_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "conversions"


def test_the_cache_follows_the_weights_and_old_conversions_go(thin_weights, tmp_path, cache, monkeypatch):
    weights = shutil.copy(thin_weights, tmp_path / "w.safetensors")
    (cache / "old").mkdir(parents=True)
    monkeypatch.setattr(conversions, "KEPT_CONVERSIONS", 1)
    assert conversions.for_runtime(weights, "openvino").path == weights
    assert len(list(cache.iterdir())) == 1 and not (cache / "old").exists()

    monkeypatch.setattr(conversions, "_convert", lambda *_: "converted again")
    assert conversions.for_runtime(weights, "openvino").path == weights
    [tensors] = cache.glob("*/model.bin")
    whole = tensors.read_bytes()
    tensors.write_bytes(whole[:100])
    assert conversions.for_runtime(weights, "openvino") == "converted again"
    tensors.write_bytes(whole)
    crowd_weights(weights)
    assert conversions.for_runtime(weights, "openvino") == "converted again"
