"""Every Python example in the README and the docs runs. A page's blocks form one script."""

import re
from pathlib import Path

import pytest

from tests.jobs import jobs, training_forker  # noqa: F401

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def script(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize("page", [page for page in PAGES if script(page)], ids=lambda p: p.name)
def test_the_examples_run_without_a_warning(page, jobs):  # noqa: F811
    job = jobs.alone(script(page)).succeeds()
    assert not re.search(r"evbus:|evbus \[(dropped|sink_failed)", job.err)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_name_headings_that_exist(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text())
    assert [
        (to, at) for to, at in links if at not in anchors(page.parent / (to or page.name))
    ] == []
