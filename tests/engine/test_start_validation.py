import pytest

from sora_det.engine.hooks.checkpoints import _as_start
from sora_det.weights.spec import ModelSpec, Preprocessing


@pytest.mark.parametrize(
    ("classes", "geometry", "validated"),
    [
        (("Car", "boat"), "box", True),
        (("car", "boat", "tent"), "box", True),
        (("car", "tent"), "box", False),
        (("car", "boat"), "oriented", False),
    ],
)
def test_only_a_start_that_could_be_the_result_is_validated(classes, geometry, validated):
    source = ModelSpec({}, ("boat", "car", "van"), Preprocessing(960))
    start = _as_start(source, ModelSpec({}, classes, Preprocessing(448), geometry=geometry))
    assert (start and start.preprocessing.size) == (960 if validated else None)
