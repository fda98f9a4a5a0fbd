import runpy
from pathlib import Path

import pytest

from torch_pjrt._runtime import settings


@pytest.fixture
def read(monkeypatch):
    def with_variable(name, value):
        monkeypatch.setenv("XDG_CACHE_HOME", "/home/cache")
        monkeypatch.setenv(f"TORCH_PJRT_{name}", value)
        return runpy.run_path(settings.__file__)

    return with_variable


@pytest.mark.parametrize("word", ["off", "OFF", " Off ", "0", "False", "no", "None"])
def test_words_for_off(read, word):
    assert read("CACHE", word)["cache_folder"] is None
    assert read("MALLOC", word)["malloc"] == "off"


@pytest.mark.parametrize("word", ["", "ON", "1", "true", "Yes"])
def test_words_for_on(read, word):
    assert read("CACHE", word)["cache_folder"] == Path("/home/cache/torch_pjrt/programs")
    assert read("MALLOC", word)["malloc"] == "on"


def test_other_words(read):
    assert read("CACHE", "./OFF")["cache_folder"] == Path.cwd() / "OFF"
    assert read("MODE", "Eager")["mode"] == "eager"
    with pytest.raises(ValueError, match=r"TORCH_PJRT_MALLOC must be one of on, .* but is 'Maybe'"):
        read("MALLOC", "Maybe")
