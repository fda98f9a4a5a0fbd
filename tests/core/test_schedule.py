"""Each choice of the schedule, from a graph and its past. Nothing here is traced, compiled or run."""

import functools
import math

import jax
import pytest
import torch
from graphs import ADD_, EXP, MUL, SCALE_, deep_step, graph_of, meaning, meaning_in_parts, op
from jax import lax

from torch_pjrt._ir import operators
from torch_pjrt._ir.arguments import Operand
from torch_pjrt._ir.array_types import ArrayType
from torch_pjrt._ir.graph import UPDATE
from torch_pjrt._ir.plans import Element, ForeachPlan, OpPlan
from torch_pjrt._ir.signatures import Signature
from torch_pjrt._ir.views import View
from torch_pjrt._lowering.context import Spec
from torch_pjrt._lowering.table import Lowering
from torch_pjrt._schedule import blocks, choosing, overlap
from torch_pjrt._schedule.history import History, Past
from torch_pjrt._schedule.policy import Policy
from torch_pjrt._schedule.schedules import Allowed, Blocks, Padded, Parts, Replay, Request, Whole
from torch_pjrt._shapes.buckets import Bucket
from torch_pjrt._shapes.families import Growth

POLICY, REPLAYING = Policy(), Policy(replays=True)
ANY_SIZE, ONE_SIZE = Lowering(None), Lowering(None, serves_any_size=False)


def choose(graph, past=None, policy=POLICY, **facts):
    return choosing.schedule(Request(graph, [0.5] * len(graph.slots), **facts), past or Past(), policy)


@functools.cache
def aten(name, *shapes, lowering=ANY_SIZE):
    """The plan of an op on float32 tensors. The last shape is its result's."""
    *given, result = (View.contiguous(shape, torch.float32) for shape in shapes)
    template, results = tuple(Operand(i, v, None) for i, v in enumerate(given)), (Spec(shapes[-1], result.array_dtype),)
    fields = (template, len(given), (), (), (), (), (result,), (result,), results, None, lax.Precision.HIGHEST, 0)
    return OpPlan.of(Signature(operators.find(name), lowering, 0, *fields), name)


def chain(length, ops=1, width=64, lowering=ANY_SIZE):
    plan = aten("exp", (length, width), (length, width), lowering=lowering)
    return graph_of(*[(plan, (index - 1,)) for index in range(ops)], outputs=(ops - 1,))


class Device:
    """It notes in a history what the runtime would, with buckets that were never traced."""

    def __init__(self, policy=POLICY):
        self.history, self.policy, self.programs = History(), policy, set()

    def run(self, graph, types=(None,), **facts):
        request, runs = Request(graph, (), types, **facts), self.history.count_run(graph)
        if graph in self.programs:
            return Whole("it was compiled before")
        past = self.history.observe(request, runs, self.policy)
        schedule, self.family = choosing.schedule(request, past, self.policy), past.family
        assert str(schedule) == str(choosing.schedule(request, past, self.policy)), "asking changed the answer"
        if isinstance(schedule, Padded) and schedule.bucket is None:
            past.family.add(Bucket(schedule.fit, schedule.bounds, graph), schedule.variables)
        if schedule.refusal is not None:
            self.history.note_refusal(past.family, schedule.refusal)
        if isinstance(schedule, Whole):
            self.programs.add(graph)
            self.history.note_compile(graph, self.policy)
        return schedule

    def kinds(self, graphs, **facts):
        return [type(self.run(graph, **facts)) for graph in graphs]


def test_work_counts_a_products_arithmetic():
    assert aten("mm", (64, 128), (128, 32), (64, 32)).work == 64 * 128 + 128 * 32 + 64 * 32 + 64 * 128 * 32 // 32
    assert aten("exp", (64, 128), (64, 128)).work == 2 * 64 * 128


def test_a_new_graph_is_one_program():
    assert str(choose(chain(5), policy=REPLAYING)) == "one program, as it is new"


def test_small_graphs_are_replayed_once_several_never_came_back_and_only_until_they_do():
    device, graphs = Device(REPLAYING), [chain(5, ops) for ops in range(1, 7)]
    assert device.kinds(graphs[:4]) == [Whole] * 4
    assert device.kinds([graph_of((SCALE_, (~0,), UPDATE), outputs=(0,)), chain(1 << 20, 9)]) == [Whole] * 2
    assert device.kinds([graphs[4]] * 17) == [Replay] * 16 + [Whole]
    device.kinds([graphs[0]] * 2)
    assert device.kinds([graphs[5]]) == [Whole]


def test_shapes_that_cannot_be_padded_are_replayed_and_their_ops_are_noted():
    device = Device(REPLAYING)
    schedules = [device.run(chain(length, lowering=ONE_SIZE)) for length in range(5, 10)]
    assert list(map(type, schedules)) == [Whole] * 3 + [Replay] * 2
    assert str(schedules[2].refusal) == "aten::exp is made anew for each shape"
    assert str(schedules[3]) == "a replay on torch's CPU kernels, as their shapes keep changing"
    assert device.history.resized_ops == {"aten::exp"}


@pytest.mark.parametrize(("policy", "allowed"), [(POLICY, ~Allowed(0)), (REPLAYING, ~Allowed.REPLAY)])
def test_a_replay_needs_the_policy_and_the_job_to_allow_it(policy, allowed):
    assert isinstance(choose(chain(5), Past(variants=9), policy, allowed=allowed), Whole)


def test_ops_that_cannot_be_replayed_get_parts_of_their_own():
    plan = chain(5).plans[0]
    graph = graph_of((plan, (~0,)), (plan, (0,)), (EXP, (1,)), (plan, (2,)), outputs=(3,))
    schedule = choose(graph, Past(variants=9), REPLAYING)
    assert str(schedule) == "3 parts of 2 + 1 + 1 ops, as only some of its ops can be replayed"
    assert list(map(bool, schedule.replays)) == [True, False, True]
    assert isinstance(choose(graph_of((EXP, (~0,)), outputs=(0,)), Past(variants=9), REPLAYING), Whole)


@pytest.mark.parametrize(("graph", "runs"), [(deep_step(30), 128), (chain(5, 700), 32)], ids=["training", "inference"])
def test_one_count_moves_a_graph_from_replay_to_blocks_to_a_whole_program(graph, runs):
    schedule = choose(graph, Past(runs=17, variants=9), REPLAYING)
    assert type(choose(graph, Past(runs=16, variants=9), REPLAYING)) in (Replay, Parts)
    assert (type(schedule), schedule.until, schedule.compiles_whole) == (Blocks, runs, False)
    later = choosing.next_tier(schedule, runs, POLICY)
    assert (later.split, later.until, later.compiles_whole) == (schedule.split, 2 * runs, True)
    assert str(choosing.next_tier(later, 2 * runs, POLICY)) == f"one program, as it has run {2 * runs} times"
    assert isinstance(choose(graph, allowed=~Allowed.BLOCKS), Whole)


def test_a_graph_that_is_too_large_or_too_wide_stays_in_blocks():
    wide = graph_of(*[(MUL, (turn - 1, ~(turn + 1))) for turn in range(193)], outputs=(192,))
    assert choose(chain(5, 700), policy=Policy(largest_whole=699)).until == math.inf
    assert [choose(wide, policy=Policy(most_inputs_of_a_wide_whole=n)).until for n in (193, 194)] == [math.inf, 32]
    assert str(choose(wide)) == "5 blocks of 1 + 4 x 48 ops, as they compile sooner"


def test_depth_adds_no_new_blocks():
    def distinct(layers):
        graph = deep_step(layers)
        found = choose(graph).split
        given = list(range(len(graph.slots)))
        assert meaning_in_parts(graph, found, given) == meaning(graph, range(graph.inputs), given)
        assert {each.carried_bytes for each in found.wirings[2 : layers - 2]} == {8}  # cut where the least passes
        return sum(len(each.nodes) for each in {part.graph for part in found.parts})

    assert distinct(30) == distinct(90) <= 5 * 60
    assert isinstance(choose(deep_step(4)), Whole)


@pytest.mark.parametrize(("operand", "groups"), [(lambda turn: ~(turn + 1), 5), (lambda turn: ~1, None)])
def test_a_short_loop_is_split_only_if_each_turn_takes_a_new_tensor(operand, groups):
    found = blocks.into_blocks(
        graph_of(*[(MUL, (turn - 1, operand(turn))) for turn in range(193)], outputs=(192,)), POLICY
    )
    assert (found and len(found)) == groups


def test_a_graph_that_never_repeats_is_cut_to_a_bounded_size():
    graph = graph_of(*[(op(f"op{i}"), (i - 1,)) for i in range(10_000)], outputs=(9_999,))
    assert [len(group) for group in blocks.into_blocks(graph, POLICY)] == [4096, 4096, 1808]


@pytest.mark.parametrize(("work", "is_split"), [(10, False), (200, True), (100_000, False)])
def test_a_step_is_split_for_overlap_only_if_host_and_device_are_alike(work, is_split):
    assert overlap.is_worth_starting([op("heavy", work=4 * work), EXP], Policy(work_of_recording=100)) == is_split


def test_chunks_take_the_place_of_a_program_that_keeps_them_all():
    large, nodes = op("large", nbytes=100 << 20), []
    for chunk in range(4):
        nodes += [(large, (~1,)), (EXP, (3 * chunk,)), (ADD_, (3 * chunk - 1, 3 * chunk + 1))]
    request = Request(graph_of(*nodes, outputs=(11,)))
    assert len(choosing.for_memory(request, 400 << 20, 0, POLICY).split.parts) == 4
    assert choosing.for_memory(request, 110 << 20, 0, POLICY) is None
    assert choosing.for_memory(request, 400 << 20, 900 << 20, POLICY) is None  # little, beside its inputs


@pytest.mark.parametrize(
    ("ops", "facts", "exact"),
    [(1, {}, 2), (65, {}, 1), (1, {"is_preparing": True}, 1), (65, {"ends_at_collective": True}, 8)],
)
def test_padding_starts_after_a_few_sizes(ops, facts, exact):
    assert Device().kinds([chain(length, ops) for length in range(30, 20, -1)], **facts).index(Padded) == exact


