"""Parts of torch that work on any real device."""

import inspect

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import ON_CPU_PLATFORM, assert_matches_cpu, run_python
from torch import nn

import torch_pjrt


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_follows_cudas_policy(dtype):
    x, weight = torch.randn(4, 8, device="xla"), torch.randn(8, 8, device="xla", requires_grad=True)
    with torch.autocast("xla", dtype):
        low = F.linear(x, weight)
        results = [low, low.relu(), low.softmax(-1), low.sum(), F.layer_norm(low, [8]), x.double() @ weight.double()]
        on_cpu = torch.ones(2, 2) @ torch.ones(2, 2)
    assert [r.dtype for r in results] == [dtype, dtype, torch.float32, torch.float32, torch.float32, torch.float64]
    assert on_cpu.dtype == torch.float32
    results[3].backward()
    torch.testing.assert_close(weight.grad, x.to(dtype).sum(0).float().expand(8, 8))


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_a_step_that_overflows(fused):
    weight = nn.Parameter(torch.ones(2, device="xla"))
    optimizer, scaler = torch.optim.SGD([weight], lr=0.5, fused=fused), torch.amp.GradScaler("xla", init_scale=8.0)
    for slope in (float("nan"), 1.0):
        optimizer.zero_grad()
        scaler.scale((weight * slope).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.tolist(), scaler.get_scale()) == ([0.5, 0.5], 4.0)


def test_fused_bfloat16_ops_round_as_separate_ones_do():
    a, b, c = torch.randn(3, 1000).bfloat16()
    assert_matches_cpu(lambda a, b, c: a * b * c + a, a, b, c, rtol=0, atol=0)


@pytest.mark.cpu_platform
def test_division_by_a_number_is_a_true_division():
    assert_matches_cpu(lambda x: (x / 41).floor(), torch.arange(1000.0) * 41, rtol=0, atol=0)


@pytest.mark.parametrize(("setting", "precision"), [("highest", "HIGHEST"), ("high", "HIGH,"), ("medium", "DEFAULT")])
def test_matmul_precision_reaches_xla(setting, precision):
    x = torch.ones(4, 4).to("xla")
    torch.set_float32_matmul_precision(setting)
    try:
        assert precision in torch_pjrt.stablehlo(x @ x)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_channels_last_is_kept():
    def block(x, weight):
        y = F.max_pool2d(F.batch_norm(F.conv2d(x, weight), None, None, training=True).relu(), 2)
        assert y.is_contiguous(memory_format=torch.channels_last)
        return y

    x = torch.randn(2, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    assert_matches_cpu(block, x, torch.randn(4, 3, 3, 3), grad=True, rtol=1e-4, atol=1e-4)


def test_inference_mode():
    @torch.inference_mode()
    def infer(x):
        y = F.layer_norm(x, [3]).t()
        y[0] = 1
        return y, F.scaled_dot_product_attention(x[None], x[None], x[None])

    assert_matches_cpu(infer, torch.randn(4, 3))


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.grad,
        torch.func.hessian,
        torch.func.jacfwd,
        torch.func.functionalize,
        lambda f: torch.func.vmap(torch.func.grad(f)),
    ],
)
def test_torch_func(transform):
    assert_matches_cpu(transform(lambda x: (x.sin() @ x.t()).mul_(2).sum()), torch.randn(3, 2))


def test_double_backward():
    def penalty(x, weight):
        (slope,) = torch.autograd.grad(F.gelu(F.conv1d(x, weight)).sum(), x, create_graph=True)
        return slope.square().sum()

    assert_matches_cpu(penalty, torch.randn(2, 2, 6), torch.randn(3, 2, 3), grad=True, rtol=1e-4, atol=1e-4)


def test_dlpack_exports_a_snapshot():
    x = torch.arange(6.0, device="xla").view(2, 3).t()
    exported = np.from_dlpack(x) if ON_CPU_PLATFORM else torch.from_dlpack(x)
    x.zero_()
    torch_pjrt.sync(wait=True)
    assert exported.tolist() == [[0, 3], [1, 4], [2, 5]]
    assert torch.from_dlpack(x).tolist() == [[0, 0]] * 3


