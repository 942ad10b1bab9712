"""Given prices, the SQL, the segments and the score command advise what allocate does."""

import duckdb
import numpy as np
import pandas as pd
import pytest
import sqlglot

from spark_uplift import InputError, UpliftTree, allocate
from spark_uplift.cli.main import main

COST = {1: 0.2, 2: 1.5}


@pytest.fixture(scope="module")
def coupons():
    """The large coupon always does most, and pays best only where x is 1."""
    rng = np.random.default_rng(0)
    x, arm = rng.integers(2, size=6000), rng.integers(3, size=6000)
    outcome = 1 + np.choose(arm, [0, 0.5, 1.4 + 1.2 * x]) + rng.normal(0, 0.5, 6000)
    rows = pd.DataFrame({"x": x, "treatment": arm, "outcome": outcome, "spent": np.array([0, 0.2, 1.5])[arm]})
    return rows.assign(**{"it's worth": rng.uniform(0, 2, 6000), "postage": rng.uniform(0, 1, 6000)})


def fitted(rows, **settings):
    return UpliftTree(feature_cols=["x"], control=0, **settings).fit(rows).local


@pytest.fixture(scope="module")
def model(coupons):
    return fitted(coupons)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "prices",
    [
        {"cost": COST},
        {"cost": {1: "postage", 2: 1.5}, "value": "it's worth"},
        {"cost": 0.1, "value": 2, "conversion_cost": {1: "postage", 2: 1.2}},
    ],
)
def test_the_sql_advises_as_allocate_does(coupons, prices, sign):
    model = fitted(coupons.assign(outcome=3 + sign * (coupons.outcome - 3)), higher_is_better=sign > 0)
    audience = allocate(model.transform(coupons), **prices)
    found = duckdb.sql(model.to_sql("coupons", "duckdb", **prices)).df()
    assert found.best_arm.tolist() == audience.action.tolist() and audience.action.nunique() > 1
    np.testing.assert_allclose(found.best_net_gain, audience.net_gain, atol=1e-12)
    assert [name for name in found if name.startswith("_")] == []
    for dialect in ("spark", "postgres", "bigquery", "snowflake"):
        sqlglot.parse_one(model.to_sql("coupons", dialect, **prices), read=dialect)


def test_in_sql_a_row_without_a_price_is_left_alone(model):
    rows = pd.DataFrame({"x": 1, "price": [None, -1, 0.1]})  # noqa: F841
    assert duckdb.sql(model.to_sql("rows", "duckdb", cost="price")).df().best_arm.tolist() == ["0", "0", "2"]


def test_segments_advise_by_net_gain(model):
    assert model.segments().best_arm.tolist() == ["2", "2"]
    segments = model.segments(cost=COST)
    assert segments.best_arm.tolist() == ["1", "2"]
    np.testing.assert_allclose(segments.best_net_gain, [0.3, 1.1], atol=0.1)
    with pytest.raises(InputError, match="must be a number here"):
        model.segments(cost="postage")


def test_the_commands_advise_by_net_gain(model, coupons, tmp_path, capsys):
    model.save(saved := str(tmp_path / "model"))
    coupons.assign(action="own").to_csv(rows := str(tmp_path / "rows.csv"), index=False)
    score = [
        "score",
        "--model",
        saved,
        "--input",
        rows,
        "--output",
        str(tmp_path / "scores.csv"),
        "--keep-cols",
        "x,action",
    ]
    assert main([*score, "--cost", "spent"]) == 2 and "records what" in capsys.readouterr().err
    assert main([*score, "--cost", "1=0.2,2=1.5", "--prefix", "a_"]) == 0
    scores = pd.read_csv(tmp_path / "scores.csv")
    assert set(scores.action) == {"own"}
    assert scores.a_best_arm.tolist() == (coupons.x + 1).tolist() and scores.a_best_net_gain.min() > 0.2
    capsys.readouterr()
    assert (
        main(["export-sql", saved, "--table", "coupons", "--dialect", "duckdb", "--cost", "1=0.2,2=1.5"]) == 0
    )
    assert duckdb.sql(capsys.readouterr().out).df().best_arm.tolist() == (coupons.x + 1).astype(str).tolist()
    assert main(["show", saved, "--cost", "1=0.2,2=1.5"]) == 0 and "best_net_gain" in capsys.readouterr().out


def test_a_recorded_cost_is_refused_with_the_prices_that_it_implies(model, coupons):
    scored = model.transform(coupons)
    for spent in (scored.spent, scored.spent + 1):
        with pytest.raises(InputError, match=r"'spent' is [01] in every control row.*\{'1': 0.2, '2': 1.5\}"):
            allocate(scored.assign(spent=spent), "spent")
    with pytest.raises(InputError, match="records what"):
        allocate(scored.assign(spent=scored.spent * (scored.postage > 0.8)), {1: "spent", 2: 1})
    assert len(allocate(scored.assign(rarely=(scored.postage > 0.999) * 1.0), "rarely")) == 6000
