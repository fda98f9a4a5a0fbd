import pytest


@pytest.fixture
def small_tiles(monkeypatch, own_plans):
    """Tiles of 8 by 8, so that a few dozen tokens take the loops."""
    from torch_pjrt._lowering.attention import blockwise

    monkeypatch.setattr(blockwise, "CPU_SIDE", 8)
    monkeypatch.setattr(blockwise, "ACCELERATOR_SIDE", 8)


@pytest.fixture
def replayed(auto_mode, state, monkeypatch):
    monkeypatch.setattr(state.history, "reason_to_replay", lambda *_: "a test asks for it")
