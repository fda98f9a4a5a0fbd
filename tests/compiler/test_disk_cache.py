import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import run_python

import torch_pjrt
from torch_pjrt._execute.state import state_of
from torch_pjrt._runtime import disk_cache, settings
from torch_pjrt._schedule.history import History


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "cache_folder", tmp_path / "cache")
    return tmp_path / "cache"


def hits(length=3):
    """Whether a program that is not in memory comes from the disk."""
    state_of(0).programs.clear()
    state_of(0).history = History()
    torch_pjrt.reset_metrics()
    assert torch.ones(length).to("xla").sum().item() == length
    assert torch_pjrt.metrics().compiles + torch_pjrt.metrics().disk_hits == 1
    return torch_pjrt.metrics().disk_hits == 1


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_warm_start_neither_probes_nor_traces(tmp_path):
    source = """
        import os, torch, torch_pjrt
        from torch_pjrt._programs import tracing
        from torch_pjrt._record import planner
        if os.listdir(os.environ["TORCH_PJRT_CACHE"]):
            planner.probe = tracing.Tracing.run = tracing._lower = None
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.GELU(), torch.nn.Linear(4, 1)).to("xla")
        optimizer = torch.optim.AdamW(model.parameters())
        for token in (1, 2, 7, 3):
            try:
                optimizer.zero_grad()
                loss = model((torch.ones(1).to("xla") * float(token)).long()).sum()
                loss.backward()
                optimizer.step()
                print(loss.item())
            except IndexError as error:
                print(error)
    """
    cold, warm = (run_python(source, TORCH_PJRT_CACHE=tmp_path).stdout for _ in range(2))
    assert cold == warm and "index 7" in warm


@pytest.mark.parametrize(
    "change",
    [
        ("torch.__version__", "9.9.9"),
        ("jax.__version__", "9.9.9"),
        ("jaxlib.__version__", "9.9.9"),
        ("torch_pjrt._runtime.disk_cache._topology", lambda: "another"),
    ],
    ids=lambda change: change[0],
)
def test_another_version_or_topology_is_a_miss(folder, monkeypatch, change):
    assert [hits(), hits()] == [False, True]
    monkeypatch.setattr(*change)
    assert not hits()


def test_another_precision_is_a_miss(folder):
    def product_hits(precision):
        torch.set_float32_matmul_precision(precision)
        state_of(0).programs.clear()
        torch_pjrt.reset_metrics()
        (torch.ones(2, 2).to("xla") @ torch.ones(2, 2).to("xla")).cpu()
        return torch_pjrt.metrics().disk_hits

    assert [product_hits(precision) for precision in ("highest", "medium", "highest")] == [0, 0, 1]


def test_other_numbers_that_are_compiled_in_are_a_miss(folder):
    for row in (1, 2):
        state_of(0).programs.clear()
        assert (torch.arange(4.0).to("xla")[row] + 0.5).item() == row + 0.5


@pytest.mark.slow
def test_a_changed_lowering_or_override_is_never_served_stale(tmp_path):
    package = shutil.copytree(Path(torch_pjrt.__file__).parent, tmp_path / "source" / "torch_pjrt")
    source = """
        import os, torch, torch_pjrt
        factor = float(os.environ["FACTOR"])
        kernel = lambda x: torch_pjrt.call_jax(lambda array: array * factor, x)
        torch_pjrt.overrides.register_op_override("jax", "aten", "cosh", "XLA", kernel)
        x = torch.ones(1).to("xla")
        print(x.cosh().item(), (x * 4).log2().item(), torch_pjrt.metrics().disk_hits)
    """

    def run(factor):
        variables = {"TORCH_PJRT_CACHE": tmp_path / "cache", "PYTHONPATH": package.parent, "FACTOR": factor}
        return run_python(source, **variables).stdout.split()

    assert [run(2), run(3)] == [["2.0", "2.0", "0"], ["3.0", "2.0", "1"]]
    lowerings = package / "_lowering" / "elementwise" / "pointwise.py"
    lowerings.write_text(lowerings.read_text().replace('pointwise("log2", _log2)', 'pointwise("log2", lax.neg)'))
    assert run(3) == ["3.0", "-4.0", "0"]


@pytest.mark.slow
def test_a_program_that_calls_a_library_runs_from_the_disk(tmp_path):
    source = """
        import torch, torch_pjrt
        print(torch.linalg.cholesky_ex(torch.tensor([[4.0]]).to("xla"))[0].item(), torch_pjrt.metrics().disk_hits)
    """
    assert [run_python(source, TORCH_PJRT_CACHE=tmp_path).stdout.split() for _ in range(2)] == [
        ["2.0", "0"],
        ["2.0", "1"],
    ]
