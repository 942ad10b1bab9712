"""The Databricks notebook, run cell by cell with the parameters of the job definition."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

import spark_uplift

ROOT = Path(__file__).resolve().parents[2]
(TASK,) = json.loads((ROOT / "conf/databricks-job.json").read_text())["tasks"]


def run_notebook(spark, parameters):
    """Returns the pages that it showed."""
    defaults, pages = {}, []
    widgets = SimpleNamespace(text=defaults.__setitem__, get=lambda name: (defaults | parameters)[name])
    scope = {"spark": spark, "dbutils": SimpleNamespace(widgets=widgets), "displayHTML": pages.append}
    scope["display"] = lambda table: table.head(1000)
    header, source = (ROOT / "notebooks/uplift.py").read_text().split("\n", 1)
    assert header == "# Databricks notebook source"
    for cell in source.split("\n# COMMAND ----------\n"):
        exec(cell, scope)
    assert set(parameters) <= set(defaults)
    return pages


@pytest.fixture
def job(spark, tmp_path):
    """The job's parameters, on local tables. The email works on recent customers only."""
    people = spark.range(6000).selectExpr(
        "id AS customer_id",
        "pmod(hash(id, 1), 12) AS recency",
        "pmod(hash(id, 2), 900) / 3 AS history",
        "if(pmod(hash(id, 3), 2) = 0, 'web', 'phone') AS channel",
    )
    people.write.saveAsTable("customers")
    people.selectExpr("*", "if(customer_id % 2 = 0, 'No E-Mail', 'E-Mail') AS segment").selectExpr(
        "*", "int(pmod(hash(customer_id, 4), 10) < if(segment = 'E-Mail' AND recency < 4, 6, 1)) AS visit"
    ).write.saveAsTable("email_test")
    parameters = TASK["notebook_task"]["base_parameters"]
    tables = {
        key: name.removeprefix("main.crm.") for key, name in parameters.items() if key.endswith("_table")
    }
    yield parameters | tables | {"folder": str(tmp_path), "budget": "100"}
    for table in tables.values():
        spark.sql(f"DROP TABLE IF EXISTS {table}")


def test_the_job_goes_from_a_table_to_a_tree_a_report_and_an_audience(spark, job, tmp_path):
    pages = run_notebook(spark, job)
    assert (tmp_path / "report.html").read_text(encoding="utf-8") == pages[-1]
    assert spark_uplift.load(tmp_path / "model").feature_importances.index[0] == "recency"
    audience = spark.table("email_audience").join(spark.table("customers"), "customer_id").toPandas()
    treated = audience[audience.action == "E-Mail"]
    assert (len(audience), len(treated)) == (6000, 1000)
    assert treated.recency.max() < 4

    with pytest.raises(RuntimeError, match="No audience was written"):
        run_notebook(spark, job | {"feature_cols": "channel"})
    assert spark.table("email_audience").filter("action = 'E-Mail'").count() == 1000
    assert "recency" in spark_uplift.load(tmp_path / "model").column_kinds


def test_with_no_widget_filled_in_it_runs_on_a_simulation(spark):
    run_notebook(spark, {})
    assert spark.table("uplift_audience").filter("action = '1'").count() == 10_000
    spark.sql("DROP TABLE uplift_audience")


def test_the_job_names_this_version_of_the_wheel():
    assert f"/spark_uplift-{spark_uplift.__version__}-py3" in TASK["libraries"][0]["whl"]
