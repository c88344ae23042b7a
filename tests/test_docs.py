import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from tests.marks import slow

ROOT = Path(__file__).parents[1]
PAGES = {
    page: page.read_text() for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
BLOCKS = {page: re.findall(r"```python\n(.*?)```", text, re.DOTALL) for page, text in PAGES.items()}
# These need an exported model, so tests/pretrained/test_onnx.py runs them.
DEPLOYED = [block for blocks in BLOCKS.values() for block in blocks if "onnxruntime" in block]
SCRIPTS = {
    page.relative_to(ROOT).as_posix(): script
    for page, blocks in BLOCKS.items()
    if (script := "\n".join(block for block in blocks if block not in DEPLOYED))
}
QUICK = "README.md", "docs/pretrained.md", "docs/tutorials/own_photographs.md"


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in SCRIPTS])
def test_a_pages_code_runs_and_its_assertions_hold(name, tmp_path, monkeypatch):
    if "tutorials" in name:
        monkeypatch.chdir(tmp_path)
    assert "assert " in SCRIPTS[name]
    exec(SCRIPTS[name], {"__name__": __name__})
    plt.close("all")
    for picture in tmp_path.glob("*.png"):
        assert (ROOT / name).with_name(picture.name).exists()


def test_links_lead_to_files():
    links = [
        page.parent / target
        for page, text in PAGES.items()
        for target in re.findall(r"\]\((?!http)([\w./-]+)[#)]", text)
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
