"""The docs' examples run, and the reference is complete."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from spark_uplift.core.settings import BoostingSettings, ForestSettings, TreeSettings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_the_examples_run_and_find_the_effect(spark, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    names = {"spark": spark}
    # The JVM keeps the working directory that it started in.
    exec(code.replace('"model"', repr(str(tmp_path / "model"))), names)
    assert names["result"].beats_random
    assert (tmp_path / "report.html").exists()
    assert names["audience"].filter("action = '1'").count() > 0


def test_the_reference_has_every_parameter():
    text = (ROOT / "docs/reference.md").read_text()
    names = {
        spec.name
        for settings in (TreeSettings, ForestSettings, BoostingSettings)
        for spec in fields(settings)
    }
    assert [name for name in names if f"| `{name}` |" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[#)]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
