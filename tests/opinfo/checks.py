"""What is asked of one OpInfo entry. Each check raises if the device differs from the CPU.

values, strided, channels-last: shapes, dtypes, strides and values. Strided inputs are transposed, offset and have gaps.
gradients: the gradient of each input.
in-place, out: the values that these forms write. The `out=` tensors have gaps.
errors: the type of the exception, for each of the entry's invalid inputs.
distribution: that of a random op, over more samples and draws than the other checks take.
edges: elementwise ops, reductions and sorts on NaN, infinities, zeros, extremes and ties.
cuda-values, cuda-gradients: each dtype that CUDA takes and the CPU does not, against the CPU in a wider dtype. XLA has
    no complex32, so that is left out, and with it Fourier transforms of float16.

Entries with no CPU kernel are left out, and the lists of a `_foreach` sample are cut to four tensors. An SVD or an
eigendecomposition is compared by what does not depend on its vectors' signs.
"""

import collections
import contextlib
import copy
import functools
import random
import re

import torch
from opinfo import agreement, cuda, database, distributions, spectra
from opinfo.database import tensors_in
from torch.testing._internal.common_utils import set_rng_seed
from torch.utils import _pytree as pytree

import torch_pjrt

UNINITIALIZED = re.compile(r"^(new_)?empty")
ANY_INDEX_OF_A_TIE = {"topk": 1, "kthvalue": 1, "mode": 0}  # and where `dim` is among the sample's arguments
WITH_STRIDES = {"values", "strided", "channels_last"}


class NothingToCheck(Exception):
    """The entry has no sample that suits the check and that the CPU runs."""


def _moved(entry, sample, device, layout):
    def move(value):
        if not isinstance(value, torch.Tensor):
            return device if isinstance(value, str | torch.device) and str(value) == "cpu" else value
        if entry.name == "tensor_split" and value is not sample.input:
            return value  # torch wants split points on the host
        moved = value.detach().to(device, copy=True)
        return (layout(moved) if value.layout == torch.strided else moved).requires_grad_(value.requires_grad)

    first, rest, keywords = pytree.tree_map(move, (sample.input, sample.args, sample.kwargs))
    return [first, *rest], keywords


def _with_gaps(tensor):
    """The same values, with the dimensions in reverse order in memory, gaps between them, and an offset."""
    reverse = list(range(tensor.ndim))[::-1]
    return tensor.new_zeros(*tensor.shape[::-1], 2)[..., 1].permute(reverse).copy_(tensor)


def _channels_last(tensor):
    return tensor.clone(memory_format=database.CHANNELS_LAST.get(tensor.ndim, torch.preserve_format))


def _determined(entry, results):
    """What torch promises about the results, where that is less than their values."""
    if UNINITIALIZED.search(entry.name):
        determined = ()
    elif entry.name in spectra.INVARIANTS:
        determined = spectra.invariants(entry.name, results)
    else:
        return results
    return [f"{x.dtype}{list(x.shape)}" for x in tensors_in(results)], determined


def values(entry, arguments, keywords, sample):
    result = entry.op(*arguments, **keywords)
    if entry.name in ANY_INDEX_OF_A_TIE:
        x, (found, indices) = arguments[0], result
        dim = (*sample.args[ANY_INDEX_OF_A_TIE[entry.name] :], keywords.get("dim", -1))[0]
        return found, x.gather(dim, indices if indices.ndim == x.ndim else indices.unsqueeze(dim))
    determined = _determined(entry, result)
    if determined is result:
        return result
    return determined, [f"strides {agreement.strides_of(x)}" for x in tensors_in(result)]


def gradients(entry, arguments, keywords, sample):
    results = entry.op(*arguments, **keywords)
    is_spectral = entry.name in spectra.INVARIANTS
    results = _determined(entry, results) if is_spectral else sample.output_process_fn_grad(results)
    heads = [result for result in tensors_in(results) if result.requires_grad]
    sources = [tensor for tensor in tensors_in((arguments, keywords)) if tensor.requires_grad]
    weights = [torch.linspace(0.5, 1.5, head.numel()).view(head.shape).to(head) for head in heads]
    found = torch.autograd.grad(heads, sources, weights, allow_unused=True) if heads else []
    return (found, heads) if database.may_draw(entry) else found  # a gradient must come from its result's draw


def in_place(entry, arguments, keywords, _sample):
    returned = entry.inplace_variant(*arguments, **keywords)
    return arguments[0], returned is arguments[0]


def out(entry, arguments, keywords, sample):
    on_cpu = _moved(entry, sample, "cpu", torch.clone)
    device = next((tensor.device for tensor in tensors_in(arguments)), keywords.get("device", "cpu"))
    like = entry.op(*on_cpu[0], **on_cpu[1])
    targets = [torch.ones_like(tensor).to(device) for tensor in tensors_in(like)]
    # Several CPU kernels mishandle one with gaps.
    targets = [_with_gaps(t) if t.is_xla and t.layout == torch.strided else t for t in targets]
    entry.op(*arguments, **keywords, out=targets[0] if isinstance(like, torch.Tensor) else tuple(targets))
    return _determined(entry, targets)


FORMS = {"gradients": gradients, "cuda_gradients": gradients, "in_place": in_place, "out": out}
LAYOUTS = {"strided": _with_gaps, "channels_last": _channels_last}


