"""Reads of one number, of which the host answers those that it knows."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import late

import torch_pjrt
from torch_pjrt import metrics


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int32, torch.float16, torch.bfloat16, torch.float64, torch.complex64]
)
def test_an_element_of_a_result_is_the_cpus_number_and_of_its_type(dtype):
    x = torch.tensor([[0.0, 1.5, 7.0], [3.0, 0.0, 2.25]])
    ours, theirs = ((each * 1).to(dtype).t()[2, 1].conj().item() for each in (x.to("xla"), x))
    assert (ours, type(ours), metrics().host_answers) == (theirs, type(theirs), 0)


def test_the_host_answers_a_flag_of_an_upload_and_the_step_stays_one_program():
    weight = torch.ones(3).to("xla") * 2
    mask = torch.tensor([[1, 1, 0]]).to("xla")
    assert not (mask == 1).all() and (mask.sum().item(), mask.max().item()) == (2, 1)
    picked = weight[mask[0].bool()]
    assert (metrics().executions, metrics().host_answers) == (0, 4)
    assert picked.tolist() == [2, 2] and metrics().executions == 1


def test_a_whole_tensor_still_comes_from_the_device():
    assert (torch.arange(3).to("xla") + 1).tolist() == [1, 2, 3]
    assert (metrics().executions, metrics().host_answers) == (1, 0)


def test_a_loop_around_such_a_read_is_cut_at_each_turn_but_never_waits():
    total = torch.zeros(4).to("xla")
    for turn in range(12):
        if torch.tensor([turn, 1]).to("xla").any():
            total = total.sin() + 1
    assert (metrics().executions, metrics().downloads) == (11, 0) and metrics().compiles <= 3


def test_such_a_read_raises_an_error_that_is_due():
    flag = torch.ones(2, dtype=torch.bool).to("xla")
    row = torch.ones(3).to("xla")[late([5])]
    with pytest.raises(IndexError, match="index 5"):
        flag.all().item()
    assert flag.all().item() and row.shape == (1,)


def test_such_a_read_completes_earlier_copies_to_the_host():
    copy = (torch.ones(2).to("xla") * 3).to("cpu", non_blocking=True)
    assert torch.tensor([1]).to("xla").item() == 1 and copy.tolist() == [3, 3]


def test_a_replay_of_a_captured_step_leaves_the_host_no_old_answer():
    count, graph = torch.zeros((), dtype=torch.long).to("xla"), torch.xla.XLAGraph()
    with torch.xla.graph(graph):
        count += 1
    count.copy_(torch.tensor(5))
    graph.replay()
    assert count.item() == 6


CHANGES = [
    lambda x, of: x.add_(3),
    lambda x, of: x[1:].mul_(-2),
    lambda x, of: x[2].copy_(of([9])[0]),
    lambda x, of: x[:2].copy_(late([4, 5], x.device)),
    lambda x, of: x.copy_(of([7, 0, 1, 2])),
    lambda x, of: x.masked_fill_(x.float() * 0.5 > 1, 0),
    lambda x, of: x.view(torch.int32)[2].fill_(11),
    lambda x, of: torch._foreach_add_([x], 1),
    lambda x, of: x.index_put_((of([0, 3]),), of([2, 2]), accumulate=True),
    lambda x, of: torch_pjrt.sync(),
]


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(CHANGES), max_size=4))
def test_answers_follow_every_kind_of_write(changes):
    def read(device):
        x, seen = torch.arange(4).to(device), []
        for change in changes:
            change(x, lambda values: torch.tensor(values).to(device))
            seen += [x[1].item(), x.sum().item()]
        return seen

    assert read("xla") == read("cpu")
