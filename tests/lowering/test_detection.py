"""What detectors need: torchvision's ops, and a `randperm` that can be padded."""

import importlib.util
import os
import runpy
from pathlib import Path
from types import ModuleType

import forced_padding
import pytest
import torch
import wrapt
from support import assert_matches_cpu, forget_programs, run_python

import torch_pjrt

STAND_INS = Path(__file__).parent / "stand_ins"
vision = torch.ops.torchvision


@pytest.fixture(scope="session", autouse=True)
def torchvision():
    """The real one, if it is installed. The stand-in stays out of `sys.modules`, where other libraries would see it."""
    torch.ones(1, device="xla")
    if importlib.util.find_spec("torchvision"):
        return importlib.import_module("torchvision")
    names = runpy.run_path(str(STAND_INS / "torchvision.py"))
    wrapt.notify_module_loaded(ModuleType("torchvision"))
    return names


def boxes(count):
    corners = torch.rand(count, 2) * 24 - 4
    return torch.cat([corners, corners + torch.rand(count, 2) * 12], 1)


def regions(count):
    return torch.cat([torch.randint(2, (count, 1)), boxes(count)], 1)


def assert_aligns(x, rois, ratio, aligned):
    def pooled(x):
        return vision.roi_align(x, rois.to(x.device), 0.5, 3, 2, ratio, aligned)

    assert_matches_cpu(pooled, x, grad=True, rtol=1e-4, atol=1e-4)


ODD_REGIONS = torch.tensor([[0, -300, -100, 50, 900], [1, 4, 4, 4, 4], [1, 0, 0, 12, 24], [0, 9, 9, 3, 3.0]])


@pytest.mark.parametrize(("ratio", "aligned"), [(2, False), (-1, True)])
def test_roi_align_and_its_gradient(ratio, aligned):
    """One region is far larger than the image, one is a point, one has whole bins and one is upside down."""
    assert_aligns(torch.randn(2, 3, 10, 12), torch.cat([regions(5), ODD_REGIONS]), ratio, aligned)


def test_roi_align_of_no_regions():
    assert_aligns(torch.randn(2, 3, 4, 4), regions(0), 2, False)


def test_roi_align_ends_for_a_boundless_region_and_reports_a_bad_image():
    def pooled(*region):
        x, rois = torch.ones(2, 1, 4, 4).to("xla"), torch.tensor([region]).to("xla")
        return vision.roi_align(x, rois, 1.0, 1, 1, -1, False).item()

    with pytest.raises(IndexError, match="index 2 is out of bounds for size 2"):
        pooled(2.0, 0, 0, 1, 1)
    assert pooled(0.0, 0, 0, 1e9, 1e9) == pytest.approx(16e-18, rel=1e-4, abs=0)


@pytest.mark.parametrize("count", [0, 1, 300])
def test_nms_with_ties_in_scores_and_at_the_threshold(count):
    found, scores = boxes(count).round(), torch.rand(count).mul(50).round()
    assert_matches_cpu(lambda *given: [vision.nms(*given, each) for each in (0.1, 0.5, 0.7)], found, scores)


def test_a_box_that_is_struck_out_strikes_no_other():
    chain = torch.arange(300.0)[:, None] * torch.tensor([1, 0, 1, 0]) + torch.tensor([0, 0, 2, 1])
    assert vision.nms(chain.to("xla"), -chain[:, 0].to("xla"), 0.3).tolist() == list(range(0, 300, 2))


def test_nms_of_bad_operands():
    found = boxes(3).to("xla")
    with pytest.raises(RuntimeError, match="boxes should have 4 elements"):
        vision.nms(found[:, :3], found[:, 0], 0.5)
    with pytest.raises(RuntimeError, match="same device"):
        vision.nms(found, found[:, 0].cpu(), 0.5)


def test_under_autocast_they_run_in_float32():
    x, rois = torch.randn(2, 3, 10, 12).bfloat16(), regions(4)
    with torch.autocast("xla", torch.bfloat16):
        pooled = vision.roi_align(x.to("xla"), rois.to("xla"), 0.5, 3, 2, 2, False)
    torch.testing.assert_close(pooled.cpu(), vision.roi_align(x.float(), rois, 0.5, 3, 2, 2, False).bfloat16())


@pytest.mark.slow
def test_what_the_padding_holds_does_not_matter(monkeypatch):
    forced_padding.install(monkeypatch.setattr)
    assert_aligns(torch.randn(2, 4, 10, 12), torch.cat([regions(5), ODD_REGIONS]), -1, True)
    assert_matches_cpu(lambda *given: vision.nms(*given, 0.3), boxes(270), torch.rand(270))
    assert torch_pjrt.metrics().padded_runs == torch_pjrt.metrics().executions


@pytest.mark.slow
def test_a_step_with_changing_counts_of_boxes_compiles_nothing():
    x = torch.randn(2, 3, 10, 12).to("xla").requires_grad_()
    for step, count in enumerate([90, 70, 81, 64, 77, 86, 73, 68, 83, 75]):
        if step == 6:
            torch_pjrt.reset_metrics()
        rois = regions(count).to("xla")
        kept = vision.nms(rois[:, 1:], torch.rand(count).to("xla"), 0.3)
        sampled = rois[kept[torch.randperm(len(kept), device="xla")]]
        torch.autograd.grad(vision.roi_align(x, sampled, 0.5, 3, 2, 2, False).square().sum(), x)[0].cpu()
    assert (torch_pjrt.metrics().compiles, torch_pjrt.metrics().fallbacks) == (0, {})


@pytest.mark.slow
def test_torchvision_may_be_imported_first():
    source = """
        import torch, torchvision, torch_pjrt
        x, rois = torch.ones(1, 1, 4, 4, device="xla").half(), torch.tensor([[0.0, 0, 0, 2, 2]]).to("xla")
        with torch.autocast("xla", torch.float16):
            assert torch.ops.torchvision.roi_align(x, rois, 1.0, 1, 1, 2, False).item() == 1
        assert not torch_pjrt.metrics().fallbacks
    """
    run_python(source, PYTHONPATH=os.pathsep.join([str(STAND_INS), os.environ.get("PYTHONPATH", "")]))


def test_a_padded_randperm_draws_what_the_exact_one_does(monkeypatch):
    """The sizes lie on both sides of the first at which it sorts twice."""

    def draw():
        torch.manual_seed(0)
        return [torch.randperm(n, device="xla").tolist() for n in (1625, 1626)]

    exact = draw()
    assert [sorted(each) for each in exact] == [list(range(1625)), list(range(1626))]
    assert [each[:3] for each in exact] == [[795, 424, 598], [1513, 80, 263]]  # as in every release
    forced_padding.install(monkeypatch.setattr)
    forget_programs()
    torch_pjrt.reset_metrics()
    assert draw() == exact and torch_pjrt.metrics().padded_runs == 2
