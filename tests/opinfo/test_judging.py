"""The sweep's own checks can fail."""

import pytest
import torch
import torch.nn.functional as F
from opinfo import agreement, distributions, journal, spectra, suite

DIFFERS = "AssertionError: Tensor-likes are not close!"


@pytest.mark.parametrize(
    ("name", "verdict", "detail", "is_surprising"),
    [
        ("add", "native", "", False),
        ("add", "failed", DIFFERS, True),
        ("add", "fallback", "aten::copy_", True),
        ("special.bessel_j0", "failed", DIFFERS, False),
        ("special.bessel_j0", "failed", "KeyError: 0", True),
        ("special.bessel_j0", "crashed", DIFFERS, True),
        ("special.bessel_j0", "native", "", True),
        ("chalf", "fallback", "aten::copy_", False),
        ("chalf", "fallback", "aten::add aten::copy_", True),
        ("chalf", "native", "", True),
    ],
)
def test_only_the_listed_outcome_is_expected(name, verdict, detail, is_surprising):
    assert suite.Result(name, "values", "float64", verdict, detail).is_surprising == is_surprising


def test_the_journal_gives_each_jobs_last_result_with_the_same_settings(tmp_path):
    path, small, large = tmp_path / "results", suite.Selection(), suite.Selection(as_if_large=True)
    failed, passed = (suite.Result("add", "values", "float32", verdict) for verdict in ("failed", "native"))
    for selection, result in [(small, failed), (small, passed), (large, failed)]:
        journal.append(path, selection, result)
    assert journal.read(path, suite.Selection(match="add")) == [passed]
    assert journal.read(path, large) == [failed]


def dropped(p=0.5):
    return F.dropout(torch.ones(256, 64), p)


def dropped_with_gradient():
    return [dropped()] * 2


DISTRIBUTIONS = {  # the right draws, and wrong ones
    "shifted": (lambda: [torch.randn(256, 64)], lambda: [torch.randn(256, 64) + 0.1]),
    "wider": (lambda: [torch.randn(256, 64)], lambda: [torch.randn(256, 64) * 1.1]),
    "another shape": (lambda: [torch.randn(256, 64)], lambda: [(torch.rand(256, 64) - 0.5) * 12**0.5]),
    "the same each time": (lambda: [torch.rand(256, 64)], lambda: [torch.rand(64).expand(256, 64)]),
    "the same everywhere": (lambda: [torch.rand(256, 64)], lambda: [torch.rand(256, 1).expand(256, 64)]),
    "another rate": (lambda: [dropped()], lambda: [dropped(0.55).sign() * 2]),
    "opposite shifts": (
        lambda: [torch.randn(256, 512)],
        lambda: [torch.randn(256, 512) + torch.tensor([0.1, -0.1] * 256)],
    ),
    "another scale": (lambda: [dropped()], lambda: [dropped() * 1.001]),
    "another mask for the gradient": (dropped_with_gradient, lambda: [dropped(), dropped()]),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_wrong_distribution_is_told_from_the_right_one(name):
    right, wrong = DISTRIBUTIONS[name]
    distributions.assert_same([draws * (1 + 1e-7) for draws in right()], right(), [1e-4] * 2)
    with pytest.raises(AssertionError, match="the distributions differ"):
        distributions.assert_same(wrong(), right(), [1e-4] * 2)


def test_an_svd_may_differ_in_phase_and_nothing_else():
    def compare(*factors):
        for pair in zip(spectra.invariants("svd", factors), spectra.invariants("svd", (u, s, v))):
            agreement.assert_same_values(*pair, None)

    u, s, v = torch.randn(5, 3, dtype=torch.complex64).svd(some=False)
    compare(u * 1j, s, v * 1j)
    order = [1, 0, 2]
    for wrong in [
        (-u, s, v),
        (u, s, v.conj()),
        (u[:, [*order, 3, 4]], s[order], v[:, order]),
        (u[:, [0, 1, 2, 3, 3]], s, v),
    ]:
        with pytest.raises(AssertionError):
            compare(*wrong)


def test_strides_must_agree_where_they_mean_something():
    images = torch.ones(2, 3, 4, 5)
    agreement.assert_same_form(torch.ones(3, 1), torch.ones(1, 3).T, with_strides=True)
    with pytest.raises(AssertionError, match="strides"):
        agreement.assert_same_form(images, images.to(memory_format=torch.channels_last), with_strides=True)


def test_one_elements_large_error_does_not_excuse_anothers():
    def on_cpu(change):
        x = (change or torch.clone)(torch.tensor([1e7, 1.0]))
        return (x + 0.4) - x

    agreement.assert_same_values(torch.tensor([0.4, 0.4]), on_cpu(None), on_cpu)
    with pytest.raises(AssertionError):
        agreement.assert_same_values(torch.tensor([0.4, 0.5]), on_cpu(None), on_cpu)
