"""Graphs in, graphs out. Nothing here is compiled."""

import random

import numpy as np
import pytest

from torch_pjrt._graph.graph import BACKWARD, FORWARD, UPDATE, Graph, Node
from torch_pjrt._graph.plans import Element, ForeachPlan, Plan, Slot
from torch_pjrt._passes import blocks, failures, loops, numbers, overlap, parts
from torch_pjrt._passes.history import History
from torch_pjrt._passes.repeats import Repeat, find_repeats

FLOAT, INTEGER = Slot(np.dtype(np.float64), varies=True), Slot(np.dtype(np.int64), varies=False)


def op(name, reads=1, nbytes=4, **details):
    return Plan(name, reads=tuple(range(reads)), output_bytes=(nbytes,), **details)


EXP, MUL, LOOKUP = op("exp"), op("mul", 2), op("lookup", 2, has_checks=True)
ADD_, SCALE_ = op("add_", 2, written=(0,)), op("scale_", written=(0,), slots=(FLOAT,))
ZERO_ = op("zero_", 0, written=(0,), replaced=(0,))


def graph_of(*nodes, outputs):
    nodes = tuple(Node(*node) for node in nodes)
    return Graph(nodes, -min(source for node in nodes for source in node.sources), outputs)


def meaning(graph, inputs, given):
    """What each output is, as a hash of the expression that computes it."""
    values = {~index: value for index, value in enumerate(inputs)}
    for step in graph.single_steps():
        expression = (step.plan.name, *(values[s] for s in step.sources), *(given[i] for i in step.numbers))
        values.update((output, hash((expression, place))) for place, output in enumerate(step.outputs))
    return [values[output] for output in graph.outputs]


def meaning_in_parts(graph, found, given):
    values = {~index: index for index in range(graph.inputs)}
    for part in found:
        inputs = [values[source] for source in part.inputs]
        values.update(zip(part.outputs, meaning(part.graph, inputs, [given[i] for i in part.numbers])))
        for place in part.last_reads:
            del values[part.inputs[place]]
    return [values[output] for output in graph.outputs]


def foreach(plan, length):
    width = max(plan.reads) + 1
    slots = len(plan.slots)
    return ForeachPlan(
        tuple(
            Element(plan, tuple(range(i, width * length, length)), tuple(range(i * slots, (i + 1) * slots)))
            for i in range(length)
        )
    )


def deep_step(layers):
    """Layers with a weight each, and then an update of all the weights."""
    kinds, nodes, x = [op(f"op{i}", 2, nbytes=4 if i == 2 else 400) for i in range(60)], [], ~0
    for layer in range(layers):
        for plan in kinds:
            nodes.append((plan, (x, ~(layer + 1))))
            x = len(nodes) - 1
    weights, made = tuple(~(layer + 1) for layer in range(layers)), len(nodes)
    for _ in range(50):
        nodes.append((foreach(SCALE_, layers) if len(nodes) == x + 1 else nodes[-1][0], weights, UPDATE))
        weights, made = tuple(range(made, made + layers)), made + layers
    return graph_of(*nodes, outputs=(x, *weights))


def test_a_graph_prints_itself():
    graph = graph_of((EXP, (~0,)), (MUL, (0, ~1), BACKWARD), (ADD_, (~1, 1), UPDATE), outputs=(0, 2))
    assert str(graph).splitlines() == [
        "graph(in0, in1):",
        "  %0 = exp of in0",
        "  %1 = mul of %0, in1  # backward",
        "  %2 = add_ of in1, %1  # update",
        "  return %0, %2",
    ]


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
    graph = Graph(tuple(Node(*node) for node in nodes), 6, tuple(sorted(r.sample([s for s in sources if s >= 0], 4))))
    given = [r.random() for _ in graph.slots]
    steps = parts.without_dead(list(blocks.by_element(list(graph.steps()))), graph.outputs)
    edges = sorted(r.sample(range(len(steps)), min(4, len(steps))))
    groups = [steps[start:end] for start, end in zip([0, *edges], [*edges, len(steps)])]
    for found in (parts.split(groups, graph.outputs), parts.split_at(graph, [7, 8, 30])):
        assert meaning_in_parts(graph, found, given) == meaning(graph, range(6), given)


