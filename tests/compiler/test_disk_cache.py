import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import run_python

import torch_pjrt
from torch_pjrt._runtime import disk_cache, settings
from torch_pjrt._trace import executor


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "cache_folder", tmp_path / "cache")
    return tmp_path / "cache"


def hits(length=3):
    """Whether a program that is not in memory comes from the disk."""
    executor.programs.clear()
    torch_pjrt.reset_metrics()
    assert torch.ones(length).to("xla").sum().item() == length
    assert torch_pjrt.metrics().compiles + torch_pjrt.metrics().disk_hits == 1
    return torch_pjrt.metrics().disk_hits == 1


def test_a_second_process_compiles_nothing(tmp_path):
    source = """
        import torch, torch_pjrt
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1)).to("xla")
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(4):
            loss = model(torch.randint(5, (3,)).to("xla")).sum()
            loss.backward()
            optimizer.step()
        print(loss.item(), torch_pjrt.metrics().compiles)
    """

    def run(_=None):
        return run_python(source, TORCH_PJRT_CACHE=tmp_path).stdout.split()

    with ThreadPoolExecutor(2) as pool:
        at_once = list(pool.map(run, range(2)))
    assert run() == [at_once[0][0], "0"]
    assert at_once[0][0] == at_once[1][0]
    assert at_once[0][1] != "0" or at_once[1][1] != "0"


def test_entries_are_private(folder):
    assert [hits(), hits()] == [False, True]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry, _: entry.write_bytes(entry.read_bytes()[:-9]),
        lambda entry, _: entry.write_bytes(b""),
        lambda entry, other: entry.write_bytes(other.read_bytes()),
        lambda entry, _: entry.chmod(0o666),
    ],
    ids=["truncated", "empty", "foreign", "writable by others"],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(folder, damage):
    hits(4)
    (other,) = folder.iterdir()
    hits()
    damage(next(entry for entry in folder.iterdir() if entry != other), other)
    assert [hits(), hits()] == [False, True]


def test_a_full_disk_is_a_miss(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "open", lambda *_: open("/dev/full", "wb"), raising=False)  # noqa: SIM115
    assert [hits(), hits()] == [False, False]
    assert not list(folder.iterdir())


def test_an_unusable_folder_is_a_miss(folder):
    folder.write_text("not a folder")
    assert [hits(), hits()] == [False, False]


def test_the_entries_used_longest_ago_go_first(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_ENTRIES", 2)
    assert [hits(length) for length in (2, 3, 2, 4, 2, 3)] == [False, False, True, False, True, False]


def test_options_are_part_of_the_key(folder):
    hits()
    with torch_pjrt.compile(name="torch_pjrt", custom_compile_options={"xla_cpu_enable_fast_math": True}):
        assert not hits()