def test_printing():
    assert repr(torch.tensor([1.5, 2.0]).to("xla") * 2) == "tensor([3., 4.], device='xla:0')"
    assert f"{torch.ones((), device='xla'):.2f}" == "1.00"
    assert "..." in str(torch.arange(5000, device="xla"))


def test_numpy_needs_a_copy_on_the_host():
    with pytest.raises(TypeError, match=r"Use Tensor\.cpu\(\)"):
        torch.ones(2, device="xla").numpy()
    assert torch.ones(2, device="xla").numpy(force=True).tolist() == [1, 1]


def test_the_host_and_the_device_never_share_memory():
    source = torch.zeros(100_000)
    on_device = source.to("xla")
    source += 1
    on_device.cpu().add_(1)
    assert on_device.sum().item() == 0


def test_empty_tensors():
    assert_matches_cpu(
        lambda x, w: (F.linear(x, w).sum(), torch.cat([x, w])), torch.ones(0, 3), torch.ones(2, 3), grad=True
    )


def test_default_device_and_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("xla"):
            y = nn.Linear(2, 2)(torch.arange(2) / 3)
        assert (y.device.type, y.cpu().dtype) == ("xla", torch.float64)
    finally:
        torch.set_default_dtype(torch.float32)


def test_moving_a_module_keeps_ties_and_its_optimizer():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), model[0].weight.tolist()
    model.to("xla")(torch.ones(2, device="xla")).sum().backward()
    optimizer.step()
    assert model[1].weight is model[0].weight
    assert model[0].weight.tolist() != before


def test_storages():
    storage = torch.UntypedStorage([1, 2, 3], device="xla")
    assert storage.resize_(2).tolist() == [1, 2]
    with pytest.raises(NotImplementedError, match="byteswap"):
        storage.byteswap(torch.int16)


def test_foreach_is_the_default_of_optimizers():
    weights = [nn.Parameter(torch.ones(2, device="xla")) for _ in range(3)]
    sum(weights).sum().backward()
    with torch.profiler.profile() as profile:
        torch.optim.SGD(weights).step()
    assert "aten::_foreach_add_" in {event.name for event in profile.events()}


CAPTURABLE = [
    kind
    for kind in vars(torch.optim).values()
    if isinstance(kind, type) and "capturable" in inspect.signature(kind).parameters
]


@pytest.mark.slow
@pytest.mark.parametrize("kind", CAPTURABLE)
@pytest.mark.parametrize("foreach", [False, True])
def test_a_capturable_optimizer_steps_within_one_program(kind, foreach):
    def train(start):
        weight = nn.Parameter(start)
        optimizer = kind([weight], lr=0.1, foreach=foreach, capturable=start.is_xla)
        for _ in range(2):
            weight.grad = weight.detach().cos()
            torch_pjrt.compile(optimizer.step, full_graph=True)()
        return weight.detach(), optimizer.state[weight]["step"]

    assert_matches_cpu(train, torch.randn(3))


def test_capturable_is_still_refused_on_the_cpu():
    weight = nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    with pytest.raises(AssertionError, match="capturable=True"):
        torch.optim.Adam([weight], capturable=True, foreach=True).step()


INTEGERS = ["bool", "uint8", "int8", "int16", "uint16", "int32", "int64"]


@pytest.mark.parametrize("dtype", [*INTEGERS, "float8_e5m2", "bfloat16", "half", "float", "double", "cfloat"])
@pytest.mark.parametrize("source", ["cpu", "xla"])
def test_a_types_name_converts_to_that_type(dtype, source):
    x, y = torch.empty(1, dtype=getattr(torch, dtype), device="xla"), torch.tensor([0.0, 1.0]).to(source)
    for result in (y.type(x.type()), y.type(dtype=x.type(), non_blocking=True), y.type_as(x)):
        assert (result.device, result.dtype, result.tolist()) == (x.device, x.dtype, [0, 1])
    assert x.type(x.type()) is x


