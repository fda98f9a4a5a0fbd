import pytest


@pytest.fixture
def small_tiles(change_platform):
    """Tiles of 8 by 8, so that a few dozen tokens take the loops."""
    change_platform(attention_tile_side=8)
