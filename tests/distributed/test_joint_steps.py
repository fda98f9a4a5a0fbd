"""A step that every rank holds is one program, and ranks may still differ at any time."""

from pathlib import Path

import pytest
import torch
from support import SEED

from torch_pjrt._ir.collectives import collective
from torch_pjrt._ir.graph import UPDATE, Graph, Node
from torch_pjrt._ir.plans import Plan
from torch_pjrt._ir.verifying import verify
from torch_pjrt._ir.views import View
from torch_pjrt._passes.collectives import Wait, apart, trimmed, waits_of
from torch_pjrt._schedule.joint import is_worth_compiling
from torch_pjrt._schedule.policy import Policy

SHARD, WHOLE = (View.contiguous((size,), torch.float32) for size in (2, 4))
GATHER = collective("all_gather", "group", None, None, SHARD, (WHOLE,))
JOIN, LAYER = Plan("cat", reads=(0,), output_bytes=(8,)), Plan("layer", reads=(0, 1), output_bytes=(16,))
COPY = Plan("aten::copy_", reads=(1,), written=(0,), replaced=(0,), output_bytes=(16,))


def test_a_gather_of_weights_waits_for_the_layer_before_the_last():
    nodes = []
    for layer in range(3):  # its shard, and the gather's target, are inputs
        first, x = 3 * layer, 3 * layer - 1
        nodes += [(JOIN, (~(2 * layer + 1),)), (GATHER, (first, ~(2 * layer + 2))), (LAYER, (x, first + 1))]
    graph = Graph.of([Node(*node) for node in nodes], 7, [8])
    verify(graph)
    assert waits_of(graph) == {3: [Wait([~3], 1, None)], 6: [Wait([~5], 4, 2)]}


def test_apart_no_part_waits_for_a_result_that_it_does_not_need():
    nodes = [(GATHER, (~0, ~1)), (COPY, (~2, 0)), (JOIN, (~3,)), (GATHER, (2, ~4)), (LAYER, (1, 3))]
    split = apart(Graph.of([Node(*node) for node in nodes], 5, [4]))
    assert [part.positions for part in split.parts] == [(0,), (2,), (3,), (1, 4)]


def test_trimming_leaves_what_the_collectives_need():
    nodes = [(JOIN, (~0,)), (JOIN, (~1,)), (JOIN, (0,)), (GATHER, (1, ~2)), (LAYER, (2, 3))]
    split = trimmed(Graph.of([Node(*node) for node in nodes], 3, [4]))
    assert [part.positions for part in split.parts] == [(0,), (1, 2, 3), (4,)]


@pytest.mark.parametrize(
    ("is_training", "others", "runs"), [(True, 0, 1), (False, 0, 2), (True, 2, 1), (True, 3, 6), (False, 3, 6)]
)
def test_sizes_that_keep_changing_get_no_program_of_their_own(is_training, others, runs):
    graph = Graph.of([Node(GATHER, (~0, ~1), UPDATE * is_training)], 2, [0])
    answers = [is_worth_compiling(graph, [*range(others), *[hash(graph)] * n], False, Policy()) for n in range(1, 8)]
    assert answers.index(True) + 1 == runs


@pytest.fixture
def check(run_ranks):
    def run(name, size, seeds, steps, **variables):
        source = Path(__file__).with_name(f"{name}_on_each_rank.py").read_text()
        ranks = run_ranks(source, size, SEEDS=" ".join(map(str, seeds)), STEPS=str(steps), **variables)
        assert all("checked" in rank.stdout for rank in ranks)

    return run


def test_two_ranks_differ_at_random(check):
    check("schedules", 2, [SEED], 4)


@pytest.mark.slow
def test_a_grid_of_ranks_differs_at_random(check):
    check("schedules", 4, [SEED], 6)


@pytest.mark.slow
def test_training_is_one_program_a_step(check):
    check("training", 2, [SEED], 1, KINDS="ddp,shard,compiled tensor")


@pytest.mark.long
@pytest.mark.parametrize("size", [3, 4])
def test_many_schedules(check, size):
    check("schedules", size, range(SEED, SEED + 6), 30)


@pytest.mark.long
def test_training_on_a_mesh_of_two_dimensions_and_compiled(check):
    check("training", 4, [SEED], 12, KINDS="ddp,tensor shard,compiled tensor shard,compiled shard,compiled ddp")
