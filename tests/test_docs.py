"""The docs' links and figures."""

import re

import draw_figures
import draw_street
import link_docs
import pytest
from support import ROOT, trained, write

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
    assert drawn == kept - {"result.png"}  # which takes the published weights


@pytest.mark.long
def test_the_readme_shows_what_detect_prints_for_its_drawing(cli):
    draw_street.street().save("street.png")
    printed = cli("detect", *trained("yolov4-tiny"), "street.png").stdout
    names = re.findall(r"(?m)^  ([a-z ]+) \d+%", printed)
    assert names == re.findall(r"(?m)^  ([a-z ]+) \d+%", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert len(names) > 2


def test_the_install_page_and_the_slim_file_follow_the_requirements():
    required = (ROOT / "setup.cfg").read_text().partition("install_requires =")[2].partition("\n\n")[0].split()
    slim = re.findall(r"(?m)^[^#\n].*", (ROOT / "requirements-slim.txt").read_text())
    assert {line.replace("-headless", "") for line in slim} < set(required)
    names = [line.partition(">=")[0] for line in required if not line.startswith(("torch", "opencv"))]
    assert f"pip install {' '.join(names)}\n" in (ROOT / "docs" / "install.md").read_text()


@every_page
def test_no_page_names_a_commit(page):
    assert not re.findall(r"(?<![\w#/-])(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{7}\b", page.read_text(encoding="utf-8"))
