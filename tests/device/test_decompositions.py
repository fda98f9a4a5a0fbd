"""An op with no lowering runs in XLA through torch's own decomposition."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_matches_cpu, run_python

import torch_pjrt
from torch_pjrt._lowering.table import lowerings
from torch_pjrt._record import recorder


def test_each_form_is_one_node_with_the_cpus_values():
    x = torch.randn(3, 4)
    assert_matches_cpu(lambda x: [F.mish(x), x.trace()], x, grad=True)
    assert_matches_cpu(lambda x: [F.mish(x.clone(), inplace=True), torch.sinc(x, out=torch.empty_like(x.t()).t())], x)
    assert not {"mish", "trace", "sinc"} & lowerings.keys()
    on_device = x.to("xla")
    torch_pjrt.sync()
    F.mish(on_device)
    assert len(recorder.tape_for(0)) == 1


@pytest.mark.slow
def test_an_op_that_a_later_torch_adds():
    run_python("""
        import torch, torch_pjrt
        from torch._decomp import register_decomposition

        library = torch.library.Library("aten", "FRAGMENT")
        for name in ("newer", "newest"):
            library.define(f"{name}(Tensor x, int n) -> Tensor")
            library.impl(name, lambda x, n: x * n + 1, "CPU")
        register_decomposition(torch.ops.aten.newer.default)(lambda x, n: x * n + 1)
        x = torch.ones(2).to("xla")
        assert [op(x, n).tolist() for op in (torch.ops.aten.newer, torch.ops.aten.newest) for n in (2, 3)] == [
            [3, 3], [4, 4]
        ] * 2
        assert torch_pjrt.metrics().fallbacks == {"aten::newest": 2}
    """)
