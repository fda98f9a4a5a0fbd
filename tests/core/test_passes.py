"""Graphs in, graphs out. Nothing here is compiled."""

import dataclasses
import random

import numpy as np
import pytest
from graphs import (
    ADD_,
    EXP,
    FLOAT,
    INTEGER,
    LOOKUP,
    MUL,
    SCALE_,
    ZERO_,
    foreach,
    graph_of,
    meaning,
    meaning_in_parts,
    op,
)

from torch_pjrt._ir.builder import Builder
from torch_pjrt._ir.graph import BACKWARD, FORWARD, UPDATE, Graph, Node
from torch_pjrt._ir.verifying import MalformedGraph, verify
from torch_pjrt._passes import failures, loops, numbers, parts
from torch_pjrt._passes.repeats import Repeat, find_repeats


def test_a_graph_prints_itself():
    graph = graph_of((EXP, (~0,)), (MUL, (0, ~1), BACKWARD), (ADD_, (~1, 1), UPDATE), outputs=(0, 2))
    assert str(graph).splitlines() == [
        "graph(in0, in1):",
        "  %0 = exp of in0",
        "  %1 = mul of %0, in1  # backward",
        "  %2 = add_ of in1, %1  # update, write",
        "  return %0, %2",
    ]


def test_graphs_and_plans_are_frozen():
    for frozen, field in [
        (graph_of((EXP, (~0,)), outputs=(0,)), "outputs"),
        (EXP, "work"),
        (foreach(EXP, 2), "elements"),
    ]:
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(frozen, field, ())


def test_a_builder_lets_a_pass_replace_a_node_by_several():
    graph, builder = graph_of((EXP, (~1,)), (SCALE_, (0,)), (MUL, (1, ~0)), outputs=(2,)), Builder(2)
    first, scaling, last = graph.statements()
    builder.add(first._replace(outputs=[99]))
    builder.replace(first, MUL, [99, 99])
    builder.add(scaling), builder.add(last)
    part = builder.finish(graph.outputs)
    assert part.graph == graph_of((EXP, (~1,)), (MUL, (0, 0)), (SCALE_, (1,)), (MUL, (2, ~0)), outputs=(3,))
    assert (part.outputs, part.numbers, part.positions) == ((2,), (0,), (0, 0, 1, 2))


@pytest.mark.parametrize(
    ("nodes", "outputs", "fault"),
    [
        ([(MUL, (~0,))], (0,), "node 0, mul, lacks an operand"),
        ([(MUL, (~0, 0))], (0,), "node 0, mul, reads a value that is not defined"),
        ([(SCALE_, (~0,)), (EXP, (~0,))], (1,), "node 1, exp, reads .* overwritten"),
        ([(EXP, (~0,)), (SCALE_, (0,))], (0, 1), "keeps a value"),
        ([(EXP, (~0,)), (EXP, (0,))], (1, 0), "out of order"),
    ],
)
def test_verify_names_the_fault(nodes, outputs, fault):
    with pytest.raises(MalformedGraph, match=fault):
        verify(graph_of(*nodes, outputs=outputs))


def test_the_digest_tells_wiring_phases_and_outputs_apart():
    def digest(sources=(0, ~0), phase=FORWARD, outputs=(1,)):
        return graph_of((op("exp"), (~0,)), (op("mul", 2), sources, phase), outputs=outputs).digest

    assert len({digest(), digest(), digest(sources=(~0, 0)), digest(phase=UPDATE), digest(outputs=(0, 1))}) == 4


