"""The manual's code blocks run, those of each release still do, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
from support import ON_CPU_PLATFORM, run_python

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks_of(page):
    blocks = re.findall(r"(<!-- not run: [^\n]+ -->\n)?```python\n(.*?)```", page.read_text(), re.DOTALL)
    return [code for excuse, code in blocks if not excuse]


def is_still_in_the_manual(released):
    return released.name in PAGES and set(blocks_of(released)) <= set(blocks_of(PAGES[released.name]))


RELEASED = [page for page in sorted(ROOT.glob("tests/stored/*/manual/*.md")) if not is_still_in_the_manual(page)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in [*PAGES.values(), *RELEASED] if blocks_of(page)], ids=lambda p: str(p.relative_to(ROOT))
)
def test_code_blocks_run(page, tmp_path):
    if page.name == "distributed.md" and not ON_CPU_PLATFORM:
        pytest.skip("it needs four devices")
    (tmp_path / "page.py").write_text("\n".join(blocks_of(page)))
    source = f"import os, runpy; os.chdir({str(tmp_path)!r}); runpy.run_path('page.py', run_name='__main__')"
    assert run_python(source, TORCH_PJRT_MODE=None, no_proxy="127.0.0.1").returncode == 0


def without_code(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", without_code(target), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    links = re.findall(r"\]\((?!https?:)([^)]+)", re.sub(r"`[^`]*`", "", without_code(PAGES[name])))
    assert [link for link in links if not leads_somewhere(PAGES[name], link)] == []
