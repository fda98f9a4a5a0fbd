import logging
import math
import threading

import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import run_python

import torch_pjrt
from torch_pjrt import overrides
from torch_pjrt.overrides import deregister_op_overrides, reenable_op_overrides, reorder_graphs_from_user_function


def register(impl, op="cosh", key="XLA", dsl="mine", **options):
    overrides.register_op_override(dsl, "aten", op, key, impl, allow_multiple_override=True, **options)


def constant(value):
    return lambda x: torch.full_like(x, value)


def cosh_of_zero(device="xla"):
    return torch.zeros(2, device=device).cosh()[0].item()


@pytest.mark.parametrize(("key", "device", "other"), [("XLA", "xla", "cpu"), ("CPU", "cpu", "xla")])
def test_takes_effect_at_once_on_its_own_device(key, device, other):
    assert cosh_of_zero(device) == 1
    register(constant(7), key=key)
    assert (cosh_of_zero(device), cosh_of_zero(other)) == (7, 1)


def test_fuses_into_the_tape():
    register(lambda x: torch_pjrt.call_jax(jnp.exp, x) + 1, dsl="jax")
    x = torch.arange(3.0)
    torch.testing.assert_close((x.to("xla") * 2).cosh().sum().cpu(), ((x * 2).exp() + 1).sum())
    assert (torch_pjrt.metrics().executions, torch_pjrt.metrics().fallbacks) == (1, {})


def test_pending_work_keeps_the_kernel_that_it_was_recorded_with():
    before = torch.zeros(1, device="xla").cosh()
    register(constant(7))
    assert (before + torch.zeros(1, device="xla").cosh()).item() == 8


def test_serves_the_backward_pass_and_keeps_the_ops_own_derivative():
    register(constant(7))
    x = torch.ones(2, device="xla", requires_grad=True)
    (x.sinh() + x.cosh()).sum().backward()
    assert x.grad.tolist() == pytest.approx([7 + math.sinh(1)] * 2)


@pytest.mark.parametrize("compile", [torch_pjrt.compile, lambda f: torch.compile(f, backend="pjrt", fullgraph=True)])
@pytest.mark.parametrize(("op", "built_in"), [("cosh", 1), ("arccosh", math.acosh(2))], ids=["kernel", "composite"])
def test_no_compiled_program_outlives_a_change(compile, op, built_in):
    function = compile(lambda x: getattr(torch, op)(x) + 1)
    x = torch.full((1,), 0.0 if op == "cosh" else 2.0, device="xla")
    assert function(x).item() == pytest.approx(built_in + 1)
    register(constant(7), op)
    assert function(x).item() == 8
    with torch.inference_mode():
        assert function(x).item() == 8
    register(constant(9), op, dsl="newer")
    assert function(x).item() == 10
    with overrides.disabled():
        assert function(x).item() == pytest.approx(built_in + 1)
    assert function(x).item() == 10


def test_a_compiled_graph_sees_the_tensors_that_an_override_closes_over():
    offset = torch.zeros(1, device="xla")
    register(lambda x: x + offset)
    function = torch.compile(lambda x: x.cosh(), backend="pjrt")
    assert function(torch.ones(1, device="xla")).item() == 1
    offset += 5
    assert function(torch.ones(1, device="xla")).item() == 6


def test_the_last_is_tried_first_and_may_decline():
    register(constant(2))
    register(lambda x: torch.full_like(x, 3) if x.ndim == 1 else NotImplemented)
    register(constant(4), cond=lambda x: x.dtype == torch.float64)
    inputs = [torch.zeros(1, dtype=torch.float64), torch.zeros(1), torch.zeros(1, 1)]
    assert [x.to("xla").cosh().item() for x in inputs] == [4, 3, 2]


def test_an_unconditional_override_never_declines():
    register(constant(2), cond=lambda x: False, unconditional_override=True)
    assert cosh_of_zero() == 2
    register(lambda x: NotImplemented, unconditional_override=True, dsl="stubborn")
    with pytest.raises(RuntimeError, match=r"'stubborn' override of aten::cosh is unconditional"):
        cosh_of_zero()


@pytest.mark.parametrize(("key", "device"), [("XLA", "xla"), ("CPU", "cpu")])
def test_the_same_op_inside_reaches_the_next_and_then_the_built_in(key, device):
    register(lambda x: x.cosh() + 1, key=key)
    register(lambda x: x.cosh() * 10 + x.cosh(), key=key)
    assert cosh_of_zero(device) == 22


def test_another_thread_starts_at_the_top_meanwhile():
    seen = []

    def impl(x):
        if threading.current_thread() is threading.main_thread():
            thread = threading.Thread(target=lambda: seen.append(cosh_of_zero()))
            thread.start()
            thread.join()
        return x.cosh() + 1

    register(impl)
    assert [cosh_of_zero(), *seen] == [2, 2]


