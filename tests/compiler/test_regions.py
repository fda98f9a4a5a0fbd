import pytest
import torch

import torch_pjrt


def make_step():
    model = torch.nn.Linear(3, 2).to("xla")
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        for _ in range(2):
            optimizer.zero_grad()
            loss = model(x).square().sum()
            loss.backward()
            optimizer.step()
        return loss

    return step


def in_block(step):
    def run(x):
        with torch_pjrt.compile(full_graph=True):
            return step(x)

    return run


@pytest.mark.parametrize("wrap", [torch_pjrt.compile, lambda f: torch_pjrt.compile(name="step")(f), in_block])
def test_a_region_is_one_program(wrap):
    step, x = wrap(make_step()), torch.ones(4, 3).to("xla")
    losses = [step(x) for _ in range(3)]
    assert torch_pjrt.metrics().executions == 3
    assert losses[2] < losses[1] < losses[0]


def test_full_graph_names_the_cut_and_its_line():
    x = torch.ones(2).to("xla")
    with pytest.raises(RuntimeError, match=r"'reader' must be one program, but a value was read.*test_regions.py:\d+"):
        torch_pjrt.compile(lambda: x.add_(1).sum().item(), full_graph=True, name="reader")()
    assert x.tolist() == [2, 2]


def test_without_full_graph_a_read_cuts():
    assert torch_pjrt.compile(lambda x: x * x.sum().item())(torch.ones(2).to("xla")).tolist() == [2, 2]


@pytest.mark.parametrize("as_block", [False, True])
def test_max_different_graphs(as_block):
    def block(x):
        with torch_pjrt.compile(max_different_graphs=2):
            return x.exp()

    function = block if as_block else torch_pjrt.compile(torch.exp, max_different_graphs=2)
    for length in (1, 2, 1, 2):
        function(torch.ones(length).to("xla"))
    with pytest.raises(RuntimeError, match=r"max_different_graphs=2.*f32\[2\].* became .*f32\[3\].*test_regions.py"):
        function(torch.ones(3).to("xla"))


def test_a_compiled_method_and_module():
    class Doubler:
        @torch_pjrt.compile
        def run(self, x):
            return x * 2

    x = torch.ones(2).to("xla")
    assert torch_pjrt.compile(torch.nn.ReLU())(Doubler().run(x)).tolist() == [2, 2]


def test_bad_arguments():
    with pytest.raises(ValueError, match="max_different_graphs"):
        torch_pjrt.compile(max_different_graphs=0)
    with pytest.raises(TypeError, match="takes a function"):
        torch_pjrt.compile(3)
    with pytest.raises(TypeError, match="name must be a string or None, but is 5"):
        torch_pjrt.compile(name=5)
    with pytest.raises(TypeError, match="full_graph must be True or False, but is 'no'"):
        torch_pjrt.compile(full_graph="no")


@pytest.mark.parametrize("name", ["", "a/b c", "größe", "x" * 5000, "a\0b\n"], ids=len)
def test_any_string_names_a_region(name):
    assert torch_pjrt.compile(lambda x: x * len(name), name=name)(torch.ones(1).to("xla")).item() == len(name)
