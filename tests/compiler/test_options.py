import pytest
import torch

import torch_pjrt
from torch_pjrt import get_custom_compile_options, set_custom_compile_options
from torch_pjrt._runtime import options

FAST_MATH = {"xla_cpu_enable_fast_math": True}


@pytest.fixture(autouse=True)
def cleared_options():
    yield
    set_custom_compile_options({})


def dumped(folder):
    return "".join(path.read_text() for path in folder.glob("*before_optimizations.txt"))


def test_options_reach_xla_and_stay_in_their_region(tmp_path):
    x = torch.ones(3).to("xla")
    before = x.tanh()
    with torch_pjrt.compile(custom_compile_options={"xla_dump_to": str(tmp_path)}):
        inside = x.sin()
    (before + inside + x.cos()).cpu()
    assert [name in dumped(tmp_path) for name in (" tanh(", " sine(", " cosine(")] == [False, True, False]


def test_work_runs_with_the_options_that_it_was_recorded_under(tmp_path):
    x = torch.ones(3).to("xla")
    set_custom_compile_options({"xla_dump_to": str(tmp_path)})
    recorded = x.tanh()
    set_custom_compile_options({})
    (recorded + x.cos()).cpu()
    assert [name in dumped(tmp_path) for name in (" tanh(", " cosine(")] == [True, False]


def test_a_change_compiles_once_more_and_changing_back_compiles_nothing():
    x, compiles = torch.ones(23).to("xla"), []
    for chosen in ({}, FAST_MATH, FAST_MATH, {}, {"xla_cpu_enable_fast_math": "true"}):
        set_custom_compile_options(chosen)
        (x * x).cpu()
        compiles.append(torch_pjrt.metrics().compiles)
    assert compiles == [1, 2, 2, 2, 2]


def test_regions_inherit_replace_nest_and_restore():
    inner = {"xla_backend_optimization_level": "1"}
    set_custom_compile_options(FAST_MATH)
    with torch_pjrt.compile():
        assert get_custom_compile_options() == FAST_MATH
        with pytest.raises(KeyError), torch_pjrt.compile(custom_compile_options=inner):
            with torch_pjrt.compile(custom_compile_options={}):
                assert get_custom_compile_options() == {}
            assert get_custom_compile_options() == inner
            raise KeyError
        assert get_custom_compile_options() == FAST_MATH


def test_the_users_options_win_over_ours():
    name = "xla_allow_excess_precision"
    assert options.with_defaults(())[name] is False
    assert options.with_defaults(options.validated({name: "True"}))[name] is True


@pytest.mark.parametrize(
    "bad", [{"xla_no_such_option": 1}, {"xla_cpu_enable_fast_math": "perhaps"}, {"xla_dump_to": ["a list"]}]
)
def test_a_bad_option_raises_when_it_is_given(bad):
    set_custom_compile_options(FAST_MATH)
    for give in (
        set_custom_compile_options,
        lambda chosen: torch_pjrt.compile(custom_compile_options=chosen),
        lambda chosen: torch.compile(torch.sin, backend="pjrt", options=chosen),
    ):
        with pytest.raises(ValueError, match=next(iter(bad))):
            give(bad)
    assert get_custom_compile_options() == FAST_MATH
