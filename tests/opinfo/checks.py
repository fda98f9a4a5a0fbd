"""What is asked of one OpInfo entry. Each check raises if the device differs from the CPU."""

import contextlib
import copy
import functools
import random
import re

import torch
from opinfo import cuda, edges
from torch.testing._internal.common_methods_invocations import (
    foreach_binary_op_db,
    foreach_other_op_db,
    foreach_pointwise_op_db,
    foreach_reduce_op_db,
    foreach_unary_op_db,
    op_db,
)
from torch.testing._internal.common_utils import set_rng_seed
from torch.utils import _pytree as pytree

import torch_pjrt

TOLERANCES = {torch.float64: 1e-7, torch.complex128: 1e-7, torch.float16: 5e-3, torch.bfloat16: 3e-2}
FLOAT32_TOLERANCE = 1e-4
WIDER = {torch.float16: torch.float64, torch.bfloat16: torch.float64, torch.float32: torch.float64}
WIDER[torch.complex64] = torch.complex128
RANDOM = re.compile(
    r"empty|^rand|dropout|rrelu|fractional_max|_lowrank|multi_head_attention|^resize_"
    r"|^(bernoulli|cauchy|exponential|geometric|log_normal|multinomial|normal|uniform)\b"
)
UP_TO_PHASE = re.compile(r"^(linalg\.)?(svd|eig|eigh)$")
ANY_INDEX_OF_A_TIE = {"topk": 1, "kthvalue": 1, "mode": 0}  # and where `dim` is among the sample's arguments
NOT_FOR_THIS_DEVICE = re.compile(r"jiterator|_(flash|efficient)_attention_forward")
READS_OUTSIDE_ITS_INPUT = re.compile(r"partial_views")


class NothingToCheck(Exception):
    """The CPU runs none of the entry's samples."""


def name_of(entry):
    return f"{entry.name}.{entry.variant_test_name}".rstrip(".")


@functools.cache
def entries():
    foreach = foreach_unary_op_db + foreach_binary_op_db + foreach_pointwise_op_db
    named = {name_of(entry): entry for entry in op_db + foreach + foreach_reduce_op_db + foreach_other_op_db}
    return {
        name: entry
        for name, entry in named.items()
        if not NOT_FOR_THIS_DEVICE.search(name) and not READS_OUTSIDE_ITS_INPUT.search(name)
    }


def applies(entry, check, dtype):
    name = name_of(entry)
    if check.startswith("cuda"):
        return cuda.applies(entry, check, dtype) and not (check == "cuda_gradients" and RANDOM.search(name))
    if check == "gradients":
        differentiable = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
        return differentiable and not RANDOM.search(name) and not UP_TO_PHASE.search(name)
    has_form = {
        "in_place": entry.inplace_variant is not None,
        "out": entry.supports_out and not name.startswith("_foreach"),
        "edges": edges.has_edges(entry, name) and not RANDOM.search(name),
        "errors": entry.error_inputs_func is not None,
        "strided": "as_strided" not in name,  # whose meaning depends on the layout
    }
    return has_form.get(check, True) and dtype in entry.supported_dtypes("cpu")


def _moved(entry, sample, device, layout=torch.clone):
    def move(value):
        if not isinstance(value, torch.Tensor):
            return device if isinstance(value, str | torch.device) and str(value) == "cpu" else value
        if entry.name == "tensor_split" and value is not sample.input:
            return value  # torch wants split points on the host
        moved = value.detach().to(device, copy=True)
        return (layout(moved) if value.layout == torch.strided else moved).requires_grad_(value.requires_grad)

    first, rest, keywords = pytree.tree_map(move, (sample.input, sample.args, sample.kwargs))
    return [first, *rest], keywords


def _tensors(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _with_gaps(tensor):
    """The same values, with the dimensions in reverse order in memory, gaps between them, and an offset."""
    reverse = list(range(tensor.ndim))[::-1]
    return tensor.new_zeros(*tensor.shape[::-1], 2)[..., 1].permute(reverse).copy_(tensor)


def values(entry, arguments, keywords, sample):
    result = entry.op(*arguments, **keywords)
    if entry.name not in ANY_INDEX_OF_A_TIE:
        return result
    x, (found, indices) = arguments[0], result
    dim = (*sample.args[ANY_INDEX_OF_A_TIE[entry.name] :], keywords.get("dim", -1))[0]
    return found, x.gather(dim, indices if indices.ndim == x.ndim else indices.unsqueeze(dim))


def gradients(entry, arguments, keywords, sample):
    results = _tensors(sample.output_process_fn_grad(entry.op(*arguments, **keywords)))
    heads = [result for result in results if result.requires_grad]
    sources = [tensor for tensor in _tensors((arguments, keywords)) if tensor.requires_grad]
    weights = [torch.linspace(0.5, 1.5, head.numel()).view(head.shape).to(head) for head in heads]
    return torch.autograd.grad(heads, sources, weights, allow_unused=True) if heads else []


def in_place(entry, arguments, keywords, _sample):
    returned = entry.inplace_variant(*arguments, **keywords)
    return arguments[0], returned is arguments[0]


def out(entry, arguments, keywords, sample):
    on_cpu = _moved(entry, sample, "cpu")
    device = next((tensor.device for tensor in _tensors(arguments)), keywords.get("device", "cpu"))
    like = entry.op(*on_cpu[0], **on_cpu[1])
    targets = [torch.ones_like(tensor, device=device) for tensor in _tensors(like)]
    targets = [_with_gaps(t) if t.is_xla else t for t in targets]  # several CPU kernels mishandle a strided one
    entry.op(*arguments, **keywords, out=targets[0] if isinstance(like, torch.Tensor) else tuple(targets))
    return targets


FORMS = {"gradients": gradients, "in_place": in_place, "out": out}


def _assert_same(name, found, wanted, exact_answer):
    if not isinstance(wanted, torch.Tensor):
        assert found == wanted or (found != found and wanted != wanted), f"{found!r}, expected {wanted!r}"
        return
    found, wanted = found.detach().cpu(), wanted.detach()
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), f"{found.dtype}{list(found.shape)}"
    if RANDOM.search(name):
        return
    if UP_TO_PHASE.search(name):
        found, wanted = found.abs(), wanted.abs()
    if wanted.is_floating_point() and wanted.itemsize == 1:  # torch compares float8 only bit by bit
        found, wanted = found.float(), wanted.float()
    is_inexact = wanted.is_floating_point() or wanted.is_complex()
    tolerance = TOLERANCES.get(wanted.dtype, FLOAT32_TOLERANCE) if is_inexact else 0
    try:
        torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
    except AssertionError:
        if wanted.dtype not in WIDER or not _is_as_accurate(found, wanted, exact_answer(), tolerance):
            raise


def _is_as_accurate(found, wanted, exact, tolerance):
    """In an ill-conditioned sample the CPU's answer is off too, so both are measured against 64 bits."""
    if exact is None or not torch.equal(found.isfinite(), wanted.isfinite()):
        return False
    finite = wanted.isfinite()
    if not torch.equal(found[~finite].nan_to_num(), wanted[~finite].nan_to_num()):
        return False
    exact = exact.detach()[finite]
    allowed = 4 * (wanted[finite] - exact).abs().max() + tolerance * (1 + exact.abs())
    return bool(((found[finite] - exact).abs() <= allowed).all())


def compare(entry, check, dtype, count, seed):
    reference = copy.copy(entry)
    if check.startswith("cuda"):
        reference.op, check = cuda.on_the_cpu(entry.op, dtype), check.removeprefix("cuda_")

    def run(sample, device, layout=_with_gaps if check == "strided" else torch.clone):
        form, called = FORMS.get(check, values), reference if device == "cpu" else entry
        return pytree.tree_leaves(form(called, *_moved(entry, sample, device, layout), sample))

    def exact_answer(sample, position):
        try:
            return run(sample, "cpu", lambda tensor: tensor.to(WIDER.get(tensor.dtype, tensor.dtype)))[position]
        except Exception:
            return None

    set_rng_seed(seed)
    # Not by `sample_inputs`, which takes longer to inspect the stack than we take to compile.
    samples = list(entry.sample_inputs_func(entry, "cpu", dtype, check == "gradients"))
    random.Random(seed).shuffle(samples)
    runs = []
    for sample in samples:
        if len(runs) == count:
            break
        if sample.kwargs.get("dropout_p") or (check == "in_place" and sample.broadcasts_input):
            continue
        if check == "edges" and isinstance(sample.input, torch.Tensor):
            sample = edges.with_edges(entry, sample)
        try:
            wanted = run(sample, "cpu")
        except Exception:
            continue
        runs.append((sample, run(sample, "xla"), wanted))  # nothing is read yet, so they compile together
    if not runs:
        raise NothingToCheck
    for sample, found, wanted in runs:
        try:
            assert len(found) == len(wanted), f"{len(found)} results, expected {len(wanted)}"
            for position, pair in enumerate(zip(found, wanted)):
                _assert_same(name_of(entry), *pair, functools.partial(exact_answer, sample, position))
        except AssertionError as error:
            raise AssertionError(f"{error} for {sample.summary()}") from None


def _error_of(entry, sample, device):
    def keep_layout(tensor):  # some samples are invalid by their overlaps, so they share storages as given
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or not tensor.is_cpu:
            return device if isinstance(tensor, str | torch.device) and str(tensor) == "cpu" else tensor
        storage = tensor.untyped_storage()
        if storage._cdata not in copies:
            copies[storage._cdata] = tensor.new_empty(0).set_(storage).to(device, copy=True)
        moved = copies[storage._cdata].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return moved.detach().requires_grad_(tensor.requires_grad)

    copies = {}
    first, rest, keywords = pytree.tree_map(keep_layout, (sample.input, sample.args, sample.kwargs))
    try:
        for tensor in _tensors(entry.op(first, *rest, **keywords)):
            tensor.cpu()  # an error that depends on values is due by the next read
    except Exception as error:
        return error
    return None


def compare_errors(entry, seed):
    set_rng_seed(seed)
    cases = [
        (case.sample_input, _error_of(entry, case.sample_input, "cpu"))
        for case in entry.error_inputs_func(entry, "cpu")
    ]
    cases = [(sample, wanted) for sample, wanted in cases if wanted is not None]
    if not cases:
        raise NothingToCheck
    for sample, wanted in cases:
        found = _error_of(entry, sample, "xla")
        assert isinstance(found, type(wanted)), f"{found!r}, expected {wanted!r} for {sample.summary()}"


def verdict(entry, check, dtype, count, seed):
    """One of "native", "fallback" and "skipped", or "failed", and the ops that fell back or the error."""
    torch_pjrt.reset_metrics()
    try:
        if check == "errors":
            compare_errors(entry, seed)
        else:
            compare(entry, check, dtype, count, seed)
        torch_pjrt.sync(wait=True)
    except NothingToCheck:
        return "skipped", ""
    except Exception as error:
        with contextlib.suppress(Exception):  # or the next entry would get this one's pending errors
            torch_pjrt.sync(wait=True)
        return "failed", f"{type(error).__name__}: {' '.join(str(error).split())}"
    fallbacks = torch_pjrt.metrics().fallbacks
    return "fallback" if fallbacks else "native", " ".join(fallbacks)
