"""The manual's code blocks run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
from support import ON_CPU_PLATFORM, run_python

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def code_of(page):
    blocks = re.findall(r"(<!-- not run: [^\n]+ -->\n)?```python\n(.*?)```", page.read_text(), re.DOTALL)
    return "\n".join(code for excuse, code in blocks if not excuse)


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if code_of(page)])
def test_code_blocks_run(name, tmp_path):
    if name == "distributed.md" and not ON_CPU_PLATFORM:
        pytest.skip("it needs four devices")
    script = tmp_path / "page.py"
    script.write_text(code_of(PAGES[name]))
    source = f"import os, runpy; os.chdir({str(tmp_path)!r}); runpy.run_path('page.py', run_name='__main__')"
    assert run_python(source, TORCH_PJRT_MODE=None).returncode == 0


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    prose = re.sub(r"```.*?```|`[^`]*`", "", PAGES[name].read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []
