from pathlib import Path

import pytest
from support import run_python

EXAMPLES = Path(__file__).parents[1] / "examples"


def output_of(name, *arguments):
    source = (
        f"import runpy, sys; sys.argv[1:] = {arguments!r}; runpy.run_path({str(EXAMPLES / name)!r}, None, '__main__')"
    )
    return run_python(source, TORCH_PJRT_MODE=None).stdout


def test_demo():
    output = output_of("demo.py", "--steps", "6")
    assert all(text in output for text in ("sample: ", "step time: ", "in 6 steps: 1 ", "to the CPU: 0"))


@pytest.mark.pretrained
def test_pretrained():
    output = output_of("pretrained.py")
    assert all(text in output for text in ("POSITIVE: A warm", "NEGATIVE: Two hours", "fallbacks={}"))
