"""Import, fork and exit."""

import pytest
from support import run_python


def test_import_is_light_and_leaves_other_code_alone():
    run_python("""
        import sys, torch
        state = torch.get_rng_state()
        import torch_pjrt
        assert not {"jax", "torch._dynamo"} & sys.modules.keys()
        import jax
        settings = dict(jax.config.values)
        assert (torch.rand(2, dtype=torch.float64, device="xla") < 1).all()
        assert torch.equal(torch.get_rng_state(), state)
        assert {name: jax.config.values[name] for name in settings} == settings
        assert jax.numpy.ones(1).dtype == "float32"
        assert torch.accelerator.is_available() == torch.cuda.is_available()
    """)


@pytest.mark.slow
def test_import_after_a_backward_pass_on_the_cpu():
    run_python("""
        import torch
        torch.ones(1, requires_grad=True).exp().backward()
        import torch_pjrt
        x = torch.ones(1, device="xla", requires_grad=True)
        (x * 3).backward()
        assert x.grad.item() == 3
    """)


@pytest.mark.slow
def test_a_forked_child_raises_and_exit_is_clean_with_work_pending():
    done = run_python("""
        import os, warnings, torch, torch_pjrt
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # Python 3.12's, of any fork
        x = torch.ones(300, 300, device="xla")
        x.cpu()
        if os.fork() == 0:
            for use in (x.cpu, x.exp, torch_pjrt.sync, lambda: torch.ones(1, device="xla")):
                try:
                    use()
                except RuntimeError as error:
                    print("spawn" in str(error), flush=True)
            os._exit(0)
        os.wait()
        running = x @ x
        torch_pjrt.sync()
        pending = running @ x
    """)
    assert (done.stdout.split(), done.stderr) == (["True"] * 4, "")


@pytest.mark.slow
def test_exit_is_clean_during_a_compile():
    done = run_python(
        """
        import signal, threading, torch, torch_pjrt
        x = torch.ones(64, 64, device="xla")
        for n in range(1, 64):
            x = x.roll(n, 0).softmax(1)

        def interrupt_the_compile(*_):
            if any(thread.name == "torch_pjrt compile" for thread in threading.enumerate()):
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise SystemExit(3)

        signal.signal(signal.SIGALRM, interrupt_the_compile)
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        x.cpu()
        """,
        check=False,
    )
    assert (done.returncode, done.stderr) == (3, "")


@pytest.mark.slow
def test_bad_settings_are_named():
    assert "TORCH_PJRT_MODE must be" in run_python("import torch_pjrt", check=False, TORCH_PJRT_MODE="fast").stderr
    done = run_python("import torch, torch_pjrt; torch.ones(1, device='xla')", check=False, JAX_PLATFORMS="nothing")
    assert "found no PJRT device" in done.stderr
