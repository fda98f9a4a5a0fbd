"""The torch.distributed backend "xla". It takes tensors on the device and on the CPU."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._distributed import cluster, collectives, pending
from torch_pjrt._distributed.ranks import Ranks
from torch_pjrt._distributed.transfers import Work
from torch_pjrt._execute import arrivals


def create(options: Any) -> "ProcessGroupXla":
    rank, size = options.group_rank, options.group_size
    devices = cluster.connect(options.store, rank, size, options.timeout)
    ranks = Ranks(devices, options.group_id, options.timeout.total_seconds())
    # This connects XLA's own transport while all are here: gloo waits only 30 seconds for that.
    ranks.run(collectives.all_reduce, torch.zeros(1, dtype=torch.int32, device="cpu"), "SUM")
    return ProcessGroupXla(rank, size, ranks)


def _transfer(method: Callable[..., Work]) -> Callable[..., Any]:
    @functools.wraps(method)
    @hidden_from_dynamo
    def call(*args: Any, **kwargs: Any) -> Work:
        with torch.no_grad():
            return method(*args, **kwargs)

    return call


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise TypeError(f"Expected tensors of one dtype, got {[tensor.dtype for tensor in tensors]}.")
    return tensors[0] if len(tensors) == 1 else torch.cat([tensor.reshape(-1) for tensor in tensors])


def _require_sizes(name: str, kind: str, tensors: Sequence[Tensor], count: int, numel: int, like: Tensor) -> None:
    found = [tensor.numel() for tensor in tensors]
    if found != [numel] * count:
        raise ValueError(f"{name}: expected {count} {kind} of {numel} elements each, got sizes {found}.")
    if any(tensor.dtype != like.dtype for tensor in tensors):
        raise TypeError(f"{name}: expected {kind} of {like.dtype}, got {[tensor.dtype for tensor in tensors]}.")


def _reduction(options: Any, tensor: Tensor) -> str:
    op = getattr(options, "reduceOp", options)
    name = "SUM" if op is None else getattr(op, "op", op).name
    collectives.check_reduction(name, tensor.dtype)
    return name


class ProcessGroupXla(dist.ProcessGroup):
    _device_types = [torch.device("cpu"), torch.device("xla")]  # type: ignore[assignment]  # noqa: RUF012

    def __init__(self, rank: int, size: int, ranks: Ranks) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg, arg-type]
        self._ranks, self._start = ranks, ranks.start
        self._name = self._description = ""

    def getBackendName(self) -> str:
        return "xla"

    # torch keeps these in a group's C++ backends, of which this one has none.
    def _get_backend(self, device: torch.device) -> Any:
        return SimpleNamespace(supports_coalescing=False, supports_splitting=False, supports_time_estimate=False)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    def shutdown(self) -> None:
        pending.finish("the process group is shut down")
        arrivals.finish()

    def _root(self, opts: Any) -> int:
        root = 0 if opts is None else opts.rootRank
        if not 0 <= root < self.size():
            raise ValueError(f"The root rank is {root}, but the group has {self.size()} ranks.")
        return root

    @_transfer
    def allreduce(self, tensors: Tensor | list[Tensor], opts: Any = None) -> Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        return self._start(collectives.all_reduce, _joined(tensors), _reduction(opts, tensors[0]), tensors)

    allreduce_coalesced = allreduce

    @_transfer
    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        root, reduction = self._root(opts), _reduction(opts, tensors[0])
        outputs = tensors if self.rank() == root else list(map(torch.empty_like, tensors))
        return self._start(collectives.all_reduce, _joined(tensors), reduction, outputs, f"reduce({reduction}, {root})")

    @_transfer
    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> Work:
        return self._start(collectives.broadcast, _joined(tensors), self._root(opts), tensors)

    @_transfer
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        for targets, tensor in zip(outputs, inputs, strict=True):
            _require_sizes("all_gather", "outputs", targets, self.size(), tensor.numel(), tensor)
        parts = [self._start(collectives.all_gather, tensor, None, each) for each, tensor in zip(outputs, inputs)]
        return Work.that_wrote([target for targets in outputs for target in targets], parts)

    @_transfer
    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        for output, tensor in zip(outputs, inputs, strict=True):
            _require_sizes("all_gather", "output", [output], 1, tensor.numel() * self.size(), tensor)
        parts = [self._start(collectives.all_gather, tensor, None, [each]) for each, tensor in zip(outputs, inputs)]
        return Work.that_wrote(outputs, parts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:  # type: ignore[override]
        return self.all_gather_single_coalesced([output], [tensor], opts)

    @_transfer
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Work:
        root, tensor = self._root(opts), inputs[0]
        targets = outputs[0] if self.rank() == root else [torch.empty_like(tensor) for _ in range(self.size())]
        _require_sizes("gather", "outputs", targets, self.size(), tensor.numel(), tensor)
        return self._start(collectives.all_gather, tensor, None, targets, f"gather({root})")

    @_transfer
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        root, numel = self._root(opts), outputs[0].numel()
        if self.rank() == root:
            _require_sizes("scatter", "inputs", inputs[0], self.size(), numel, outputs[0])
        given = _joined(inputs[0]) if self.rank() == root else outputs[0].new_zeros(self.size() * numel)
        return self._start(collectives.scatter, given, root, outputs)

    @_transfer
    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        for output, tensor in zip(outputs, inputs, strict=True):
            _require_sizes("reduce_scatter", "input", [tensor], 1, output.numel() * self.size(), output)
        parts = [
            self._start(collectives.reduce_scatter, tensor, _reduction(opts, tensor), [output])
            for output, tensor in zip(outputs, inputs)
        ]
        return Work.that_wrote(outputs, parts)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:  # type: ignore[override]
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Any:  # type: ignore[override]
        for output, tensors in zip(outputs, inputs, strict=True):
            _require_sizes("reduce_scatter", "inputs", tensors, self.size(), output.numel(), output)
        return self.reduce_scatter_single_coalesced(outputs, [_joined(tensors) for tensors in inputs], opts)

    def _exchange(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Work:
        """XLA's all-to-all takes parts of one size, so each is padded to the largest of any rank."""
        if len(outputs) != self.size() or len(inputs) != self.size():
            raise ValueError(f"all_to_all: expected {self.size()} parts, got {len(inputs)} in and {len(outputs)} out.")
        mine = torch.tensor([[tensor.numel() for tensor in side] for side in (inputs, outputs)], device="cpu")
        sent, expected = self._ranks.run(collectives.all_gather, mine).view(self.size(), 2, -1).unbind(1)
        if not torch.equal(sent, expected.T):
            raise ValueError(f"all_to_all: the ranks send sizes {sent.tolist()}, but expect {expected.T.tolist()}.")
        width = int(sent.max())
        padded = [torch.cat([tensor.reshape(-1), tensor.new_zeros(width - tensor.numel())]) for tensor in inputs]
        rows = padded[0].new_empty(self.size(), width)
        work = self._start(collectives.all_to_all, _joined(padded), None, [rows])
        work.wait()
        for output, row in zip(outputs, rows):
            output.data.copy_(row[: output.numel()].view(output.shape))
        return work

    @_transfer
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        return Work.that_wrote(outputs, [self._exchange(outputs, inputs)])

    @_transfer
    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_splits: list[int], input_splits: list[int], opts: Any = None
    ) -> Work:
        def split(whole: Tensor, sizes: list[int]) -> Sequence[Tensor]:
            if not sizes and len(whole) % self.size():
                raise ValueError(f"all_to_all: {len(whole)} rows do not divide between {self.size()} ranks.")
            return whole.split(sizes or [len(whole) // self.size()] * self.size())

        outputs, inputs = split(output.data, output_splits), split(tensor, input_splits)
        if output_splits or input_splits:
            return Work.that_wrote([output], [self._exchange(outputs, inputs)])
        _require_sizes("all_to_all", "output", [output], 1, tensor.numel(), tensor)
        return self._start(collectives.all_to_all, tensor, None, [output])

    @_transfer
    def barrier(self, opts: Any = None) -> Work:
        return self._ranks.barrier()

    @_transfer
    def send(self, tensors: list[Tensor], rank: int, tag: int = 0) -> Work:
        (tensor,) = tensors
        return self._ranks.send(tensor, rank, tag)

    @_transfer
    def recv(self, tensors: list[Tensor], rank: int | None, tag: int = 0) -> Work:
        (tensor,) = tensors
        return self._ranks.receive(tensor, rank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Any:
        return self.recv(tensors, None, tag)

    # What torch called them before 2.13.
    _allgather_base = all_gather_single  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
