"""The docs' examples run, and the reference is complete."""

import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as F

from spark_uplift.settings import BoostingSettings, ForestSettings, TreeSettings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


def test_the_readme_s_example_finds_the_effect_and_spends_the_budget(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples("README.md"), names := {})
    assert names["result"].beats_random
    assert (tmp_path / "report.html").exists()
    assert (names["audience"].action == "1").sum() == 1000


def test_the_example_of_other_tables_finds_the_effect(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples("docs/tables.md"), names := {})
    assert names["result"].beats_random
    assert names["scored"]["arm_uplift"].struct["1"].to_list() == names["scored"]["uplift"].to_list()


def test_the_example_of_a_roll_out_finds_the_effect():
    random = np.random.default_rng(0)
    trial = pd.DataFrame(
        {"age": random.normal(size=4000), "region": "east", "day": random.integers(9, size=4000)}
    )
    trial["treatment"] = random.random(4000) < 0.1 + 0.07 * trial.day
    trial["outcome"] = random.normal(trial.day + trial.treatment)
    exec(examples("docs/real-experiments.md"), names := {"trial": trial})
    assert names["scored"].uplift.mean() == pytest.approx(1, abs=0.1)


def test_the_guide_s_examples_run_and_find_the_effect(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"spark": spark}
    # The JVM keeps the working directory that it started in.
    exec(examples("docs/guide.md").replace('"model"', repr(str(tmp_path / "model"))), names)
    assert names["result"].beats_random
    assert (tmp_path / "report.html").exists()
    assert names["audience"].filter("action = '1'").count() > 0


def test_the_topic_pages_examples_run_on_a_table_like_hillstrom_s(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trial = spark.range(0, 1500, 1, 2).selectExpr(
        "id AS customer_id",
        "id % 11 AS recency",
        "id % 97 * 1.5D AS history",
        "id % 2 AS mens",
        "int(id % 7 > 2) AS womens",
        "string(id % 5) AS zip_code",
        "string(id % 13) AS channel",
        "array('No E-Mail', 'Mens E-Mail', 'Womens E-Mail')[int(id % 3)] AS segment",
        "int(id % 3 = 2 AND id % 7 > 2 OR id % 17 = 0) AS visit",
    )
    names = {"trial": trial, "df": trial, "customers": trial, "feature_cols": trial.columns[1:7], "F": F}
    exec(examples("docs/evaluation.md").partition("grid =")[0], names)
    exec(examples("docs/explaining.md"), names)
    assert names["result"].beats_random and names["chosen"][0] == "womens"
    row = names["explained"].first()
    assert row.uplift_base + sum(row.contributions.values()) == pytest.approx(row.uplift)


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


def test_the_architecture_names_every_package_and_only_files_that_exist():
    named, package = (
        re.findall(r"`([\w/.]+)`", (ROOT / "docs/architecture.md").read_text()),
        ROOT / "spark_uplift",
    )
    assert {path.parent.name for path in package.glob("*/__init__.py")} <= set(named)
    paths = [name for name in named if "/" in name]
    assert [name for name in paths if not (package / name).exists() and not (ROOT / name).exists()] == []


@pytest.mark.parametrize("page", ["rules", "comparing", "experiments"])
def test_a_self_contained_page_s_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples(f"docs/{page}.md"), names := {})
    assert len(names) > 3