def test_nothing_is_padded_if_the_policy_or_the_job_forbids_it():
    graphs = [chain(length) for length in range(20, 30)]
    assert Device(Policy(pads=False)).kinds(graphs) == Device().kinds(graphs, allowed=Allowed(0)) == [Whole] * 10


def test_sizes_that_each_last_are_never_padded():
    assert set(Device().kinds([chain(length, 65) for length in (9, 12, 7) for _ in range(24)])) == {Whole}


@pytest.mark.parametrize(("width", "bound"), [(2, 896), (1 << 14, 160)])
def test_a_bucket_has_more_room_if_that_costs_little(width, bound):
    device = Device()
    schedules = [device.run(chain(length, width=width)) for length in (90, 95, 100, 97)]
    assert (schedules[2].bounds, schedules[2].bucket) == ((bound,), None)
    assert str(schedules[3]) == f"padded from 97 to {bound}, as a bucket covers its sizes"


def test_a_loop_whose_count_of_turns_varies_runs_in_blocks_for_good():
    device = Device()
    schedules = [device.run(chain(5, turns)) for turns in (200, 210, 220, 230)]
    assert list(map(type, schedules)) == [Whole, Whole, Blocks, Blocks]
    assert (schedules[2].reason, schedules[2].until) == ("they serve any count of turns", math.inf)
    assert schedules[2].split.parts[1].graph == schedules[3].split.parts[1].graph


def test_a_new_bucket_takes_the_bounds_that_its_inputs_have():
    device = Device()
    device.run(chain(90, width=1 << 14))
    given = ArrayType.of(jax.ShapeDtypeStruct((136, 1 << 14), "float32"), "here").holding((100, 1 << 14))
    assert device.run(chain(100, width=1 << 14), (given,)).bounds == (136,)


def test_tighter_bounds_come_once_they_would_have_paid_for_their_compile():
    device = Device()
    device.kinds([chain(length, width=1 << 16) for length in (1000, 1010, 1020)])
    bounds = [device.run(chain(length, width=1 << 16)).bounds for length in range(33, 49)]
    assert bounds == [(1536,)] * 8 + [(48,)] * 8


def test_room_that_is_never_used_is_given_up_but_not_while_a_size_grows():
    def buckets(lengths):
        device = Device()
        device.kinds([chain(length, width=1 << 17) for length in lengths])
        return [bucket.bounds for bucket in device.family.buckets]

    assert buckets([300, 310, 320, *range(260, 320), *range(260, 320)]) == [(512,), (320,)]
    assert buckets(range(320, 443)) == [(512,)]


def test_sizes_that_only_creep_up_count_all_their_runs_towards_tighter_bounds():
    growth = Growth()
    for run in range(60):
        growth.note((500 + run // 2, 520))
    assert growth.settled_runs == 60
    growth.note((700, 520))
    assert growth.settled_runs == 0


def test_one_runs_copies_do_not_count_for_all_the_runs_before_it():
    device = Device()
    device.kinds([chain(length) for length in (100, 101, 102, *list(range(60, 100)) * 60)])
    given = ArrayType.of(jax.ShapeDtypeStruct((112, 64), "float32"), "here").holding((70, 64))
    assert device.run(chain(70), (given,)).bucket is not None


def test_a_prepared_family_gets_tight_bounds_at_once_and_no_compile_later():
    device = Device()
    schedules = [device.run(chain(length, width=1 << 12), is_preparing=True) for length in (512, 511, 256, 100)]
    assert [each.bounds for each in schedules[1:]] == [(512,), (512,), (128,)]
    device.family.is_prepared = True
    assert all(device.run(chain(17, width=1 << 12)).bucket for _ in range(99))


def test_a_favourite_size_gets_an_exact_program_and_so_do_a_few_steady_ones():
    device, rare = Device(), [chain(length) for length in range(10, 100)]
    device.kinds(rare[:20])
    assert device.kinds([chain(31)] * 33) == [Padded] * 32 + [Whole]
    kinds = Device().kinds([chain(length) for length in (5, 6, 7, 8)] * 20)
    assert Padded in kinds and kinds[-8:] == [Whole] * 8


def test_a_bucket_that_has_failed_gives_way_to_a_tighter_one_and_that_to_exact_programs():
    device = Device()
    device.kinds([chain(length) for length in (90, 95, 100)])
    for expected in ("padded from 99 to 104, as tighter", "one program, as its padded program cannot"):
        device.family.buckets[-1].has_failed = True
        assert str(device.run(chain(99))).startswith(expected)


def test_a_foreach_op_whose_sizes_change_is_taken_apart():
    def graph(length):
        elements = tuple(Element(chain(length).plans[0], (index,), ()) for index in range(2))
        return graph_of((ForeachPlan.of(elements), (~0, ~1)), outputs=(0, 1))

    schedule = [device.run(graph(length)) for device in [Device()] for length in (5, 6, 7)][-1]
    assert [len(part.graph.nodes) for part in schedule.split.parts] == [2]
