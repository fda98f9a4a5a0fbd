import pytest

from torch_pjrt import overrides  # noqa: F401 (lists the shipped kernels)
from torch_pjrt._kernels import registry


@pytest.fixture(autouse=True)
def fresh_registry():
    """The public API can switch an override off, but never forgets one."""
    lists = {place: list(nodes) for place, nodes in registry._lists.items()}
    yield
    for names in (*registry._filters.values(), registry._opted_in):
        names.clear()
    registry._lists.update({place: lists.get(place, []) for place in registry._lists})
    registry._apply()
    for place in registry._lists.keys() - lists.keys():
        del registry._lists[place]