def test_repeats_are_found_with_their_shortest_period():
    items = np.array([9, 8, *[1, 2, 1, 2, 3] * 7, 7, *[4] * 10, 1, 2])
    assert find_repeats(items, fewest_turns=6, shortest=6) == [Repeat(2, 37, 5), Repeat(38, 48, 1)]
    assert find_repeats(np.arange(100), fewest_turns=6, shortest=6) == []


def test_depth_adds_no_new_blocks():
    def distinct(layers):
        graph = deep_step(layers)
        found = parts.split(blocks.into_blocks(graph), graph.outputs)
        given = list(range(len(graph.slots)))
        assert meaning_in_parts(graph, found, given) == meaning(graph, range(graph.inputs), given)
        assert {part.carried_bytes for part in found[2 : layers - 2]} == {8}  # cut where the least passes
        return sum(len(each.nodes) for each in {part.graph for part in found})

    assert distinct(30) == distinct(90) <= 5 * 60
    assert blocks.into_blocks(deep_step(4)) is None


@pytest.mark.parametrize(("operand", "groups"), [(lambda turn: ~(turn + 1), 5), (lambda turn: ~1, None)])
def test_a_short_loop_is_split_only_if_each_turn_takes_a_new_tensor(operand, groups):
    found = blocks.into_blocks(graph_of(*[(MUL, (turn - 1, operand(turn))) for turn in range(193)], outputs=(192,)))
    assert (found and len(found)) == groups


def test_a_graph_that_never_repeats_is_cut_to_a_bounded_size():
    graph = graph_of(*[(op(f"op{i}"), (i - 1,)) for i in range(10_000)], outputs=(9_999,))
    assert [len(group) for group in blocks.into_blocks(graph)] == [4096, 4096, 1808]


@pytest.mark.parametrize(("work", "is_split"), [(10, False), (200, True), (100_000, False)])
def test_a_step_is_split_for_overlap_only_if_host_and_device_are_alike(work, is_split):
    assert overlap.is_worth_starting([op("heavy", work=4 * work), EXP], work_of_recording=100) == is_split


def test_a_failure_loses_new_values_and_holds_writes_back():
    nodes = [(EXP, (~0,)), (ADD_, (~1, 0)), (EXP, (~2,)), (ADD_, (2, 0)), (ZERO_, (0,)), (ADD_, (~3, ~0)), (EXP, (1,))]
    damage = failures.damage_from(graph_of(*nodes, outputs=(1, 3, 4, 5, 6)), [0], [], [3], stops_updates=False)
    assert set(damage.lost) == {~0, 0, 5, 6}
    assert (set(damage.held), damage.inputs_kept) == ({1, 3}, {1: ~1})
    assert [step.plan.name for step in damage.steps] == ["exp", "unchanged", "zero_"]


def test_an_update_is_made_whole_or_not_at_all():
    graph = graph_of((SCALE_, (~1,), UPDATE), (ADD_, (0, ~0), UPDATE), (SCALE_, (~2,)), outputs=(1, 2))
    damage = failures.damage_from(graph, [0], [], [], stops_updates=False)
    assert (damage.inputs_kept[1], [step.position for step in damage.steps]) == (~1, [2])


def test_only_writes_that_depend_on_an_earlier_groups_check_become_updates():
    nodes = [(LOOKUP, (~0, ~1)), (ADD_, (~2, 0)), (ADD_, (~3, 0)), (ADD_, (0, ~0)), (ADD_, (~4, ~0)), (ADD_, (~5, 3))]
    steps = list(graph_of(*nodes, outputs=()).steps())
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


def test_small_graphs_are_replayed_once_several_never_came_back():
    history, graphs = History(), [graph_of((op(f"op{i}"), (~0,)), outputs=(0,)) for i in range(6)]
    for graph in graphs[:4]:
        assert history.reason_to_replay(graph) is None
        history.note_compile(graph)
        history.note_run(graph)
    assert [bool(history.reason_to_replay(graphs[4])) for _ in range(17)] == [True] * 16 + [False]
    assert history.reason_to_replay(graph_of((SCALE_, (~0,), UPDATE), outputs=(0,))) is None
    history.note_run(graphs[0]), history.note_run(graphs[0])
    assert history.reason_to_replay(graphs[5]) is None
