import numpy as np
import pytest

from sora_det.geometry.resize import fitted_shape, resize


def exact_mean(image, shape):
    """From running sums, in float64."""
    image = image.astype(np.float64)
    for length in shape:
        edges = np.linspace(0, len(image), length + 1)
        whole = np.minimum(edges.astype(int), len(image) - 1)
        sums = (image.cumsum(0) - image)[whole] + image[whole] * (edges - whole)[:, None, None]
        image = (np.diff(sums, axis=0) * length / len(image)).transpose(1, 0, 2)
    return image


@pytest.mark.parametrize(
    ("source", "size"),
    [((765, 1360), 640), ((540, 960), 400), ((960, 540), 320), ((514, 514), 256), ((516, 516), 254), ((900, 300), 200)],
)
def test_shrinking_gives_the_mean_over_each_area(source, size, monkeypatch):
    monkeypatch.setattr("cv2.getNumThreads", lambda: 1)
    image, shape = (
        np.random.default_rng(size).integers(256, size=(*source, 3), dtype=np.uint8),
        fitted_shape(source, size),
    )
    image[:40], image[-40:] = 255, image[-40:] // 128 * 255
    for view in (image, image[::-1, :, ::-1]):
        errors = resize(view, shape) - exact_mean(view, shape)
        assert np.abs(errors).max() <= 0.501
        assert abs(errors.mean()) < 0.01
