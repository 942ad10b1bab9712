"""The commands check, evaluate and allocate."""

import json

import numpy as np
import pandas as pd
import pytest

import spark_uplift

ROLES = ["--treatment-col", "arm", "--outcome-col", "bought", "--control", "no mail"]


@pytest.fixture
def trial(tmp_path):
    rng = np.random.default_rng(0)
    x, arm = rng.integers(0, 2, 3000), rng.choice(["no mail", "letter", "call"], 3000)
    bought = rng.random(3000) < 0.2 + x * ((arm == "letter") * 0.3 + (arm == "call") * 0.6)
    rows = pd.DataFrame({"id": range(3000), "x": x, "arm": arm, "bought": bought.astype(int), "postage": 0.5})
    rows.to_csv(tmp_path / "trial.csv", index=False)
    return tmp_path / "trial.csv"


def test_check_prints_and_summarises_the_arms(cli, trial):
    run = cli(
        "check", "--input", trial, *ROLES, "--feature-cols", "x", "--summary", trial.with_name("s.json")
    )
    assert run.code == 0 and "alike in every feature" in run.out
    assert "no mail" in json.dumps(json.loads(trial.with_name("s.json").read_text()))


def test_a_model_or_its_scores_in_csv_lead_to_a_report_and_an_audience(engine, cli, trial, tmp_path):
    model, scores, report, audience = (tmp_path / name for name in ("model", "s.csv", "r.html", "a.csv"))
    training = ["--feature-cols", "x", "--estimator", "tree", "--no-adjust", "--output", model]
    assert cli("train", "--input", trial, "--where", "id < 1500", *ROLES, *training).code == 0
    held_out = ["--input", trial, "--where", "id >= 1500", "--model", model]
    run = cli("evaluate", *held_out, "--value", 10, "--cost", "letter=postage,call=2", "--output", report)
    assert run.code == 0, run.err
    assert "beats random targeting" in run.out and "Profit against budget" in report.read_text()
    assert "--overwrite" in cli("evaluate", *held_out, "--output", report).err

    assert cli("score", *held_out, "--output", scores).code == 0
    prices = ["--value", 10, "--cost", "letter=postage,call=2", "--budget", 100, "--id-col", "id"]
    run = cli("allocate", "--input", scores, *prices, "--output", audience)
    assert run.code == 0, run.err
    chosen = pd.read_csv(audience).query("action != 'no mail'")
    assert chosen["action"].tolist() == ["letter"] * 200 and (chosen["x"] == 1).all()
    assert "100.00" in run.out


def test_a_malformed_cost_is_refused(cli, trial):
    run = cli("allocate", "--input", trial, "--cost", "letter=1,2", "--output", trial.with_name("a.csv"))
    assert run.code != 0 and "ARM=AMOUNT" in run.err


def test_split_puts_every_row_on_one_side_and_spares_the_input(engine, cli, trial, tmp_path):
    train, test = tmp_path / "train.csv", tmp_path / "test.csv"
    words = ["split", "--input", trial, "--test-fraction", 0.25, "--overwrite", "--output", train]
    assert "is the input" in cli(*words, "--test-output", trial).err
    assert "two separate" in cli(*words, "--test-output", train).err
    assert "Did you mean 'postage'" in cli(*words, "--test-output", test, "--feature-cols", "postge").err
    assert not train.exists()
    assert cli(*words, "--test-output", test).code == 0
    both = pd.concat([pd.read_csv(train), pd.read_csv(test)]).sort_values("id", ignore_index=True)
    pd.testing.assert_frame_equal(both, pd.read_csv(trial))
    assert len(pd.read_csv(test)) == pytest.approx(750, abs=90)


@pytest.mark.parametrize("as_flags", [True, False], ids=["flags", "config"])
def test_adjust_cols_and_randomized_reach_every_command_that_takes_them(cli, tmp_path, as_flags):
    """The effect is 1 everywhere. The second wave treats more of its rows, and sells 5 more."""
    rng, n = np.random.default_rng(0), 4000
    rows = pd.DataFrame({"wave": rng.choice(["first", "second"], n), "x": rng.integers(0, 5, n)})
    rows["late"] = (rows.wave == "second").astype(int)
    rows["treatment"] = (rng.random(n) < 0.2 + 0.6 * rows.late).astype(int)
    rows["outcome"] = rows.treatment + 5 * rows.late + rng.normal(0, 0.1, n)
    rows.assign(rival=rng.random(n)).to_csv(tmp_path / "in.csv", index=False)

    def run(command, features, flags, keys):
        (tmp_path / "run.toml").write_text(keys)
        given = flags if as_flags else ["--config", tmp_path / "run.toml"]
        return cli(*command, "--input", tmp_path / "in.csv", "--feature-cols", features, *given)

    train = ["train", "--estimator", "tree", "--output", tmp_path / "model", "--overwrite"]
    for command in (train, ["check"], ["evaluate", "--score-col", "rival"], ["rank-features"]):
        refused = run(command, "x,late", ["--randomized"], "randomized = true")
        assert refused.code == 2 and "'late'" in refused.err, command
        both = ["--randomized", "--adjust-cols", "wave"], 'randomized = true\nadjust_cols = ["wave"]'
        assert run(command, "x,late", *both).code == 0, command
    scores = spark_uplift.load(tmp_path / "model").predict(rows[["x", "late"]])
    assert scores.uplift.mean() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("cost", "conditions", "code"),
    [(0.2, "no_gain,loss", 0), (0.2, "target", 4), (0.9, "no_gain", 4), (0.9, "loss", 4), (0.9, "lost", 2)],
)
def test_fail_if_has_its_own_exit_code_and_the_summary_is_still_written(cli, trial, cost, conditions, code):
    summary, words = trial.with_name("s.json"), ["--currency", "EUR", "--labels", "rows=households"]
    scored = ["--input", trial, *ROLES, "--where", "arm != 'letter'", "--score-col", "x", "--cost", cost]
    run = cli("evaluate", *scored, *words, "--fail-if", conditions, "--summary", summary)
    written = json.loads(summary.read_text())
    assert run.code == written["exit_code"] == code
    if code != 2:
        assert written["result"]["recommendation"] == ("target" if cost < 0.5 else "treat_none")
        assert " EUR " in run.out and "households" in run.out and ("--fail-if" in run.err) == bool(code)
