"""Awkward and faulty tables, through every command that reads one."""

import numpy as np
import pandas as pd
import pytest

import spark_uplift
from spark_uplift.cli.main import main

SCRIPT, FEATURES = "<script>O'Brien\\", ["a.b `c`", "Größe", "epoch ms", "rare"]
ROLES = ["--treatment-col", "ARM", "--outcome-col", "y", "--control", "none"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tree, and its experiment: the treatment helps the level SCRIPT, and rows after one millisecond."""
    folder, random, n = tmp_path_factory.mktemp("pitfalls"), np.random.default_rng(0), 3000
    level = np.where(
        random.random(n) < 0.4, SCRIPT, random.integers(0, 10_000, n).astype(str).astype(object) + "x"
    )
    late, arm = random.integers(0, 2, n), random.choice(["none", "<b>mail"], n)
    features = [level, random.choice([np.nan, np.inf, -np.inf, 1.5], n), 1_700_000_000_000 + late]
    rows = pd.DataFrame(
        dict(zip(FEATURES, [*features, (random.random(n) < 0.02) * random.random(n)], strict=True))
    )
    effect = 2.0 * (level == SCRIPT) + late
    rows = rows.assign(
        arm=arm, y=1e9 + (arm != "none") * effect + random.normal(0, 0.1, n), **{"is.truth": effect}
    )
    rows.to_csv(folder / "rows.csv", index=False)
    rows.to_parquet(folder / "rows.parquet")
    words = ["--input", f"{folder}/rows.csv", "--output", f"{folder}/model", "--estimator", "tree", *ROLES]
    assert main(["train", *words, "--feature-cols", ",".join(FEATURES), "--engine", "local"]) == 0
    return folder


def test_awkward_features_lead_to_the_right_audience_and_a_report_of_plain_text(
    engine, cli, folder, tmp_path
):
    scoring = ["--model", folder / "model", "--input", folder / "rows.parquet"]
    assert cli("allocate", *scoring, "--cost", 1.5, "--output", tmp_path / "a.csv").code == 0
    audience = pd.read_csv(tmp_path / "a.csv")
    assert len(audience) == 3000 and (audience.uplift - audience["is.truth"]).abs().quantile(0.97) < 0.2
    assert ((audience.action != "none") == (audience["is.truth"] > 1.5)).mean() > 0.97
    local = spark_uplift.load(folder / "model").predict(pd.read_parquet(folder / "rows.parquet"))
    assert audience.uplift.tolist() == pytest.approx(local.uplift.tolist())

    run = cli("evaluate", *scoring, "--output", tmp_path / "r.html", "--title", "<script>")
    assert run.code == 0, run.err
    report = (tmp_path / "r.html").read_text()
    assert "&lt;script&gt;O" in report and "<script>" not in report and "<b>mail" not in report


@pytest.mark.parametrize(
    ("change", "words", "message"),
    [
        ({"arm": ["none", None]}, [], "'arm' is null in 100 of 200 rows"),
        ({"y": [1, None]}, [], "leave them out with --where"),
        ({"y": [1, 1e31]}, [], "'y' is beyond the limit of 1e+30 in size in 100 of 200 rows"),
        ({"arm": ["None", "none "]}, [], "'None', 'none '"),
        ({"arm": ["a", "b"]}, [], "not among the arms in column 'ARM': 'a', 'b'"),
        ({}, ["--where", "arm = 'none'"], "only the arm 'none'"),
        ({}, ["--where", "false"], "no rows"),
        ({"arm": list(map(str, range(200)))}, [], "more than 100 values"),
        ({}, ["--feature-cols", "y"], "'y' is the outcome"),
        ({"w": [1, -1]}, ["--weight-col", "w"], "'w' is null, negative or not finite in 100"),
        ({"p": [0.5, 1]}, ["--propensity-col", "p"], "'p' is null or outside (0, 1) in 100"),
    ],
)
def test_a_faulty_experiment_gets_one_line(cli, tmp_path, change, words, message):
    columns = {"x": [1, 2, 3], "uplift": [0.1, 0.2, 0.3], "arm": ["none", "mail"], "y": [0.0, 1.0]} | change
    pd.DataFrame({name: (values * 200)[:200] for name, values in columns.items()}).to_parquet(
        tmp_path / "in.pq"
    )
    for command in (["train", "--output", tmp_path / "model"], ["check"], ["evaluate"]):
        run = cli(*command, "--input", tmp_path / "in.pq", *ROLES, "--feature-cols", "x", *words)
        assert (run.code, run.err.count("\n")) == (2, 1) and message in run.err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.assign(Uplift=0), "already has a column 'Uplift'"),
        (lambda rows: rows.drop(columns="rare"), "no column 'rare'"),
        (lambda rows: rows.assign(rare="x"), "'rare' holds string"),
    ],
)
def test_rows_that_do_not_fit_the_model_get_one_line(cli, folder, tmp_path, change, message):
    change(pd.read_parquet(folder / "rows.parquet")).to_parquet(tmp_path / "in.pq")
    for command in (["score"], ["evaluate"], ["allocate", "--cost", 1]):
        run = cli(
            *command, "--model", folder / "model", "--input", tmp_path / "in.pq", "--output", tmp_path / "out"
        )
        assert (run.code, run.err.count("\n")) == (2, 1) and message in run.err
        assert not (tmp_path / "out").exists()
