"""Compares the plans of large calls with the CPU's results, for every ATen call that OpInfo's samples make.

    python tests/device/compare_plans.py [--every N] [--shard K] [--match REGEX]

Nothing is compiled. Each call is also tried with other strides and dtypes. It prints the differences, and fails if any.
"""

import argparse
import collections
import contextlib
import itertools
import math
import re
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_pjrt  # noqa: F401
from torch_pjrt._ir import operators
from torch_pjrt._ir.arguments import tensors_in
from torch_pjrt._ir.operators import Operator
from torch_pjrt._lowering.table import lowerings
from torch_pjrt._record.planner import dense_like
from torch_pjrt._record.probing import cuda_forms, probe
from torch_pjrt._record.probing.hollow_tensors import is_hollow

# Ops whose large calls may differ, each with the reason.
KNOWN = {
    "aten::_embedding_bag": "in bfloat16, an index that only its backward reads is filled where the CPU's is empty",
    "aten::glu_backward": "it takes complex numbers, as shrinking spoils the ratio of its sizes",
    "aten::kthvalue.values": "it takes bools when k is too large for the shrunken copy",
    "aten::masked_fill_.Tensor": "a mask larger than the tensor is caught later, by the planner",
}
if torch.__version__ < "2.13":
    KNOWN |= {
        f"aten::_fft_{kind}{form}": "torch's meta kernel orders the transformed axes otherwise than its CPU kernel"
        for kind in ("c2c", "c2r", "r2c")
        for form in ("", ".out")
    }
CALLS_OF_ONE_KIND = 1
OTHER_DTYPES = (torch.bool, torch.int64, torch.bfloat16, torch.complex64)


Layout = collections.namedtuple("Layout", "dtype shape strides")


def layout(tensor):
    return Layout(tensor.dtype, tuple(tensor.shape), tensor.stride())


def with_layouts(function, arguments):
    def change(value):
        if isinstance(value, Layout):
            return function(value)
        return [change(item) for item in value] if isinstance(value, list) else value

    return change(arguments)


def in_order(tensor, order):
    """With its dimensions in this order in memory."""
    return tensor._replace(strides=torch.empty_permuted(tensor.shape, list(order)).stride())


def channels_last(tensor):
    return in_order(tensor, [0, *range(2, len(tensor.shape)), 1]) if len(tensor.shape) > 1 else tensor


def variants(arguments):
    first = next((value for value in arguments if isinstance(value, Layout)), None)
    changes = [
        lambda t: t,
        channels_last,
        lambda t: channels_last(t) if t is first else t,
        lambda t: t if t is first else channels_last(t),
        lambda t: in_order(t, reversed(range(len(t.shape)))),
        *(lambda t, dtype=dtype: t._replace(dtype=dtype) if t.dtype == torch.float32 else t for dtype in OTHER_DTYPES),
    ]
    return {repr(variant): variant for variant in (with_layouts(change, arguments) for change in changes)}.values()


def significant(value, given=()):
    """What a plan keeps of a result. An argument that was not resized keeps its own strides."""
    if not isinstance(value, torch.Tensor):
        return value
    strides = tuple(stride for stride, size in zip(dense_like(value).strides, value.shape) if size > 1)
    return Layout(value.dtype, tuple(value.shape), strides if value.numel() and value.shape not in given else ())


def results_of(operator, arguments, returns):
    given = [arguments[position].shape for position in operator.written if isinstance(arguments[position], Layout)]
    return [significant(value, given) for value in tree_leaves(returns)]


def on_device(arguments):
    return with_layouts(lambda t: torch.empty_strided(t.shape, t.strides, dtype=t.dtype, device="xla"), arguments)


def planned(operator, arguments, largest_dummy, needs_real_data=False):
    """The layouts of the results, or the error."""
    probe.LARGEST_DUMMY, tensors = largest_dummy, on_device(arguments)
    try:
        returns = probe.probe(operator, tensors, needs_real_data).returns
        if operator.functional:  # as the planner does
            probe.probe(operator.functional, tensors[: len(operator.functional.arguments)], needs_real_data)
    except Exception as error:
        return error.with_traceback(None)
    if not largest_dummy and any(
        t.numel() > 1 and not (is_hollow(t) or t._is_zerotensor()) for t in tensors_in(returns)
    ):
        return "a result that takes memory"
    return results_of(operator, arguments, returns)


def measured(operator, arguments):
    call = cuda_forms.for_cpu(operator, on_device(arguments))
    return probe.measure(*((call.operator, call.arguments) if call else (operator, on_device(arguments))))[0]


def difference(operator, arguments, expected, needs_real_data):
    """How the large call's plan differs from `expected`, if it does."""
    got = planned(operator, arguments, 0, needs_real_data)
    if isinstance(expected, Exception) or isinstance(got, Exception):
        return None if type(expected) is type(got) else got
    if expected != got:
        return got
    most = max((math.prod(result.shape) for result in expected if isinstance(result, Layout)), default=0)
    growth = 2 if operator.base == "_fft_c2r" else 1  # it stops before it allocates, but can only double its input
    if not needs_real_data and growth * measured(operator, arguments) < most:
        return "no warning that the result is larger than the operands"
    return None


def is_left_to_handler(operator, arguments):
    """The shapes of these depend on values."""
    if operator.base in ("index", "index_put", "index_put_", "_index_put_impl_"):
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(arguments[1:2]))
    return operator.base == "repeat_interleave" and arguments[1] is None


class Calls(TorchDispatchMode):
    """Collects calls that the device plans, as (op, arguments, expected results, whether it needs real data)."""

    def __init__(self):
        super().__init__()
        self.found, self.kinds, self.takes_all = {}, collections.Counter(), False

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        operator, kwargs = Operator(overload._schema), kwargs or {}
        arguments = [*args, *(kwargs.get(a.name, a.default_value) for a in operator.arguments[len(args) :])]
        names = [form.short_name for form in (operator, operator.functional) if form]
        name = next((name for name in names if name in lowerings), None)
        tensors = tensors_in(arguments)
        if name is None or is_left_to_handler(operator, arguments) or operator.name in KNOWN:
            return overload(*args, **kwargs)
        if any(t.layout != torch.strided or t.is_nested or t.is_quantized for t in tensors):
            return overload(*args, **kwargs)
        arguments = tree_map_only(torch.Tensor, layout, arguments)
        flags = [value for value in arguments if isinstance(value, bool | str | None)]
        kind = repr((operator.name, flags, [(t.ndim, t.dtype, not t.numel()) for t in tensors]))
        self.kinds[kind] += 1
        if self.kinds[kind] > CALLS_OF_ONE_KIND and not self.takes_all:
            return overload(*args, **kwargs)
        if name in lowerings and lowerings[name].needs_real_data:
            result = overload(*args, **kwargs)
            self.found[operator.name, repr(arguments)] = arguments, results_of(operator, arguments, result), True
            return result
        for variant in variants(arguments):
            if (key := (operator.name, repr(variant))) not in self.found:
                self.found[key] = variant, planned(operator, variant, 1 << 22), False
        return overload(*args, **kwargs)


def exercise(entry, calls):
    """Runs an entry's samples forward, backward, in place and with out=, and then its error inputs."""
    dtypes = entry.supported_dtypes("cpu")
    dtype = next((d for d in (torch.float32, torch.int64, torch.complex64) if d in dtypes), None)
    if dtype is None:
        return
    calls.takes_all = False
    differentiable = entry.supports_autograd and dtype != torch.int64
    for sample in itertools.islice(entry.sample_inputs("cpu", dtype, requires_grad=differentiable), 40):
        args, kwargs = (sample.input, *sample.args), sample.kwargs
        with calls, contextlib.suppress(Exception):
            result = entry.op(*args, **kwargs)
            if entry.supports_out:
                with torch.no_grad(), contextlib.suppress(Exception):
                    entry.op(*args, **kwargs, out=tree_map_only(torch.Tensor, lambda y: y.new_empty(0), result))
                    entry.op(*args, **kwargs, out=tree_map_only(torch.Tensor, torch.empty_like, result))
            if entry.inplace_variant:
                with torch.no_grad(), contextlib.suppress(Exception):
                    entry.inplace_variant(sample.input.clone(), *sample.args, **kwargs)
            heads = [y for y in tensors_in(tree_leaves(result)) if y.requires_grad]
            torch.autograd.backward(heads, [torch.ones_like(y) for y in heads])
    calls.takes_all = True
    for error_input in entry.error_inputs("cpu") if entry.error_inputs_func else ():
        sample = error_input.sample_input
        with calls, contextlib.suppress(Exception):
            entry.op(sample.input, *sample.args, **sample.kwargs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--shard", type=int, default=0)
    parser.add_argument("--match", default="")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.empty(1, device="xla")
    calls = Calls()
    for entry in [entry for entry in op_db if re.search(options.match, entry.full_name)][
        options.shard :: options.every
    ]:
        exercise(entry, calls)
    differing = 0
    for (name, text), (arguments, expected, needs_real_data) in calls.found.items():
        if (got := difference(operators.find(name), arguments, expected, needs_real_data)) is not None:
            print(f"{name}{text}\n  expected {expected!r:.300}\n  got {got!r:.300}")
            differing += 1
    assert torch.backends.mkldnn.enabled, "a kernel took the end of its dry run for a fault of oneDNN's"
    print(f"{len(calls.found)} calls compared, {differing} differ")
    return bool(differing)


if __name__ == "__main__":
    sys.exit(main())