@pytest.mark.cpu_platform
def test_a_types_name_keeps_the_index_and_the_gradient():
    x = torch.ones(2, device="xla:1", requires_grad=True)
    y = x.type("torch.xla.DoubleTensor")
    y.sum().backward()
    assert (y.device, x.grad.tolist()) == (x.device, [1, 1])
    assert nn.Linear(1, 1).type(y.type()).weight.type() == "torch.xla.DoubleTensor"
    assert torch.compile(lambda a, b: a.type(b.type()), backend="pjrt", fullgraph=True)(x, y).dtype == y.dtype
    assert x.type("torch.LongTensor").type() == "torch.LongTensor"
    with pytest.raises(ValueError, match=r"invalid type: 'torch\.xla\.Nothing'"):
        x.type("torch.xla.Nothing")


@pytest.mark.parametrize("convert", [torch.from_dlpack, torch.utils.dlpack.from_dlpack, torch.asarray, torch.as_tensor])
@pytest.mark.parametrize("make", [np.array, torch.tensor, lambda values: torch.tensor(values).to("xla")])
def test_other_libraries_arrays_move_to_the_device(convert, make):
    source = make([[1, 2, 3], [4, 5, 2**40]]).T
    result = convert(source, device="xla")
    assert (result.device, result.dtype, result.tolist()) == (torch_pjrt.device(), torch.int64, source.tolist())


@pytest.mark.cpu_platform
def test_from_dlpack_shares_only_a_tensor_that_is_already_there():
    on_host, in_jax, on_device = np.zeros(2), jnp.zeros(2, jnp.int32), torch.zeros(2, device="xla")
    for source, options in ((on_host, {}), (in_jax, {}), (on_device, {"copy": True})):
        for device in ("xla:0", "xla:1"):
            result = torch.from_dlpack(source, device=device, **options).add_(1)
            assert (str(result.device), result.tolist(), source.tolist()) == (device, [1, 1], [0, 0])
    torch.from_dlpack(on_device, device="xla", copy=False).add_(1)
    assert on_device.tolist() == [1, 1]
    with pytest.raises(ValueError, match="copy=False"):
        torch.from_dlpack(on_host, device="xla", copy=False)
    torch.from_dlpack(on_host, device="cpu").add_(2)
    assert on_host.tolist() == [2, 2]


@pytest.mark.slow
def test_the_patches_leave_the_cpus_compilers_working():
    run_python("""
        import copy, pickle, torch
        table = {torch.Tensor.type: "found"}
        import torch_pjrt
        assert table[pickle.loads(pickle.dumps(copy.deepcopy(torch.Tensor.type)))] == "found"
        from torch.distributed.optim import _FunctionalAdadelta

        x = torch.ones(2)
        def convert(x):
            return x.type(torch.int32).type(x.type()) + torch.Tensor.type(x, "torch.DoubleTensor")
        assert torch.compile(convert, backend="eager", fullgraph=True)(x).tolist() == [2, 2]

        class Sub(torch.Tensor): ...
        assert type(x.as_subclass(Sub).type(torch.int8)) is Sub
        with torch.device("cpu"):
            assert torch.compile(convert, backend="eager", fullgraph=True)(x.as_subclass(Sub)).tolist() == [2, 2]

        weight = torch.nn.Parameter(x.clone())
        weight.grad = x
        step = torch.optim.Adam([weight], lr=0.5, foreach=True).step
        torch.compile(step, backend="eager")()
        torch.testing.assert_close(weight.detach(), x / 2)
        if torch.__version__ < "2.14":  # later releases cannot script their own optimizers
            torch.jit.script(_FunctionalAdadelta)([weight]).step([x])
            assert weight[0] < 0.5
    """)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torch_pjrt.device(1.5), "its name or its index, but got float"),
        (lambda: torch.xla.set_device(torch.ones(2)), "its name or its index, but got Tensor"),
        (lambda: torch.xla.set_rng_state(5), "a tensor of bytes, but got int"),
        (lambda: torch_pjrt.call_torch(5), "takes a function first"),
        (lambda: torch_pjrt.call_torch(torch.sin, jnp.ones(1), rng=5), "rng must be a JAX random key"),
        (lambda: torch_pjrt.jax_op("mine::five")(5), "decorates a function"),
        (lambda: torch_pjrt.overrides.reorder_graphs_from_user_function(5), "takes a function"),
        (lambda: torch_pjrt.spmd.layout(5), "expected a tensor"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(call, message):
    with pytest.raises(TypeError, match=message):
        call()
