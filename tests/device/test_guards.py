import pytest
import torch
from support import assert_matches_cpu

import torch_pjrt
from torch_pjrt._device import guards
from torch_pjrt._ir.operators import forms_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NOT_DENSE = {
    "quantized": [
        lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.quint8),
        lambda x: torch.quantize_per_tensor(torch.eye(2), 0.1, 0, torch.quint8).to("xla"),
        lambda x: x.to(torch.qint8),
    ],
    "strided nested": [lambda x: torch.nested.nested_tensor([x, x[:1]]), torch.nested.as_nested_tensor],
}


@pytest.mark.parametrize(("kind", "make"), [(kind, make) for kind, makers in NOT_DENSE.items() for make in makers])
def test_quantized_and_nested_tensors_are_refused(kind, make):
    x = torch.eye(2).to("xla")
    with pytest.raises(NotImplementedError, match=f"the xla device has no {kind} tensors"):
        make(x)
    assert x.tolist() == [[1, 0], [0, 1]]


def test_the_cpu_keeps_its_sparse_and_quantized_tensors():
    assert torch.eye(2).to_sparse().double().to_dense().tolist() == [[1, 0], [0, 1]]
    assert torch.quantize_per_tensor(torch.ones(1), 0.5, 0, torch.quint8).int_repr().tolist() == [2]
    assert torch.quasirandom.SobolEngine(1).draw(2).tolist() == [[0], [0.5]]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("base", guards.READERS_OF_MEMORY)
def test_an_op_that_reads_memory_is_refused(base, mode):
    with mode():
        examples = {"Tensor": torch.ones(2, 2).to("xla"), "int": 1, "float": 1.0, "number": 1, "bool": False}
        assert forms_of(f"aten::{base}")
        for form in forms_of(f"aten::{base}"):
            with pytest.raises(NotImplementedError, match="Call it with CPU tensors"):
                form([examples.get(str(argument.type)) for argument in form.arguments])


def test_reshape_from_a_tensor_on_the_device():
    assert_matches_cpu(torch._reshape_from_tensor, torch.randn(6), torch.tensor([2, -1]), grad=True)


def test_a_lazy_clone_does_not_share_writes():
    assert_matches_cpu(lambda x: (x._lazy_clone().add_(1), x), torch.randn(3), grad=True)


def test_byteswap_is_refused():
    with pytest.raises(NotImplementedError, match="Swap a copy on the CPU"):
        torch.ones(2).to("xla").untyped_storage().byteswap(torch.float32)


@torch.library.custom_op("guards_test::halve_", mutates_args=["x"], device_types="cpu")
def halve_(x: torch.Tensor) -> torch.Tensor:
    return x.div_(2).sum()


def test_a_fallback_writes_through_views_and_is_counted():
    x = torch.arange(4.0).to("xla")
    with torch_pjrt.explain() as report:
        total = halve_(x[1::2])
    assert (total.device, total.item(), x.tolist()) == (x.device, 2, [0, 0.5, 2, 1.5])
    assert torch_pjrt.metrics().fallbacks == {"guards_test::halve_": 1}
    assert [event.kind for event in report].count("fallback") == 1


def test_a_collective_never_falls_back():
    with torch.library._scoped_library("c10d_guards_test", "DEF") as library:
        library.define("reduce_(Tensor(a!) x) -> ()")
        library.impl("reduce_", lambda x: None, "CPU")
        with pytest.raises(NotImplementedError, match="this process group cannot take xla tensors"):
            torch.ops.c10d_guards_test.reduce_(torch.ones(1).to("xla"))
    assert not torch_pjrt.metrics().fallbacks
