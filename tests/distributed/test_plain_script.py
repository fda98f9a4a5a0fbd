import pytest

SCRIPT = """
import argparse, os, torch, torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--device")
rank = int(os.environ["LOCAL_RANK"])
device = torch.device(parser.parse_args().device, rank)
assert device.type == torch.accelerator.current_accelerator().type
torch.accelerator.set_device_index(rank)
dist.init_process_group(dist.get_default_backend_for_device(device))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False).to(rank), device_ids=[rank])
torch.nn.init.ones_(model.module.weight)
model(torch.full((1, 1), 2.0, device=device) + torch.tensor(2 * rank).to(device)).sum().backward()
torch.optim.SGD(model.parameters(), lr=1).step()
os.write(1, f"{dist.get_backend()} {model.module.weight.device} {model.module.weight.item()}\\n".encode())
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_script_that_never_names_the_package_trains_under_torchrun(torchrun, tmp_path, monkeypatch):
    assert "pjrt" not in SCRIPT
    (tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.setenv("TORCH_PJRT_AUTOLOAD", "1")
    assert torchrun(tmp_path / "train.py", "--device", "xla").count("xla xla:0 -2.0\n") == 2
