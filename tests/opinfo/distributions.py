"""Tests whether the device's draws and the CPU's come from one distribution.

The elements of a result may differ in distribution and depend on each other, but whole draws are independent. So
each element is ranked among all draws of that element, each draw is summed up in a few statistics of its ranks, and
the two sides' means are compared. The seeds are fixed, and for other seeds a statistic would exceed the limit by
chance about once in 10^8.
"""

import itertools

import torch

MOST_STANDARD_ERRORS = 6
QUANTILES = [0.01, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 0.99]


def _is_integer(x, low, high):
    return (x == x.round()) & (x >= low) & (x < high)


def _are_categories(x, weights, _count, replacement=False, **_):
    is_new = x.sort().values.diff() > 0
    return _is_integer(x, 0, weights.shape[-1]).all() & (replacement or is_new.all())


def _is_between_bounds(x, *arguments, **_):
    bounds = [argument for argument in arguments if isinstance(argument, int)]
    return _is_integer(x, *[0, *bounds][-2:])


# A draw that is rarely out of bounds hardly changes the distribution. These take the draws and the call's arguments.
SUPPORTS = {
    "bernoulli": lambda x, *_, **__: _is_integer(x, 0, 2),
    "exponential": lambda x, *_, **__: x > 0,
    "geometric": lambda x, *_, **__: _is_integer(x, 1, torch.inf),
    "log_normal": lambda x, *_, **__: x > 0,
    "multinomial": _are_categories,
    "rand_like": lambda x, *_, **__: (x >= 0) & (x < 1),
    "randint": _is_between_bounds,
    "randint_like": _is_between_bounds,
    "uniform": lambda x, _, low, high: (x >= low) & (x < high),
}


def _real(draws):
    return (torch.view_as_real(draws) if draws.is_complex() else draws).double()


def assert_in_support(name, sample, draws):
    if name in SUPPORTS:
        holds = SUPPORTS[name](_real(draws), sample.input, *sample.args, **sample.kwargs)
        assert holds.all(), "a draw is outside the distribution's support"


def _ranks(draws, tolerance):
    """Spread evenly over (0, 1). Noise of the tolerance's size breaks ties, and hides differences in rounding."""
    draws = draws.reshape(len(draws), -1).nan_to_num(2e100, 1e100, -1e100)
    noise = torch.randn(draws.shape, dtype=draws.dtype, generator=torch.Generator().manual_seed(0))
    blurred = draws + noise * max(tolerance, 1e-9) * (1 + draws.abs())
    return (blurred.argsort(0).argsort(0) + 0.5) / len(draws)


def _statistics(ranks):
    centered = ranks - 0.5
    yield "an element's level", centered
    yield "an element's spread", centered.abs()
    yield "the level", centered.mean(1)
    yield "the spread", centered.abs().mean(1)
    yield "the correlation of all elements", centered.mean(1).abs()
    yield "the correlation of neighbours", (centered * centered.roll(1, 1)).mean(1)
    yield "the elements' levels", _along_the_difference(centered)
    for quantile in QUANTILES:
        yield f"the share below the {quantile} quantile", (ranks < quantile).float().mean(1)


def _along_the_difference(ranks):
    """Elements may be off in opposite directions. Half of the draws find these, and the other half are scored."""
    ours, theirs = ranks[::2].chunk(2)
    return ranks[1::2] @ (ours.mean(0) - theirs.mean(0))


def assert_same(found, wanted, tolerances):
    """Each side has a tensor for each result of the call, with the same even number of draws along dimension 0."""
    ranks = []
    for ours, theirs, tolerance in zip(map(_real, found), map(_real, wanted), tolerances):
        assert ours.isfinite().all() or not theirs.isfinite().all(), "a draw is not finite"
        if ours.numel():
            ranks.append(_ranks(torch.cat([ours, theirs]), tolerance))
    statistics = [statistic for each in ranks for statistic in _statistics(each)]
    for first, second in itertools.combinations(ranks, 2):
        if first.shape == second.shape:  # such as dropout's result and its gradient, which share a mask
            statistics.append(("the correlation of two results", (first - 0.5) * (second - 0.5)))
    for name, values in statistics:
        ours, theirs = values.chunk(2)
        standard_error = values.std(0) * (2 / len(ours)) ** 0.5 + 1e-6
        distance = ((ours.mean(0) - theirs.mean(0)).abs() / standard_error).max()
        assert distance < MOST_STANDARD_ERRORS, f"the distributions differ in {name}, by {distance:.1f} standard errors"
