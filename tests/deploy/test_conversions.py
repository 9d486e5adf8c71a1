import platform
import shutil

import pytest

from helpers.deploy_cases import crowd_weights, scene
from helpers.predict_cases import records, save_photo, save_video
from sora_det.deploy import conversions
from sora_det.inference.sources import find_sources
from sora_det.weights.exports import Export
from sora_det.workflows import predict
from sora_det.workflows.prediction.workload import estimate_passes

pytestmark = pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="chosen on x86 only")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SORA_DET_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "conversions"


def test_a_long_job_converts_and_the_cache_follows_the_weights(thin_weights, tmp_path, cache, monkeypatch):
    weights = shutil.copy(thin_weights, tmp_path / "w.safetensors")
    photos = [save_photo(tmp_path / f"{seed}.jpg", scene(seed=seed)) for seed in range(2)]
    options = {"weights": weights, "device": "cpu", "precision": "float32", "conf": 0.02, "drawings": False}
    predict.predict(photos, out=tmp_path / "short", **options)
    assert not cache.exists()

    monkeypatch.setattr(conversions, "WORTH_CONVERTING", 2)
    predict.predict(photos, out=tmp_path / "long", **options)
    short, long = ([row["score"] for row in records(tmp_path / name)] for name in ("short", "long"))
    assert len(short) > 20
    assert long == pytest.approx(short, abs=0.001)
    assert isinstance(conversions.fastest(weights, "cpu", None, 1), Export)
    assert conversions.fastest(weights, "cuda", None, 1) == weights

    [tensors] = cache.glob("*/model.bin")
    whole = tensors.read_bytes()
    tensors.write_bytes(whole[:100])
    assert conversions.fastest(weights, "cpu", None, 1) == weights
    tensors.write_bytes(whole)
    crowd_weights(weights)
    assert conversions.fastest(weights, "cpu", None, 1) == weights


def test_a_named_runtime_converts_at_once_and_old_conversions_go(thin_weights, cache, monkeypatch):
    (cache / "old").mkdir(parents=True)
    monkeypatch.setattr(conversions, "KEPT_CONVERSIONS", 1)
    assert conversions.for_runtime(thin_weights, "onnxruntime").path == thin_weights
    assert [file.name for folder in cache.iterdir() for file in folder.iterdir()] == ["model.onnx"]
    assert not (cache / "old").exists()


def test_a_job_is_sized_by_its_photos_and_frames(tmp_path):
    save_photo(tmp_path / "a.jpg")
    save_video(tmp_path / "b.mp4", [scene()] * 12)
    (tmp_path / "c.mp4").write_bytes(b"damaged")
    assert estimate_passes(find_sources([tmp_path])[0], 3, 100) == 1 + 4
