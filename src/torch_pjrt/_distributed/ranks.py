"""Starts the transfers of one group of ranks.

A process has one order of collectives, over all its groups, as it has one device to run them on.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
from torch import Tensor

from torch_pjrt._device.arrays import Promised
from torch_pjrt._distributed import collectives, messages, offers, operands, pending, transfers
from torch_pjrt._distributed.collectives import Collective
from torch_pjrt._distributed.messages import Message
from torch_pjrt._distributed.operands import Source, Targets
from torch_pjrt._distributed.transfers import Transfer, Work
from torch_pjrt._execute.jobs import Job
from torch_pjrt._execute.joining import Terms
from torch_pjrt._execute.state import Queue
from torch_pjrt._execute.values import Failure, Value
from torch_pjrt._ir.collectives import Collective as CollectivePlan
from torch_pjrt._lowering import dtypes
from torch_pjrt._record import recorder
from torch_pjrt._runtime import agreement, client, watchdog
from torch_pjrt._runtime.agreement import Trouble
from torch_pjrt._runtime.metrics import counts

_BARRIER = "barrier"
_collectives, _steps, _sends = map(transfers.Worker, ("collectives", "steps", "sends"))


def _contents(tensor: Tensor) -> str:
    return f"{tensor.numel()} elements of {tensor.dtype}"


def _shapes_of(outputs: Sequence[Tensor]) -> tuple[tuple[int, ...], ...]:
    return tuple(operands.shape_of(output) for output in outputs if output.numel())


class Ranks:
    """The devices of a group, in the order of its ranks. All of them make it at once."""

    def __init__(self, devices: Sequence[Any], name: str = "", seconds: float = math.inf) -> None:
        self.devices = tuple(devices)
        self._processes = [device.process_index for device in devices]
        self._rank, self._seconds = self._processes.index(jax.process_index()), seconds
        self._where = f"in group {name or self._processes}"
        self._out_of_step: Failure | None = None
        self._has_lost_a_rank = False
        if len(devices) > 1:
            pending.start("a group is made")
            agreement.connect(self._processes, self._patience)
        messages.connect(self._processes, self._patience)
        transfers.finish_at_exit()

    @property
    def _patience(self) -> float:
        return min(self._seconds, watchdog.patience_seconds)

    def start(
        self, collective: Collective, tensor: Tensor, option: Any, outputs: Sequence[Tensor], name: str | None = None
    ) -> Work:
        """Apply `collective` to each rank's tensor, and deal its result out to `outputs`. The ranks compare `name`."""
        if len(self._processes) == 1:
            return _copied(tensor, outputs)
        name = name or collective.__name__ + ("" if option is None else f"({option})")
        call = f"{name} of {_contents(tensor)} {self._where}"
        if not tensor.is_xla and threading.current_thread() is not threading.main_thread():
            return self._between_hosts(collective, tensor, option, outputs, call)
        if self._out_of_step is not None:
            raise self._out_of_step.exception()
        if pending.can_record(tensor, outputs):
            return Work.recorded(outputs, [pending.record(self, name, collective, option, tensor, outputs)])
        pending.start("a collective on the host's tensors follows", may_join=True)
        source = Source.of(tensor, "a collective was called", any(output is tensor for output in outputs))
        work = Work(outputs)
        self._submit(collective, option, source, _shapes_of(outputs), work.transfer, call)
        work.record_copies()
        return work

    def start_alone(self, queue: Queue, job: Job) -> None:
        ((plan, sources, _),) = job.graph.nodes
        assert isinstance(plan, CollectivePlan)
        kept = dict(zip(job.graph.outputs, job.outputs))
        values = [operands.typed(kept.get(place) or Value(), view, 0) for place, view in enumerate(plan.targets)]
        source, shapes = Source(Promised(queue, job.inputs[~sources[0]]), plan.source), [v.type.shape for v in values]
        transfer = Transfer(Targets(values))
        self._submit(plan.function, plan.option, source, tuple(shapes), transfer, f"{plan.call} {self._where}")

    def _submit(
        self, collective: Collective, option: Any, source: Source, shapes: Any, transfer: Transfer, call: str
    ) -> None:
        build = functools.partial(collectives.program, collective, option, shapes, self.devices) if shapes else None
        counts.executions += build is not None
        _collectives.submit(functools.partial(self._run, build, source, transfer.targets, call), transfer)

    def offer(
        self, groups: Sequence["Ranks"], job: str, program: str | None, constants: Callable[[], dict[int, Any]]
    ) -> Future[Terms | bool]:
        answer: Future[Terms | bool] = Future()

        def task() -> None:
            found: Terms | bool = False
            try:
                if all(group._out_of_step is None for group in groups):
                    found = offers.answer(groups, job, program, constants)
            finally:
                answer.set_result(found)

        _collectives.submit(task, Transfer(Targets([])))
        return answer

    def ask(self, call: str, facts: agreement.Facts) -> agreement.Facts | None:
        return agreement.offer(self._processes, self._rank, f"{call} {self._where}", facts, self._patience)

    def follow(self, devices: Sequence[Any], status: Any) -> None:
        def task() -> None:
            # Its error is raised when its flight is settled.
            with watchdog.waiting_for(each.process_index for each in devices), contextlib.suppress(RuntimeError):
                status.block_until_ready()

        # An accelerator runs its programs in order, so there the next offer need not wait for this one's end.
        (_collectives if client.platform().is_host else _steps).submit(task, Transfer(Targets([])))

    def run(self, collective: Collective, tensor: Tensor, option: Any = None) -> Tensor:
        """Return the flat result, on the device of `tensor`."""
        result = tensor.new_empty(collectives.result_size(collective, tensor.numel(), len(self._processes)))
        self.start(collective, tensor, option, [result]).wait()
        return result

    def barrier(self) -> Work:
        pending.start("a barrier follows", may_join=True)
        work = Work(blocks=True)
        _collectives.submit(functools.partial(self._agree, _BARRIER, None), work.transfer)
        return work

    def _agree(self, call: str, spoiled: Failure | None) -> Failure | None:
        """Ranks that differed once may be a call apart, so only a barrier is trusted to pair them again."""
        if self._out_of_step is not None and (call != _BARRIER or self._has_lost_a_rank):
            return self._out_of_step
        trouble = Trouble()
        if spoiled is not None:
            trouble = Trouble(agreement.FAILED_INPUT, f"Rank {self._rank} has no input for {call}: {spoiled.message}")
        call = f"{call} {self._where}" if call == _BARRIER else call
        kind, message = agreement.reach(self._processes, self._rank, call, trouble, self._patience)
        self._has_lost_a_rank = kind == agreement.ABSENCE
        if kind == agreement.DIFFERENCE:
            message += " The group takes collectives again once every rank has called barrier()."
        self._out_of_step = transfers.failure(message) if kind >= agreement.DIFFERENCE else None
        return self._out_of_step or spoiled or (transfers.failure(message) if kind else None)

    def _run(self, build: Callable[..., Any] | None, source: Source, targets: Targets, call: str) -> Failure | None:
        try:
            local: Any = source.take()
            program = None if build is None or isinstance(local, Failure) else build(local.shape, local.dtype)
        except Exception as error:  # the other ranks have to hear of it
            local, program = transfers.failure(f"{call} could not be prepared: {error}", error), None
        if (failure := self._agree(call, local if isinstance(local, Failure) else None)) or program is None:
            return failure
        if getattr(local, "sharding", None) != client.sharding_of(0):
            local = client.put(local, client.sharding_of(0))
        with watchdog.waiting_for(self._processes):
            results = program(local)
            del local
            ended = results.pop()
            targets.fill([results.pop(0) for _ in range(len(results))])
            ended.block_until_ready()
        return None

    def _between_hosts(
        self, collective: Collective, tensor: Tensor, option: Any, outputs: Sequence[Tensor], call: str
    ) -> Work:
        """A thread in the background, such as that of `async_save`, has no place in the device's order."""
        own: Any = Source.of(tensor, call).take()
        label, replies = f"for a collective {self._where}", [Future[Any]() for _ in self._processes]
        for process, reply in zip(self._processes, replies):
            messages.request([process], label, reply.set_result, self._patience)
            messages.send(process, label, call, own)
        rows = [self._opened(reply.result(), call, own.dtype) for reply in replies]
        work, failure = Work(outputs), next((row for row in rows if isinstance(row, Failure)), None)
        if failure is None:
            result = collectives.on_host(collective, option, np.stack(rows), self._rank)
            work.transfer.targets.fill(collectives.split(result, _shapes_of(outputs)))
        work.transfer.end(failure)
        return work

    def _opened(self, message: Message | Failure, expected: str, dtype: np.dtype) -> Any:
        if isinstance(message, Failure):
            return message
        sender = self._processes.index(message.sender)
        if message.data is None:
            return transfers.failure(f"Rank {sender} has nothing to send {message.label}: {message.contents}")
        if message.contents != expected:
            return transfers.failure(
                f"The ranks differ: rank {sender} sent {message.contents}, but rank {self._rank} expected {expected}."
            )
        return message.data.view(dtype)

    def _process_of(self, rank: int) -> int:
        if not 0 <= rank < len(self._processes):
            raise ValueError(f"The other rank is {rank}, but the group has {len(self._processes)} ranks.")
        return self._processes[rank]

    def send(self, tensor: Tensor, rank: int, tag: int) -> Work:
        process, label, contents = self._process_of(rank), f"with tag {tag} {self._where}", _contents(tensor)
        pending.start("a tensor was sent")
        source, work = Source.of(tensor, "a tensor was sent"), Work(blocks=not tensor.is_xla)
        if tensor.is_xla:
            client.count_download(tensor.nbytes)

        def task() -> Failure | None:
            array = source.take()
            if isinstance(array, Failure):
                messages.send(process, label, array.message, None)
                return array
            return messages.send(process, label, contents, client.to_host(array))  # type: ignore[func-returns-value]

        _sends.submit(task, work.transfer)
        return work

    def receive(self, tensor: Tensor, rank: int | None, tag: int) -> Work:
        """Receive into `tensor` from a rank, or from any if none is given."""
        others = [process for process in self._processes if process != jax.process_index()]
        senders = others if rank is None else [self._process_of(rank)]
        if recorder.is_capturing():
            recorder.current().cut("a tensor was received")
        pending.start("a tensor was received")  # its sender may need them first
        contents, dtype, shape = _contents(tensor), dtypes.to_numpy(tensor.dtype), operands.shape_of(tensor)
        work = Work([tensor])
        transfer = work.transfer
        if tensor.is_xla:
            client.count_upload(tensor.nbytes)

        def deliver(message: Message | Failure) -> None:
            outcome = self._opened(message, contents, dtype)
            if isinstance(message, Message) and not isinstance(outcome, Failure):
                transfer.sender = self._processes.index(message.sender)
                try:
                    outcome = transfer.targets.fill([outcome.reshape(shape)] if outcome.size else [])  # type: ignore[func-returns-value]
                except Exception as error:  # such as a full device
                    outcome = transfers.failure(f"A tensor that was received could not be stored: {error}", error)
            transfer.end(outcome)

        messages.request(senders, f"with tag {tag} {self._where}", deliver, self._patience)
        return work


def _copied(tensor: Tensor, outputs: Sequence[Tensor]) -> Work:
    """Do all that a collective does in a group of one."""
    if not (len(outputs) == 1 and outputs[0] is tensor):
        for output, part in zip(outputs, tensor.reshape(-1).split([output.numel() for output in outputs])):
            output.data.copy_(part.view(output.shape).clone())
    return Work.that_wrote(outputs)
