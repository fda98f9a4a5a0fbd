import pytest
import torch
import torch.nn.functional as F
from support import load_example

import torch_pjrt


def test_multiply_add():
    report = load_example("multiply_add").main()
    assert "test_autograd_registration" in report and set(report.values()) == {"SUCCESS"}


@pytest.mark.slow
@pytest.mark.pretrained
def test_pallas_attention():
    (before, pallas, after), has_kernel = zip(*load_example("pallas_attention").main().values())
    assert has_kernel == (False, True, False)
    torch.testing.assert_close(pallas, before, rtol=1e-4, atol=1e-4)
    assert torch.equal(after, before)
    assert torch_pjrt.metrics().fallbacks == {}


def test_train_from_jax():
    example = load_example("train_from_jax")
    trained, losses = example.main()
    model, points, labels = example.make_task()
    optimizer, wanted = torch.optim.Adam(model.parameters(), example.LEARNING_RATE), []
    for _ in range(example.STEPS):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(points), labels)
        loss.backward()
        optimizer.step()
        wanted.append(loss.item())
    assert losses == pytest.approx(wanted, rel=1e-3) and losses[-1] < losses[0] / 2
    torch.testing.assert_close(trained(points.to("xla")).cpu(), model(points), rtol=1e-2, atol=1e-2)
