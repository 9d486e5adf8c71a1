import numpy as np
import pytest

from sora_det.geometry.resize import fitted_shape, padded_shape, resize, to_canvas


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
def test_shrinking_gives_the_mean_over_each_area(source, size):
    image, shape = (
        np.random.default_rng(size).integers(256, size=(*source, 3), dtype=np.uint8),
        fitted_shape(source, size),
    )
    image[:40], image[-40:] = 255, image[-40:] // 128 * 255
    for view in (image, image[::-1, :, ::-1]):
        errors = resize(view, shape) - exact_mean(view, shape)
        assert np.abs(errors).max() <= 0.501
        assert abs(errors.mean()) < 0.01


@pytest.mark.parametrize("bands", [1, 2, 4, 5, 16])
@pytest.mark.parametrize("shape", [(13, 17), (60, 90)])
def test_any_number_of_bands_is_resized_as_each_band_alone(bands, shape):
    image = np.random.default_rng(bands).integers(256, size=(30, 45, bands), dtype=np.uint8)
    alone = np.dstack([resize(image[..., band].copy(), shape) for band in range(bands)])
    canvas = to_canvas([image], shape)
    assert canvas.shape == (1, *padded_shape(shape), bands)
    np.testing.assert_allclose(canvas[0, : shape[0], : shape[1]], alone, atol=1)
