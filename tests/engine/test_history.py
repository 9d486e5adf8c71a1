import json
import math
from types import SimpleNamespace

from sora_det.engine.hooks.reporting import ReportHook


def test_the_history_is_strict_json(tmp_path):
    loop = SimpleNamespace(history=[{"epoch": 1, "loss": math.nan, "AP": 2.5, "lr": math.inf}])
    ReportHook().before_train(SimpleNamespace(work_dir=tmp_path, train_loop=loop))
    assert json.loads((tmp_path / "history.json").read_text()) == [{"epoch": 1, "loss": None, "AP": 2.5, "lr": None}]