def test_an_error_in_an_override_leaves_the_chain_working():
    register(lambda x: x.cosh() + 1 if x.ndim else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        torch.zeros((), device="xla").cosh()
    assert cosh_of_zero() == 2


@pytest.mark.parametrize(("key", "device"), [("XLA", "xla"), ("CPU", "cpu")])
def test_numbers_and_keywords_keep_their_meaning(key, device):
    register(lambda a, b, *, alpha=1: a - b * alpha, "add.Tensor", key, cond=lambda a, b, **_: a.ndim == 2)
    half = torch.ones(1, dtype=torch.float16, device=device)
    assert ((half + 0.5).dtype, (half + 0.5).item()) == (torch.float16, 1.5)
    assert torch.add(half[None], 2, alpha=3).item() == -5


def test_in_place_and_many_result_ops():
    register(lambda x: x.fill_(7), "cosh_")
    register(lambda x, dim, keepdim=False: x.min(dim, keepdim), "max.dim")
    x = torch.tensor([3.0, 1.0, 2.0], device="xla")
    assert [result.item() for result in x.max(0)] == [1, 1]
    assert x.cosh_() is x and x.tolist() == [7, 7, 7]


def test_results_whose_shape_depends_on_values_or_floats():
    register(lambda x: x.nonzero(), "nonzero")
    register(lambda *args, **kwargs: torch.ops.aten.upsample_nearest1d.vec(*args, **kwargs), "upsample_nearest1d.vec")
    assert torch.tensor([0, 1, 1], device="xla").nonzero().tolist() == [[1], [2]]
    x = torch.ones(1, 1, 2, device="xla")
    assert [F.interpolate(x, scale_factor=factor).shape[2] for factor in (2.0, 3.0)] == [4, 6]


def test_a_composite_is_differentiated_through_its_override():
    x = torch.tensor([3.0], device="xla", requires_grad=True)
    register(lambda x: x * x * x, "square", cond=lambda x: x.ndim == 1)
    assert torch.autograd.grad(x.square(), x)[0].item() == 27
    assert torch.autograd.grad(x[0].square(), x)[0].item() == 6
    deregister_op_overrides(disable_op_symbols="square")
    assert torch.autograd.grad(x.square(), x)[0].item() == 6


def test_autocast_does_not_reach_inside_a_kernel():
    register(lambda x: x @ x)
    with torch.autocast("xla", torch.bfloat16):
        assert torch.full((1, 1), 1.001, device="xla").cosh().item() == pytest.approx(1.001**2)


def test_a_result_gets_the_built_ins_strides_and_memory_of_its_own():
    x = torch.arange(6.0, device="xla").view(2, 3)
    register(lambda x: x)
    x.cosh().zero_()
    register(lambda x: x.t().contiguous().t())
    assert x.cosh().view(6).tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(("key", "device"), [("XLA", "xla"), ("CPU", "cpu")])
@pytest.mark.parametrize("op", ["cosh", "square"])
@pytest.mark.parametrize(
    ("impl", "found"),
    [(lambda x: x[:1], r"shape \[1\]"), (torch.Tensor.double, "float64"), (lambda x: None, "NoneType")],
)
def test_a_wrong_result_names_the_dsl(key, device, op, impl, found):
    register(impl, op, key, dsl="triton")
    with pytest.raises(
        RuntimeError, match=rf"'triton' override of aten::{op} returned .*{found}.*float32 of shape \[2"
    ):
        getattr(torch.zeros(2, device=device), op)()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("prims", "cosh", "XLA"), "aten"),
        (("aten", "coshh", "XLA"), "no ATen op 'coshh'"),
        (("aten", "add", "XLA"), r"overloads are .*add\.Tensor"),
        (("aten", "", "XLA"), "no ATen op"),
        (("aten", "cosh", "TPU"), "dispatch_key"),
        (("aten", "cosh", "Autograd"), "dispatch_key"),
        (("aten", "sinh", "XLA"), "allow_multiple_override"),
    ],
)
def test_bad_registrations(arguments, message):
    register(torch.sin, "sinh")
    with pytest.raises(ValueError, match=message):
        overrides.register_op_override("other", *arguments, torch.cos)
    assert overrides.get_dsl_operations("other") == []


def test_with_nothing_active_the_dispatcher_is_as_it_was():
    def tables():
        return [torch._C._dispatch_dump_table(f"aten::{op}") for op in ("cosh", "square")]

    before = tables()
    for op in ("cosh", "square"):
        for key in ("XLA", "CPU", "CUDA"):
            register(constant(7), op, key)
    assert tables() != before
    deregister_op_overrides(disable_dsl_names="mine")
    assert tables() == before


def test_filters_hold_for_later_registrations_and_all_must_clear():
    deregister_op_overrides(disable_dsl_names=["mine", "other"], disable_op_symbols="cosh")
    register(constant(7))
    reenable_op_overrides(enable_dsl_names="mine")
    assert cosh_of_zero() == 1
    reenable_op_overrides(enable_op_symbols=["cosh"])
    assert cosh_of_zero() == 7