class Comparison:
    """One job that compares results. Whether a sample is random is told by the CPU's use of its generator."""

    def __init__(self, entry, check, dtype):
        self.entry, self.check, self.dtype = entry, check, dtype
        self.reference = copy.copy(entry)
        if check.startswith("cuda"):
            self.reference.op = cuda.on_the_cpu(entry.op, dtype)

    def run(self, count, seed):
        """Returns how the results were judged: as "exact" values, as "random" ones, or as "uninitialized"."""
        exact, drawn = self._choose(count, seed)
        if not exact and not drawn:
            raise NothingToCheck
        found = [self._call(sample, "xla") for sample, _ in exact]  # nothing is read yet, so they compile together
        for (sample, wanted), results in zip(exact, found):
            with _naming(sample):
                self._compare_values(sample, results, wanted)
        for sample, wanted in drawn:
            with _naming(sample):
                self._compare_distributions(sample, wanted)
        return "random" if drawn else "uninitialized" if UNINITIALIZED.search(self.entry.name) else "exact"

    def _call(self, sample, device, layout=None):
        entry = self.reference if device == "cpu" else self.entry
        arguments, keywords = _moved(entry, sample, device, layout or LAYOUTS.get(self.check, torch.clone))
        return pytree.tree_leaves(FORMS.get(self.check, values)(entry, arguments, keywords, sample))

    def _choose(self, count, seed):
        """The samples to compare by value and those to compare by distribution, each with the CPU's results."""
        is_spectral = self.entry.name in spectra.INVARIANTS
        wants_draws = database.may_draw(self.entry) and not is_spectral
        groups = collections.defaultdict(list)
        for sample in database.samples(self.entry, self.check, self.dtype, seed):
            state = torch.get_rng_state()
            try:
                wanted = self._call(sample, "cpu")
            except Exception:
                continue
            # The low-rank decompositions draw, but their samples' ranks are low enough to be found exactly.
            drew = not is_spectral and not torch.equal(state, torch.get_rng_state())
            is_empty = not any(tensor.numel() for tensor in tensors_in(sample.input if is_spectral else wanted))
            group = "empty" if is_empty and (is_spectral or wants_draws) else "drawn" if drew else "exact"
            groups[group].append((sample, wanted))
            if len(groups["exact"]) == count and not wants_draws:
                break
        random.Random(f"{self.check} {self.dtype} {seed}").shuffle(groups["drawn"])  # each run takes others
        if self.check == "distribution":
            return [], groups["drawn"][: 2 * count]
        drawn = [] if self.check == "edges" else groups["drawn"][: (count + 1) // 2]
        return groups["exact"][:count] + groups["empty"][:1], drawn

    def _compare_forms(self, found, wanted):
        assert len(found) == len(wanted), f"{len(found)} results, expected {len(wanted)}"
        for pair in zip(found, wanted):
            agreement.assert_same_form(*pair, with_strides=self.check in WITH_STRIDES)

    def _compare_values(self, sample, found, wanted):
        def on_cpu(position, change):
            return self._call(sample, "cpu", change)[position]

        self._compare_forms(found, wanted)
        for position, (ours, theirs) in enumerate(zip(found, wanted)):
            if isinstance(theirs, torch.Tensor):
                agreement.assert_same_values(ours, theirs, functools.partial(on_cpu, position))

    def _compare_distributions(self, sample, wanted):
        def draw(device):
            results = self._call(sample, device)
            return results, [tensor.detach().cpu() for tensor in tensors_in(results)]

        def stacked(draws):
            return [torch.stack(each) for each in zip(*(tensors for _, tensors in draws))]

        elements = max(tensor.numel() for tensor in tensors_in(wanted))
        numbers, most_repeats = (1 << 18, 512) if self.check == "distribution" else (2048, 128)
        repeats = min(max(numbers // elements // 2 * 2, 64), most_repeats)
        on_device = [draw("xla") for _ in range(repeats)]
        self._compare_forms(on_device[0][0], wanted)
        ours, theirs = stacked(on_device), stacked([draw("cpu") for _ in range(repeats)])
        if not self.check.endswith("gradients"):
            distributions.assert_in_support(self.entry.name, sample, ours[0])
        distributions.assert_same(ours, theirs, [agreement.tolerance_of(draws.dtype) for draws in theirs])


@contextlib.contextmanager
def _naming(sample):
    try:
        yield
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
        for tensor in tensors_in(entry.op(first, *rest, **keywords)):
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
    """The fields of a suite.Result that say how the job went."""
    torch_pjrt.reset_metrics()
    kind = "exact"
    try:
        if check == "errors":
            compare_errors(entry, seed)
        else:
            kind = Comparison(entry, check, dtype).run(count, seed)
        torch_pjrt.sync(wait=True)
    except NothingToCheck:
        return {"verdict": "skipped"}
    except Exception as error:
        with contextlib.suppress(Exception):  # or the next entry would get this one's pending errors
            torch_pjrt.sync(wait=True)
        return {"verdict": "failed", "detail": f"{type(error).__name__}: {' '.join(str(error).split())}"}
    fallbacks = sorted(torch_pjrt.metrics().fallbacks)
    return {"verdict": "fallback" if fallbacks else "native", "detail": " ".join(fallbacks), "kind": kind}
