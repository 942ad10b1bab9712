"""Logging to MLflow, in a store on disk."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pandas as pd
import pytest
import support

from spark_uplift import InputError, UpliftTree, datasets, evaluate, log_to_mlflow


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "runs").as_uri())
    monkeypatch.chdir(tmp_path)
    return pytest.importorskip("mlflow")


def test_one_call_logs_parameters_metrics_the_report_and_the_model(spark, mlflow):
    rows = datasets.local("nie_wager", 2000, setup="B")
    model = UpliftTree(feature_cols=["x1", "x2"], max_depth=2).fit(spark.createDataFrame(rows))
    model.setParams(interval=0.8)
    result = evaluate(
        model.transform(spark.createDataFrame(datasets.local("nie_wager", 2000, setup="B", seed=1)))
    )
    info = log_to_mlflow(model, result)

    assert mlflow.active_run() is None
    run = mlflow.get_run(info.run_id)
    assert {"estimator": "tree", "max_depth": "2", "control": "0"}.items() <= run.data.params.items()
    logged = [run.data.metrics[name] for name in ("qini", "qini_lower", "beats_random", "training_rows")]
    assert logged == [result.qini, result.qini_interval[0], 1, 2000]
    assert mlflow.artifacts.load_text(f"{run.info.artifact_uri}/report.html") == result.to_html()
    pd.testing.assert_frame_equal(mlflow.pyfunc.load_model(info.model_uri).predict(rows), model.predict(rows))


def test_a_logged_model_predicts_with_neither_spark_nor_this_package_installed(mlflow, tmp_path):
    rows = support.mixed(2000)[["x1", "x2", "x3", "treatment", "outcome"]]
    model = support.tree(rows, max_depth=2, adjust=False)
    with mlflow.start_run() as run:
        info = log_to_mlflow(model, input_example=rows.iloc[:50, :3])
        assert mlflow.active_run().info.run_id == info.run_id == run.info.run_id
    assert info.signature.inputs.input_names() == ["x1", "x2", "x3"]
    folder = mlflow.artifacts.download_artifacts(info.model_uri, dst_path=str(tmp_path / "served"))
    assert "spark" not in Path(folder, "requirements.txt").read_text()

    rows.to_parquet("rows.parquet")
    script = f"""
import sys
sys.modules["pyspark"] = None
import mlflow.pyfunc, pandas
print(mlflow.pyfunc.load_model({folder!r}).predict(pandas.read_parquet("rows.parquet")).uplift.tolist())
assert sys.modules["spark_uplift"].__file__.startswith({folder!r})
"""
    # Without `site`, Python sees the dependencies but not this package's editable install.
    env = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib"), "PATH": ""}
    served = subprocess.run([sys.executable, "-S", "-c", script], env=env, capture_output=True, text=True)
    assert served.returncode == 0, served.stderr
    assert json.loads(served.stdout) == model.predict(rows).uplift.tolist()


def test_the_recommendation_is_logged(mlflow):
    model = UpliftTree(feature_cols=["x1", "x2"], max_depth=2).fit(datasets.local("athey_imbens", 2000))
    result = evaluate(model.transform(datasets.local("athey_imbens", 2000, seed=1)), cost=0.1)
    run = mlflow.get_run(log_to_mlflow(model, result, "tree").run_id).data
    assert (run.tags["tree.recommendation"], run.tags["tree.best_blanket"]) == ("target", result.best_blanket)
    logged = [run.metrics[f"tree.gain_over_blanket{end}"] for end in ("", "_lower", "_upper")]
    assert logged == [result.gain_over_blanket, *result.gain_interval]


def test_what_is_not_a_fitted_model_is_refused():
    with pytest.raises(InputError, match="fitted uplift model, not UpliftTree"):
        log_to_mlflow(UpliftTree(feature_cols=["x1"]))
