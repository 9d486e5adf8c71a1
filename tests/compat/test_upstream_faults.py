"""Each test shows a fault upstream. When one fails, upstream has changed, and our repair can go."""

import subprocess
import sys

import pytest
import torch

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the fault shows only without a GPU")


def fails_with(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode != 0
    return done.stderr


def test_mmcvs_operators_do_not_import_without_an_ext_module():
    assert "mmcv._ext" in fails_with("import sys; sys.modules['mmcv._ext'] = None; import mmcv.ops")


def test_our_ext_module_gives_nms_and_names_what_it_lacks():
    from mmcv.ops import box_iou_rotated, nms

    boxes = torch.tensor([[0.0, 0, 10, 10], [1, 1, 11, 11], [20, 20, 30, 30]])
    assert nms(boxes, torch.tensor([0.5, 0.9, 0.7]), 0.5)[1].tolist() == [1, 2]
    with pytest.raises(NotImplementedError, match=r"box_iou_rotated.*compiled mmcv"):
        box_iou_rotated(torch.ones(1, 5), torch.ones(1, 5))


def test_config_bases_in_a_package_need_pkg_resources(monkeypatch):
    from mmengine.utils import get_installed_path

    monkeypatch.setitem(sys.modules, "pkg_resources", None)  # as with setuptools 82 and later
    with pytest.raises(ModuleNotFoundError, match="pkg_resources"):
        get_installed_path("mmdet")


def test_mmengines_checkpoints_are_not_plain_data(tmp_path):
    from mmengine.logging import MessageHub

    from sora_det.compat.repairs import _message_hub_state as upstream_state

    hub = MessageHub.get_instance("upstream")
    hub.update_scalar("loss", 1.0)
    torch.save({"message_hub": upstream_state(hub)}, tmp_path / "theirs.pth")
    with pytest.raises(Exception, match="Weights only load failed"):
        torch.load(tmp_path / "theirs.pth", weights_only=True)


def test_a_classic_config_cannot_have_a_python_style_base():
    from sora_det.compat.config_bases import _read_file as upstream_read
    from sora_det.engine.config import shipped_configs

    with pytest.raises(RuntimeError, match="inheritance chain"):
        upstream_read(str(shipped_configs()["sora_det_visdrone"]))


def test_mmengine_needs_a_function_that_python_3_14_dropped(monkeypatch):
    from mmengine.utils.dl_utils import mmcv_full_available

    from sora_det.compat.repairs import restore_find_loader

    monkeypatch.delattr("pkgutil.find_loader", raising=False)
    with pytest.raises(AttributeError, match="find_loader"):
        mmcv_full_available()
    restore_find_loader()
    assert mmcv_full_available()


@no_gpu
def test_mmengines_mixed_precision_refuses_the_cpu():
    from mmengine.optim import AmpOptimWrapper

    with pytest.raises(AssertionError, match="only available"):
        AmpOptimWrapper(dtype="bfloat16", optimizer=torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1))


@no_gpu
def test_mmengines_launcher_needs_a_gpu(monkeypatch):
    from mmengine.dist import init_dist

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises((RuntimeError, AttributeError), match=r"(?i)cuda|nvidia"):
        init_dist("pytorch", backend="gloo")
