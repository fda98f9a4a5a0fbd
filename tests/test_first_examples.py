import re
from pathlib import Path

import pytest
from support import run_python

EXAMPLES = Path(__file__).parents[1] / "examples"


def output_of(name, *arguments):
    source = (
        f"import runpy, sys; sys.argv[1:] = {arguments!r}; runpy.run_path({str(EXAMPLES / name)!r}, None, '__main__')"
    )
    return run_python(source, TORCH_PJRT_MODE=None).stdout


@pytest.mark.slow
def test_demo():
    output = output_of("demo.py", "--steps", "8")
    training, generating = (tuple(map(int, row)) for row in re.findall(r"(\d+) lengths took (\d+) compiles", output))
    assert training[0] >= 6 and training[1] <= 2
    # Two exact programs, three or four buckets by the processor, and the texts' moves between those.
    assert generating[0] == 64 and generating[1] <= 9
    assert (output.count("sample: "), output.count("to the CPU: 0")) == (3, 2)


@pytest.mark.slow
@pytest.mark.pretrained
def test_chat():
    output = output_of("chat.py", "--prompts", "3", "--tokens", "6")
    first, later = map(int, re.findall(r"(\d+) compiles", output))
    assert "The sky is blue" in output and first <= 30 and later == 0


@pytest.mark.slow
@pytest.mark.pretrained
def test_pretrained():
    output = output_of("pretrained.py")
    assert all(text in output for text in ("POSITIVE: A warm", "NEGATIVE: Two hours", "fallbacks={}"))


@pytest.mark.slow
def test_serve(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    served, direct = re.findall(r": (\[5, 6, 7, .*\])", output_of("serve.py"))
    assert served == direct
