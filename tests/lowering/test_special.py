"""Special functions over wider ranges than OpInfo samples, against SciPy, which is more accurate than torch."""

import numpy as np
import pytest
import torch
from scipy import special, stats

import torch_pjrt

POSITIVE = np.geomspace(1e-6, 200, 400)
REAL = np.linspace(-30, 30, 401)


def on_device(function, *arrays):
    result = function(*(torch.tensor(array, device="xla") for array in arrays)).cpu().numpy()
    assert not torch_pjrt.metrics().fallbacks
    return result


@pytest.mark.parametrize(
    ("name", "reference", "points"),
    [
        ("bessel_j0", special.j0, REAL),
        ("bessel_j1", special.j1, REAL),
        ("bessel_y0", special.y0, POSITIVE),
        ("bessel_y1", special.y1, POSITIVE),
        ("modified_bessel_k0", special.k0, POSITIVE),
        ("scaled_modified_bessel_k1", special.k1e, POSITIVE),
        ("airy_ai", lambda x: special.airy(x)[0], REAL),
        ("log_ndtr", special.log_ndtr, REAL),
    ],
)
def test_double_precision(name, reference, points):
    np.testing.assert_allclose(on_device(getattr(torch.special, name), points), reference(points), 1e-10, 1e-12)


def test_incomplete_gamma_of_large_arguments():
    a = np.geomspace(1, 1e18, 19)[:, None]
    x = a + np.sqrt(a) * np.linspace(-0.9, 3, 7)
    np.testing.assert_allclose(on_device(torch.igamma, a, x), special.gammainc(a, x), atol=1e-7)
    np.testing.assert_allclose(on_device(torch.igammac, a, x), special.gammaincc(a, x), atol=1e-7)


def test_dirichlet_gradient_follows_the_quantile():
    shapes = [0.2, 1.0, 3.0, 50.0, 2000.0]
    quantile, alpha, beta = (grid.ravel() for grid in np.meshgrid([0.01, 0.4, 0.9], shapes, shapes))
    x, step = stats.beta.ppf(quantile, alpha, beta), 1e-4 * alpha
    moved = stats.beta.ppf(quantile, alpha + step, beta) - stats.beta.ppf(quantile, alpha - step, beta)
    found = on_device(torch._dirichlet_grad, x, alpha, alpha + beta)
    np.testing.assert_allclose(found, moved / (2 * step) / (1 - x), rtol=1e-4)
