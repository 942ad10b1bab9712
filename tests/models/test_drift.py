"""Drift from the training rows, and the note on numbers that look like codes."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import spark_uplift
from spark_uplift import InputError, UpliftForest, UpliftTree
from spark_uplift.cli.main import main

FEATURES = ["age", "spend", "city", "member"]


def customers(n_rows, seed):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {
            "age": rng.integers(18, 80, n_rows),
            "spend": rng.lognormal(size=n_rows) * (rng.random(n_rows) < 0.3),
            "city": rng.zipf(1.3, n_rows).astype(str),
            "member": np.where(rng.random(n_rows) < 0.01, np.nan, rng.integers(2, size=n_rows)),
            "treatment": rng.integers(2, size=n_rows),
        }
    )
    return rows.assign(outcome=rng.normal(rows.treatment * rows.age / 20))


@pytest.fixture(scope="module")
def model():
    return UpliftForest(feature_cols=FEATURES, num_trees=8, adjust=False).fit(customers(3000, 0)).local


def test_fresh_rows_of_the_same_population_have_not_drifted(model):
    for seed, n_rows in enumerate([1, 5, 30, 200, 1000, 30_000] * 3, 1):
        assert not model.drift(customers(n_rows, seed)).drifted.any()
    assert model.drift(customers(0, 0).astype({"city": "string"})).empty


@pytest.mark.parametrize(
    ("change", "drifted", "words"),
    [
        (lambda rows: {"age": rows.age + 15}, {"age", "uplift"}, "age"),
        (lambda rows: {"spend": rows.spend.mask(rows.index % 10 == 0)}, {"spend"}, "spend is null"),
        (lambda rows: {"city": rows.city.replace("1", "one")}, {"city"}, "city = '1'"),
    ],
)
def test_a_change_is_found_in_its_column_and_described(model, change, drifted, words):
    report = model.drift((rows := customers(5000, 1)).assign(**change(rows)))
    assert set(report.column[report.drifted]) == drifted
    assert any(words in text for text in report.moved_most[report.drifted])


def test_score_reports_drift_from_a_saved_model(model, tmp_path, capsys):
    model.save(tmp_path / "model")
    words = (
        f"score --model {tmp_path}/model --input {tmp_path}/in.parquet --output {tmp_path}/out --overwrite"
    )
    (rows := customers(2000, 1)).to_parquet(tmp_path / "in.parquet")
    assert main(f"{words} --fail-on-drift".split()) == 0 and "Nothing has drifted" in capsys.readouterr().out
    rows.assign(spend=rows.spend + 1).to_parquet(tmp_path / "in.parquet")
    assert (
        main(f"{words} --summary {tmp_path}/s.json".split()) == 0 and "spend (PSI" in capsys.readouterr().out
    )
    assert json.loads((tmp_path / "s.json").read_text())["result"]["drift"][0]["column"] == "spend"
    assert main(f"{words} --fail-on-drift".split()) == 4


def test_a_version_1_model_asks_to_be_fitted_again():
    saved = Path(__file__).with_name("saved")
    with pytest.raises(InputError, match="Fit it again"):
        spark_uplift.load(saved / "tree").drift(saved / "tree.parquet")


def test_numbers_are_noted_as_codes_by_their_name_or_by_an_outcome_that_jumps_about():
    rng, rows = np.random.default_rng(0), customers(6000, 0)
    rows = rows.assign(branch=rng.integers(60, size=6000), homeZip=rng.integers(10_000, 99_999, 6000))
    rows.outcome += rng.normal(size=60)[rows.branch] + 2 * (rows.age > 40)
    settings = {"feature_cols": [*FEATURES, "branch", "homeZip"], "adjust": False, "max_depth": 1}
    (note,) = UpliftTree(**settings).fit(rows).notes
    assert "in 'branch', 'homeZip' look like codes" in note
    assert UpliftTree(**settings, categorical_cols=["branch", "homeZip"]).fit(rows).notes == ()
