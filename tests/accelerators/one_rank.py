"""One process as the first of several ranks, for programs that are compiled and not run."""

import contextlib
import math
import os
from concurrent.futures import Future
from unittest import mock

import jax
import torch.distributed as dist

from torch_pjrt._distributed import process_group
from torch_pjrt._distributed.ranks import Ranks
from torch_pjrt._execute.joining import Terms
from torch_pjrt._lowering.replicas import Groups


class _Agreeing(Ranks):
    """The other ranks hold whatever this one does."""

    def __init__(self, size):
        self.devices, self._processes = jax.devices()[:size], list(range(size))
        self._rank, self._seconds, self._where, self._out_of_step = 0, math.inf, "", None

    def offer(self, groups, job, program, constants):
        answer = Future()
        answer.set_result(bool(program) or Terms(self.devices, [Groups((tuple(self._processes),))], set(constants())))
        return answer

    def follow(self, devices, status):
        pass

    def start_alone(self, queue, job):
        raise AssertionError(f"{job.graph.plans[0]} is not inside a step")


@contextlib.contextmanager
def among(size):
    with mock.patch.object(process_group, "create", lambda _: process_group.ProcessGroupXla(0, size, _Agreeing(size))):
        dist.init_process_group("xla", store=dist.HashStore(), rank=0, world_size=size)
    try:
        with mock.patch.dict(os.environ, LOCAL_RANK="0"):
            yield
    finally:
        dist.destroy_process_group()
