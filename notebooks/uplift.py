# Databricks notebook source
# MAGIC %md
# MAGIC # From an experiment to an audience
# MAGIC Reads a table of a randomized campaign, finds the segments that respond, checks them on held-out
# MAGIC rows, and writes a table of whom to treat within a budget.
# MAGIC
# MAGIC Add the spark-uplift wheel to the cluster's libraries or the notebook's environment, and fill in the
# MAGIC widgets. With `experiment_table` empty, it runs on a simulated campaign.

# COMMAND ----------

import os

from spark_uplift import UpliftTree, allocate, check_experiment, datasets, evaluate, train_test_split

DEFAULTS = {
    "experiment_table": "",
    "customers_table": "",  # Whom to choose from. Empty: the experiment's own rows.
    "audience_table": "uplift_audience",  # Replaced on each run.
    "folder": "",  # For the model and the report, such as /Volumes/main/crm/uplift. Empty: neither is kept.
    "scratch_folder": "",  # A folder in a volume, for compute that cannot cache.
    "feature_cols": "x1,x2,x3,x4,x5,x6",
    "treatment_col": "treatment",
    "outcome_col": "outcome",
    "control": "0",
    "id_col": "id",
    "value": "1.0",  # Of one unit of the outcome.
    "cost": "0.5",  # Of treating one customer.
    "budget": "5000",
}
for name, default in DEFAULTS.items():
    dbutils.widgets.text(name, default)
given = {name: dbutils.widgets.get(name).strip() for name in DEFAULTS}

roles = {name: given[name] for name in ("treatment_col", "outcome_col", "control", "id_col")}
roles["feature_cols"] = [name.strip() for name in given["feature_cols"].split(",")]
prices = {name: float(given[name]) for name in ("value", "cost")}
folder = given["folder"].rstrip("/")
if given["scratch_folder"]:
    os.environ["SPARKML_TEMP_DFS_PATH"] = given["scratch_folder"]

# COMMAND ----------

# MAGIC %md
# MAGIC ## Is the experiment sound?
# MAGIC Arm sizes, the average effect, and whether any feature predicts the arm.

# COMMAND ----------

if given["experiment_table"]:
    experiment = spark.table(given["experiment_table"])
else:
    experiment = datasets.nie_wager(spark, 100_000, setup="B")

displayHTML(check_experiment(experiment, **roles)._repr_html_())

# COMMAND ----------

# MAGIC %md
# MAGIC ## Who responds?
# MAGIC Each leaf is a segment. Its effect comes from rows that had no say in the splits.

# COMMAND ----------

train, test = train_test_split(experiment, test_fraction=0.3, id_col=given["id_col"])
model = UpliftTree(max_depth=4, **roles).fit(train)

displayHTML(model._repr_html_())
display(model.segments())

# COMMAND ----------

# MAGIC %md
# MAGIC ## Does it hold on rows that the tree has not seen?

# COMMAND ----------

result = evaluate(model.transform(test), **prices)
displayHTML(result.to_html(f"{folder}/report.html" if folder else None))

# COMMAND ----------

# MAGIC %md
# MAGIC ## Whom to treat
# MAGIC `action` is the arm to give each customer, and the control for those best left alone. Unless the tree beats
# MAGIC chance and treating clearly pays, the run stops here, and the last model and audience stay.

# COMMAND ----------

if not result.beats_random or result.recommendation not in ("target", "treat_all"):
    raise RuntimeError(f"No audience was written. {result.verdict}")

if folder:
    model.write().overwrite().save(f"{folder}/model")

customers = spark.table(given["customers_table"]) if given["customers_table"] else experiment
audience = allocate(
    model.transform(customers), budget=float(given["budget"]), id_col=given["id_col"], **prices
)
audience.select(given["id_col"], "action", "uplift", "leaf").write.saveAsTable(
    given["audience_table"], mode="overwrite", overwriteSchema=True
)
display(spark.table(given["audience_table"]).groupBy("action").count())
