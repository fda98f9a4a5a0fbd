"""Large calls are planned without being run, and get the plans that the CPU's kernels would give."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import SEED

import torch_pjrt
from torch_pjrt._ir import operators
from torch_pjrt._lowering.table import lowerings
from torch_pjrt._record.probing import probe, shape_rules
from torch_pjrt._record.probing.hollow_tensors import hollow_dense

LARGE = (1 << 22) + 8
N = 1 << 20  # no machine has room for its square


@pytest.mark.slow
def test_plans_match_the_cpus_on_a_slice_of_opinfo():
    options = ["--every", "8", "--shard", str(SEED % 8)]
    command = [sys.executable, str(Path(__file__).with_name("compare_plans.py")), *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, f"{options}\n{done.stdout[-4000:]}\n{done.stderr[-1000:]}"
    assert int(re.findall(r"(\d+) calls compared, 0 differ", done.stdout)[0]) > 1000


def test_every_served_op_has_a_source_for_its_shapes():
    torch.empty(1, device="xla")

    def has_source(operator):
        keys = ("Meta", "CompositeExplicitAutograd", "CompositeImplicitAutograd")
        only_writes = not operator.outs and None not in operator.returned_arguments
        known = operator.base in shape_rules.rules or shape_rules.is_elementwise(operator)
        return known or only_writes or any(map(operator.has_kernel, keys))

    served = filter(None, map(operators.find, lowerings))
    assert [op.name for op in served if not has_source(op) and not (op.functional and has_source(op.functional))] == []


def blank(*sizes, dtype=torch.float32):
    return hollow_dense(sizes, dtype)


@pytest.mark.parametrize(
    ("name", "arguments", "shape"),
    [
        ("repeat", [blank(8), [N, N]], (N, 8 * N)),
        ("add.Tensor", [blank(N, 1), blank(N), 1], (N, N)),
        ("where.self", [blank(N, 1, dtype=torch.bool), blank(N), blank()], (N, N)),
        ("mm", [blank(N, 1), blank(1, N)], (N, N)),
        ("constant_pad_nd", [blank(1, 1), [0, N - 1, N - 1, 0], 0], (N, N)),
        ("reflection_pad2d", [blank(1, N, N), [1, 1, 1, 1]], (1, N + 2, N + 2)),
        ("arange.start_out", [0.0, 1.0, 2.0**-40, blank(0)], (N * N,)),
        ("eye.out", [N, blank(0)], (N, N)),
        ("tril_indices", [N, N, 0, torch.int64, None, torch.device("cpu"), None], (2, N * (N + 1) // 2)),
        ("upsample_nearest2d", [blank(1, 1, 2, 2), [N, N], None, None], (1, 1, N, N)),
        ("embedding", [blank(1, N), blank(N, dtype=torch.int64), -1, False, False], (N, N)),
        ("_cdist_forward", [blank(N, 1), blank(N, 1), 1.0, None], (N, N)),
        ("_fft_c2r", [blank(N, 2, dtype=torch.complex64), [1], 0, 2], (N, 2)),
        ("histc", [blank(2), N * N, 0, 1], (N * N,)),
        ("histogram.bin_ct", [blank(2), N * N, None, None, False], (N * N,)),
        ("geqrf", [blank(N, N)], (N, N)),
        ("bmm", [blank(N, 64, 64), blank(N, 64, 64)], (N, 64, 64)),
        ("_sample_dirichlet", [blank(N, N), None], (N, N)),
        ("binomial", [blank(N, N), blank(N, N), None], (N, N)),
        (
            "convolution",
            [blank(1, 1, N), blank(N, 1, 1), None, [1], [0], [1], False, [0], 1],
            (1, N, N),
        ),
        (
            "_embedding_bag",
            [blank(1, N), *[blank(N, dtype=torch.int64)] * 2, False, 0, False, None, False, -1],
            (N, N),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_calls_too_large_to_run_are_planned(name, arguments, shape):
    assert probe.probe(operators.find(name), arguments).returns[0].shape == shape


@pytest.mark.parametrize(
    ("fill", "statistic", "expected"),
    [
        (lambda x: x.exponential_(2), torch.mean, 0.5),
        (lambda x: x.geometric_(0.25), torch.mean, 4.0),
        (lambda x: x.log_normal_(1, 0.5).log(), torch.mean, 1.0),
        (lambda x: x.cauchy_(3, 1), lambda x: (x < 4).float().mean(), 0.75),
        (lambda x: F.rrelu(x.fill_(-1), 0.2, 0.4, training=True, inplace=True), torch.mean, -0.3),
    ],
)
def test_large_random_fills(fill, statistic, expected):
    state = torch.get_rng_state()
    assert statistic(fill(torch.empty(LARGE, device="xla"))).item() == pytest.approx(expected, abs=0.01)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch_pjrt.metrics().fallbacks


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.sum(2), IndexError, "Dimension out of range"),
        (lambda x: x @ x.double().T, RuntimeError, "same dtype"),
        (lambda x: x & x, NotImplementedError, "not implemented for 'Float'"),
        (lambda x: x.long().add_(x), RuntimeError, "can't be cast"),
        (lambda x: x[0].add_(x), RuntimeError, "doesn't match the broadcast shape"),
        (lambda x: x[:1].expand_as(x).mul_(2), RuntimeError, "single memory location"),
        (lambda x: x.exponential_(-1), RuntimeError, "lambda > 0"),
        (lambda x: torch.linalg.lstsq(x, x.T), RuntimeError, "should match"),
    ],
)
def test_large_calls_raise_what_the_cpu_raises(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.empty(2, LARGE, device="xla"))


@pytest.mark.parametrize("rows", [3, 2048])
def test_common_layers_need_no_meta_kernels(rows, monkeypatch):
    """Those take a second or two to load."""
    asked = []
    monkeypatch.setattr(shape_rules, "from_meta", lambda operator, _: asked.append(operator.name))
    x = F.embedding(torch.zeros(rows, 64, dtype=torch.long, device="xla"), torch.empty(9, 64, device="xla"))
    x = F.layer_norm(F.dropout(F.gelu(x @ x.mT), 0.5), [64]).softmax(-1).view(rows, 4, 32, 32)
    x = F.max_pool2d(F.group_norm(F.conv2d(x, torch.empty(8, 4, 3, 3, device="xla")), 2).relu(), 2)
    assert (x.shape, asked) == ((rows, 8, 15, 15), [])


@pytest.mark.parametrize("size", [48, 2050])
def test_planning_a_product_leaves_onednn_alone(size, recwarn, capfd):
    x = torch.empty(2, size, size, dtype=torch.bfloat16, device="xla")
    small_integers = torch.empty(size, size, dtype=torch.int8, device="xla")
    products = x @ x, x.baddbmm(x, x), x[0] @ x[0], torch._int_mm(small_integers, small_integers)
    assert {product.shape[-2:] for product in products} == {(size, size)}
    assert (torch.backends.mkldnn.enabled, recwarn.list, capfd.readouterr().err) == (True, [], "")