def test_any_sequence_of_filter_edits_picks_the_last_active_node():
    values = {"a": 2, "b": 3, "c": 4}
    for dsl, value in values.items():
        register(constant(value), dsl=dsl)
    kinds = {**dict.fromkeys(values, "dsl_names"), "cosh": "op_symbols", "XLA": "dispatch_keys"}
    off = set()

    @settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(sorted(kinds)), st.booleans(), st.integers())
    def edit(name, enable, _):
        if enable:
            reenable_op_overrides(**{f"enable_{kinds[name]}": name})
        else:
            deregister_op_overrides(**{f"disable_{kinds[name]}": name})
        (off.discard if enable else off.add)(name)
        active = [value for dsl, value in values.items() if not off & {dsl, "cosh", "XLA"}]
        assert cosh_of_zero() == [1, *active][-1]

    edit()


def test_disabled_restores_the_filters_as_they_were():
    register(constant(2), dsl="a")
    register(constant(3), dsl="b")
    register(constant(4), dsl="c")
    deregister_op_overrides(disable_dsl_names="c")
    with pytest.raises(KeyError), overrides.disabled(dsl_names=["b", "c"]):
        assert cosh_of_zero() == 2
        raise KeyError
    assert cosh_of_zero() == 3


def test_reordering_applies_at_once_or_at_the_next_change():
    register(constant(2), dsl="a")
    register(constant(3), dsl="b")
    reorder_graphs_from_user_function(lambda op, key, nodes: nodes[::-1])
    assert cosh_of_zero() == 3
    register(torch.sin, "sinh")
    assert cosh_of_zero() == 2
    reorder_graphs_from_user_function(
        lambda op, key, nodes: [node for node in nodes if node.dsl_name != "a"], reregister_overrides=True
    )
    assert (cosh_of_zero(), overrides.get_dsl_operations("a")) == (3, [])


def test_nodes_describe_their_override():
    register(torch.sin, unconditional_override=True)
    deregister_op_overrides(disable_dispatch_keys="XLA")
    seen = {}
    reorder_graphs_from_user_function(lambda op, key, nodes: seen.setdefault((op, key), nodes))
    (node,) = seen["cosh", "XLA"]
    assert (node.dsl_name, node.op_symbol, node.dispatch_key, node.override_fn) == ("mine", "cosh", "XLA", torch.sin)
    assert (node.unconditional_override, node.active) == (True, False)


@pytest.mark.parametrize("fault", [lambda nodes: nodes.clear() or 1 / 0, lambda nodes: None, lambda nodes: ["node"]])
def test_a_faulty_reordering_spoils_only_its_own_list(fault, caplog):
    register(constant(2))
    register(constant(3), "sinh")
    with caplog.at_level(logging.WARNING):
        reorder_graphs_from_user_function(
            lambda op, key, nodes: fault(nodes) if op == "cosh" else [], reregister_overrides=True
        )
    assert ["cosh" in record.getMessage() for record in caplog.records] == [True]
    assert (cosh_of_zero(), torch.zeros(1, device="xla").sinh().item()) == (2, 0)


def test_listing(capsys):
    register(torch.sin, "sinh")
    register(torch.sin, "cosh")
    register(torch.sin, "cosh", "CPU")
    deregister_op_overrides(disable_dispatch_keys="CPU")
    assert overrides.get_dsl_operations("mine") == ["cosh", "sinh"]
    overrides.print_overrides()
    printed = capsys.readouterr().out
    assert "cosh for CPU:\n  mine: inactive\ncosh for XLA:\n  mine: active\n" in printed
    assert "disabled dispatch_keys: CPU" in printed


@pytest.mark.slow
@pytest.mark.cpu_platform
def test_registering_starts_no_device_and_replays_keep_to_the_right_kernels():
    run_python(
        """
        import jax.numpy as jnp, torch, torch_pjrt
        from torch_pjrt import overrides

        overrides.register_op_override("jax", "aten", "cosh", "XLA", lambda x: torch_pjrt.call_jax(jnp.negative, x))
        overrides.register_op_override("mine", "aten", "sinh", "CPU", lambda x: x + 100)
        assert not torch.xla.is_initialized()
        for size in range(1, 30):
            x = torch.ones(size).to("xla")
            assert ((x * 2).cosh() + (x - 1).sinh()).sum().item() == -2 * size
            if torch_pjrt.metrics().replays > 2:
                break
        assert torch_pjrt.metrics().replays > 2
        """,
        TORCH_PJRT_MODE="auto",
    )


def test_the_devices_own_composite_compiles_under_an_override_that_declines_and_after_it():
    def assert_compiles():
        compiled = torch.compile(lambda x: F.scaled_dot_product_attention(x, x, x), backend="pjrt", fullgraph=True)
        torch.testing.assert_close(compiled(x.to("xla")).cpu(), F.scaled_dot_product_attention(x, x, x))

    x = torch.randn(1, 2, 5, 4)
    register(lambda *_, **__: NotImplemented, op="scaled_dot_product_attention")
    assert_compiles()
    deregister_op_overrides(disable_dsl_names="mine")
    assert_compiles()
