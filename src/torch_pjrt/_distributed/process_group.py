"""The torch.distributed backend "xla". It takes tensors on the device and on the CPU, and each call blocks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future

from torch_pjrt._device.dynamo import hidden_from_dynamo
from torch_pjrt._distributed import cluster, collectives


def create(options: Any) -> "ProcessGroupXla":
    rank = options.group_rank
    group = ProcessGroupXla(rank, cluster.connect(options.store, rank, options.group_size, options.timeout))
    group.barrier()  # connects them while all are here: gloo waits only 30 seconds for that
    return group


def _collective(method: Callable[..., Sequence[Tensor]]) -> Callable[..., Any]:
    """For a method that returns the tensors that it wrote. Callers get work that is complete."""

    @functools.wraps(method)
    @hidden_from_dynamo
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            future: torch.futures.Future[Any] = torch.futures.Future()
            future.set_result(list(method(*args, **kwargs)))
        return _create_work_from_future(future)

    return call


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise TypeError(f"Expected tensors of one dtype, got {[tensor.dtype for tensor in tensors]}.")
    return tensors[0] if len(tensors) == 1 else torch.cat([tensor.reshape(-1) for tensor in tensors])


def _fill(targets: Sequence[Tensor], flat: Tensor) -> Sequence[Tensor]:
    for target, part in zip(targets, flat.split([target.numel() for target in targets]), strict=True):
        target.data.copy_(part.view(target.shape))  # as with other backends, autograd does not see the write
    return targets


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
    def __init__(self, rank: int, devices: Sequence[Any]) -> None:
        super().__init__(rank, len(devices))  # type: ignore[call-arg, arg-type]
        self._run = collectives.Ranks(devices).run
        self._name = self._description = ""

    def getBackendName(self) -> str:
        return "xla"

    # torch keeps these in a group's C++ backends, of which this one has none.
    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    def _reduced(self, tensor: Tensor, opts: Any) -> Tensor:
        return self._run(collectives.all_reduce, tensor, _reduction(opts, tensor))

    @_collective
    def allreduce(self, tensors: Tensor | list[Tensor], opts: Any = None) -> Sequence[Tensor]:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        return _fill(tensors, self._reduced(_joined(tensors), opts))

    allreduce_coalesced = allreduce

    @_collective
    def reduce(self, tensors: list[Tensor], opts: Any) -> Sequence[Tensor]:
        result = self._reduced(_joined(tensors), opts)
        return _fill(tensors, result) if self.rank() == opts.rootRank else tensors

    def _from_root(self, tensor: Tensor, opts: Any) -> Tensor:
        root = 0 if opts is None else opts.rootRank
        if not 0 <= root < self.size():
            raise ValueError(f"The source rank is {root}, but the group has {self.size()} ranks.")
        return self._run(collectives.broadcast, tensor, root)

    @_collective
    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> Sequence[Tensor]:
        return _fill(tensors, self._from_root(_joined(tensors), opts))

    @_collective
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Sequence[Tensor]:
        for targets, tensor in zip(outputs, inputs, strict=True):
            _require_sizes("all_gather", "outputs", targets, self.size(), tensor.numel(), tensor)
            _fill(targets, self._run(collectives.all_gather, tensor))
        return [target for targets in outputs for target in targets]

    @_collective
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Sequence[Tensor]:
        for output, tensor in zip(outputs, inputs, strict=True):
            _require_sizes("all_gather", "output", [output], 1, tensor.numel() * self.size(), tensor)
            _fill([output], self._run(collectives.all_gather, tensor))
        return outputs

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:  # type: ignore[override]
        return self.all_gather_single_coalesced([output], [tensor], opts)

    @_collective
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Sequence[Tensor]:
        result = self._run(collectives.all_gather, inputs[0])
        if self.rank() != opts.rootRank:
            return []
        _require_sizes("gather", "outputs", outputs[0], self.size(), inputs[0].numel(), inputs[0])
        return _fill(outputs[0], result)

    @_collective
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Sequence[Tensor]:
        numel = outputs[0].numel()
        if self.rank() == opts.rootRank:
            _require_sizes("scatter", "inputs", inputs[0], self.size(), numel, outputs[0])
        given = _joined(inputs[0]) if self.rank() == opts.rootRank else outputs[0].new_zeros(self.size() * numel)
        return _fill(outputs, self._from_root(given, opts).narrow(0, self.rank() * numel, numel))

    @_collective
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> Sequence[Tensor]:
        for output, tensor in zip(outputs, inputs, strict=True):
            _require_sizes("reduce_scatter", "input", [tensor], 1, output.numel() * self.size(), output)
            _fill([output], self._run(collectives.reduce_scatter, tensor, _reduction(opts, tensor)))
        return outputs

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:  # type: ignore[override]
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Any:  # type: ignore[override]
        for output, tensors in zip(outputs, inputs, strict=True):
            _require_sizes("reduce_scatter", "inputs", tensors, self.size(), output.numel(), output)
        return self.reduce_scatter_single_coalesced(outputs, [_joined(tensors) for tensors in inputs], opts)

    def _exchange(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """XLA's all-to-all takes parts of one size, so each is padded to the largest of any rank."""
        if len(outputs) != self.size() or len(inputs) != self.size():
            raise ValueError(f"all_to_all: expected {self.size()} parts, got {len(inputs)} in and {len(outputs)} out.")
        mine = torch.tensor([[tensor.numel() for tensor in side] for side in (inputs, outputs)], device="cpu")
        sent, expected = self._run(collectives.all_gather, mine).view(self.size(), 2, -1).unbind(1)
        if not torch.equal(sent, expected.T):
            raise ValueError(f"all_to_all: the ranks send sizes {sent.tolist()}, but expect {expected.T.tolist()}.")
        width = int(sent.max())
        padded = [torch.cat([tensor.reshape(-1), tensor.new_zeros(width - tensor.numel())]) for tensor in inputs]
        for output, row in zip(outputs, self._run(collectives.all_to_all, _joined(padded)).view(self.size(), width)):
            _fill([output], row[: output.numel()])

    @_collective
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Sequence[Tensor]:
        self._exchange(outputs, inputs)
        return outputs

    @_collective
    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_splits: list[int], input_splits: list[int], opts: Any = None
    ) -> Sequence[Tensor]:
        def split(whole: Tensor, sizes: list[int]) -> Sequence[Tensor]:
            if not sizes and len(whole) % self.size():
                raise ValueError(f"all_to_all: {len(whole)} rows do not divide between {self.size()} ranks.")
            return whole.split(sizes or [len(whole) // self.size()] * self.size())

        outputs, inputs = split(output.data, output_splits), split(tensor, input_splits)
        if output_splits or input_splits:
            self._exchange(outputs, inputs)
            return [output]
        _require_sizes("all_to_all", "output", [output], 1, tensor.numel(), tensor)
        return _fill([output], self._run(collectives.all_to_all, tensor))

    @_collective
    def barrier(self, opts: Any = None) -> Sequence[Tensor]:
        self._reduced(torch.zeros(1, dtype=torch.int32, device="cpu"), None)
        return []

    def send(self, *_: Any) -> NoReturn:  # type: ignore[override]
        raise NotImplementedError('The backend "xla" has no send or recv. Use broadcast in a group of two ranks.')

    recv = recv_anysource = send  # type: ignore[assignment]

    # What torch called them before 2.13.
    _allgather_base = all_gather_single  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
