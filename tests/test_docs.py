"""The docs' links and figures."""

import re

import draw_figures
import link_docs
import pytest
from support import ROOT, write

every_page = pytest.mark.parametrize("page", link_docs.pages(), ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """The fragments that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


@every_page
def test_links_to_code_are_current(page):
    assert page.read_text(encoding="utf-8") == link_docs.refreshed(page), "run scripts/link_docs.py"


@every_page
def test_relative_links_resolve(page):
    for path, fragment in re.findall(r"\]\(([^()#:\s]*)(?:#([^()\s]*))?\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if fragment and target.suffix == ".md":
            assert fragment in anchors(target), f"{path}#{fragment}"


def test_a_link_follows_its_method(tmp_path):
    write(tmp_path / "code.py", "def area(): ...\nclass Box:\n    @property\n    def area(self): ...\n")
    page = write(tmp_path / "page.md", "[`Box.area`](code.py#L9) and [`area`](code.py#L9)")
    assert link_docs.refreshed(page) == "[`Box.area`](code.py#L4) and [`area`](code.py#L1)"
    with pytest.raises(LookupError, match="does not define volume"):
        link_docs.refreshed(write(page, "[`volume`](code.py#L1)"))


def test_the_figures_can_be_drawn(tmp_path):
    draw_figures.main([str(tmp_path / "figures")])
    drawn, kept = ({path.name for path in (root / "figures").glob("*.png")} for root in (tmp_path, ROOT / "docs"))
    assert drawn == kept


def test_the_install_line_that_spares_opencv_has_every_other_requirement():
    required = (ROOT / "setup.cfg").read_text().partition("install_requires =")[2].partition("\n\n")[0]
    names = [name for name in re.findall(r"([\w-]+)>=", required) if name not in ("torch", "opencv-python")]
    assert f"pip install {' '.join(names)}\n" in (ROOT / "README.md").read_text()