@pytest.mark.parametrize("seed", range(30))
def test_parts_mean_what_the_whole_does(seed):
    r, nodes, sources, made = random.Random(seed), [], [~index for index in range(6)], 0
    for _ in range(40):
        plan = r.choice([EXP, MUL, ADD_, SCALE_, foreach(SCALE_, 3), foreach(ADD_, 3), foreach(EXP, 3)])
        operands = r.sample(sources, max(plan.reads) + 1) if len(sources) >= 6 else None
        nodes.append((plan, tuple(operands)))
        sources = [s for s in sources if s not in [operands[i] for i in plan.written]]
        sources += range(made, made := made + len(plan.output_bytes))
    graph = Graph.of(
        tuple(Node(*node) for node in nodes), 6, tuple(sorted(r.sample([s for s in sources if s >= 0], 4)))
    )
    given = [r.random() for _ in graph.slots]
    steps = parts.without_dead(list(parts.by_element(list(graph.statements()))), graph.outputs)
    edges = sorted(r.sample(range(len(steps)), min(4, len(steps))))
    groups = [steps[start:end] for start, end in zip([0, *edges], [*edges, len(steps)])]
    for found in (parts.Split(graph, groups), parts.split_at(graph, [7, 8, 30])):
        assert meaning_in_parts(graph, found, given) == meaning(graph, range(6), given)


def test_repeats_are_found_with_their_shortest_period():
    items = np.array([9, 8, *[1, 2, 1, 2, 3] * 7, 7, *[4] * 10, 1, 2])
    assert find_repeats(items, fewest_turns=6, shortest=6) == [Repeat(2, 37, 5), Repeat(38, 48, 1)]
    assert find_repeats(np.arange(100), fewest_turns=6, shortest=6) == []


def test_a_failure_loses_new_values_and_holds_writes_back():
    nodes = [(EXP, (~0,)), (ADD_, (~1, 0)), (EXP, (~2,)), (ADD_, (2, 0)), (ZERO_, (0,)), (ADD_, (~3, ~0)), (EXP, (1,))]
    damage = failures.damage_from(graph_of(*nodes, outputs=(1, 3, 4, 5, 6)), [0], [], [3], stops_updates=False)
    assert set(damage.lost) == {~0, 0, 5, 6}
    assert (set(damage.held), damage.inputs_kept) == ({1, 3}, {1: ~1})
    assert [step.plan.name for step in damage.statements] == ["exp", "unchanged", "zero_"]


def test_an_update_is_made_whole_or_not_at_all():
    graph = graph_of((SCALE_, (~1,), UPDATE), (ADD_, (0, ~0), UPDATE), (SCALE_, (~2,)), outputs=(1, 2))
    damage = failures.damage_from(graph, [0], [], [], stops_updates=False)
    assert (damage.inputs_kept[1], [step.position for step in damage.statements]) == (~1, [2])


def test_only_writes_that_depend_on_an_earlier_groups_check_become_updates():
    nodes = [(LOOKUP, (~0, ~1)), (ADD_, (~2, 0)), (ADD_, (~3, 0)), (ADD_, (0, ~0)), (ADD_, (~4, ~0)), (ADD_, (~5, 3))]
    steps = list(graph_of(*nodes, outputs=()).statements())
    guarded = failures.guarded_across([steps[:2], steps[2:]], blank=[5])
    assert [step.position for group in guarded for step in group if step.phase == UPDATE] == [2]


def test_integers_are_compiled_in_until_they_change():
    graph = graph_of((op("shift", slots=(INTEGER, INTEGER, FLOAT)), (~0,)), outputs=(0,))
    layout = numbers.lay_out(graph, [1, 2, 0.5], varying=(), shared={})
    assert layout.fits([1, 2, 0.25]) and not layout.fits([1, 3, 0.5])
    loose = numbers.loosened(graph, [1, 3, 0.5], layout)
    assert (loose.constants, [vector.tolist() for vector in loose.arguments([1, 7, 0.5])]) == ({0: 1}, [[7], [0.5]])


def test_a_loop_is_cut_at_one_op_wherever_the_tape_began():
    turn = [op("a"), op("b"), op("c"), EXP, EXP, EXP]
    anchors = {loops.loop_anchor((turn * 20)[start : start + 100], [FORWARD] * 100) for start in range(6)}
    assert len(anchors) == 1 and anchors < set(turn[:3])
    assert loops.loop_anchor([*turn, *turn[1:], MUL], [FORWARD] * 12) is None
