import jax
import numpy as np
import pytest

from torch_pjrt._platforms.cpu import threefry
from torch_pjrt._runtime import client


@pytest.mark.parametrize("shape", [(), (0, 2), (7,), (3, 5, 4)])
def test_the_cpu_platform_draws_what_the_others_do(shape):
    with client.numerics():
        key = jax.random.fold_in(jax.random.key(2**40 + 3), len(shape))
        found = jax.jit(threefry.uniform, static_argnums=(1, 2))(key, shape, np.float32)
        np.testing.assert_array_equal(found, jax.random.uniform(key, shape, np.float32), strict=True)
