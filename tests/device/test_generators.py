import pickle
import struct

import pytest
import torch
import torch.nn.functional as F
from support import run_python
from torch.utils.checkpoint import checkpoint

import torch_pjrt


def full(value):
    return torch.full((64,), value, device="xla")


DRAWS = {
    "rand": lambda g: torch.rand(64, device="xla", generator=g),
    "randn": lambda g: torch.randn(64, device="xla", generator=g),
    "randint": lambda g: torch.randint(1000, (64,), device="xla", generator=g),
    "randperm": lambda g: torch.randperm(64, device="xla", generator=g),
    "normal": lambda g: torch.normal(full(1.0), full(2.0), generator=g),
    "bernoulli": lambda g: torch.bernoulli(full(0.5), generator=g),
    "multinomial": lambda g: torch.multinomial(full(1.0), 32, generator=g),
    "exponential": lambda g: full(0.0).exponential_(generator=g),
    "poisson": lambda g: torch.poisson(full(9.0), generator=g),
    "gamma": lambda g: torch._standard_gamma(full(2.0), generator=g),
    "kaiming": lambda g: torch.nn.init.kaiming_uniform_(full(0.0).view(8, 8), generator=g),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DRAWS)
def test_each_draw_follows_its_own_generator(name):
    draw, generator = DRAWS[name], torch.Generator("xla").manual_seed(1)
    others = torch.get_rng_state(), torch.xla.get_rng_state()
    first, second = draw(generator).cpu(), draw(generator).cpu()
    assert not torch.equal(first, second)
    assert torch.equal(draw(generator.manual_seed(1)).cpu(), first)
    compiles = torch_pjrt.metrics().compiles
    assert not torch.equal(draw(generator.manual_seed(2)).cpu(), first)
    assert all(map(torch.equal, others, (torch.get_rng_state(), torch.xla.get_rng_state())))
    assert torch_pjrt.metrics().compiles == compiles
    assert not torch_pjrt.metrics().fallbacks


def test_every_way_of_copying_a_generator_continues_its_stream():
    generator, draw = torch.Generator("xla").manual_seed(2**63 + 5), DRAWS["rand"]
    draw(generator)
    by_state, by_offset = torch.Generator("xla"), torch.Generator("xla").manual_seed(generator.initial_seed())
    by_state.set_state(generator.get_state())
    by_offset.set_offset(generator.get_offset())
    copies = [by_state, by_offset, generator.clone_state(), pickle.loads(pickle.dumps(generator))]
    expected = draw(generator).cpu()
    assert all(torch.equal(draw(copy).cpu(), expected) for copy in copies)


def test_seed_picks_a_new_seed():
    generator = torch.Generator("xla")
    assert generator.seed() != generator.seed() == generator.initial_seed()


def test_a_state_of_format_1_loads():
    stored = struct.pack("<4sIQQ", b"PJRT", 1, 7, 3)
    generator = torch.Generator("xla")
    generator.set_state(torch.tensor(list(stored), dtype=torch.uint8))
    assert (generator.initial_seed(), generator.get_offset()) == (7, 3)
    assert bytes(generator.get_state().tolist()) == stored


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: torch.get_rng_state(), "another device"),
        (lambda: torch.zeros(24, dtype=torch.uint8), "does not start with"),
        (lambda: torch.tensor(list(struct.pack("<4sIQQ", b"PJRT", 9, 0, 0)), dtype=torch.uint8), "version 9"),
        (lambda: torch.zeros(24), "ByteTensor"),
        (lambda: torch.zeros(24, dtype=torch.uint8, device="xla"), "ByteTensor"),
    ],
)
def test_a_malformed_state_raises_and_changes_nothing(state, message):
    generator = torch.Generator("xla").manual_seed(4)
    with pytest.raises((RuntimeError, TypeError), match=message):
        generator.set_state(state())
    assert generator.initial_seed() == 4


@pytest.mark.cpu_platform
def test_a_generator_of_another_device_raises():
    with pytest.raises(RuntimeError, match="device type for generator but found 'cpu'"):
        torch.rand(2, device="xla", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="xla:0 but found one on xla:1"):
        torch.rand(2, device="xla:0", generator=torch.Generator("xla:1"))
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(2, generator=torch.Generator("xla"))
    with pytest.raises(RuntimeError, match="generator"):
        torch.randperm(2, generator=torch.Generator("xla"))


def test_a_state_saved_with_the_model_can_be_restored_after_moving_to_the_device():
    state = torch.xla.get_rng_state().to("xla")  # as torch.load(map_location="xla") leaves it
    expected = torch.rand(4, device="xla").cpu()
    torch.xla.set_rng_state(state)
    assert torch.equal(torch.rand(4, device="xla").cpu(), expected)


@pytest.mark.slow
def test_streams_depend_on_neither_cuts_nor_mode():
    source = """
        import torch, torch_pjrt
        torch.manual_seed(3)
        drawn = []
        for n in range(2, 7):
            drawn += [torch.rand(n, device="xla"), torch.nn.functional.dropout(torch.ones(n, 3, device="xla"))]
            drawn += [torch.empty(2, n, device="xla").t().normal_()]
            {}
        print([tensor.tolist() for tensor in drawn])
    """
    runs = [("pass", "compile"), ("pass", "eager"), ("torch_pjrt.sync()", "auto")]
    assert len({run_python(source.format(line), TORCH_PJRT_MODE=mode).stdout for line, mode in runs}) == 1


@pytest.mark.parametrize("arguments", [{"device_type": "xla"}, {"device_type": "xla", "devices": [0]}])
@pytest.mark.filterwarnings("ignore:.*reports that you have")
def test_fork_rng(arguments):
    with torch.random.fork_rng(**arguments):
        inside = torch.rand(8, device="xla")
    assert torch.equal(torch.rand(8, device="xla"), inside)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant):
    x = torch.ones(200, device="xla", requires_grad=True)
    y = checkpoint(lambda t: F.dropout(t * t, 0.3), x, use_reentrant=reentrant)
    y.sum().backward()
    assert 0 < (y == 0).sum() < 200
    assert torch.equal(x.grad, 2 * y)
