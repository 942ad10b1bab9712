"""The commands that plan a test, measure groups, compare models and find rules."""

import json

import pandas as pd


def summary(cli, *words):
    result = cli(*words, "--summary", "-")
    assert result.code == 0, result.err
    return json.loads(result.out)["result"]


def test_rules_are_found_shown_scored_and_exported(cli, mail, tmp_path):
    model, output = tmp_path / "rules", tmp_path / "actions.csv"
    words = "--feature-cols", "area", "--cost", "1=0.5", "--no-adjust", "--output", model
    rules = summary(cli, "policy-tree", "--input", mail.input, *words)["model"]["rules"]
    assert {rule["action"] for rule in rules} == {"0", "1"}
    assert rules[0]["rule"] in cli("show", model).out
    assert "CASE\n  WHEN" in cli("export-sql", model, "--table", "people").out
    assert cli("score", "--model", model, "--input", mail.input, "--output", output).code == 0
    assert pd.read_csv(output).action.tolist() == (mail.rows.area == "north").tolist()


def test_groups_scores_and_strata_come_from_csv(cli, mail, tmp_path):
    mail.rows.to_csv(source := tmp_path / "rows.csv", index=False)
    found = summary(
        cli, "group-effects", "--input", source, "--by", "area", "--output", tmp_path / "groups.csv"
    )
    assert [(row["area"], round(row["effect"])) for row in found["effects"]] == [("north", 1), ("south", 0)]
    summary(
        cli,
        "effect-scores",
        "--input",
        source,
        "--feature-cols",
        "area",
        "--output",
        output := tmp_path / "s.csv",
    )
    scored = pd.read_csv(output)
    assert scored[list(mail.rows)].equals(pd.read_csv(source))
    assert scored.groupby("area").effect_score.mean().round(1).tolist() == [1, 0]
    outputs = "--output", tmp_path / "train.csv", "--test-output", tmp_path / "test.csv"
    assert (
        abs(summary(cli, "split", "--input", source, "--stratify-cols", "area", *outputs)["test_rows"] - 180)
        <= 1
    )


def test_out_of_fold_scores_are_evaluated_and_compared(cli, mail, tmp_path):
    shared = "--input", mail.input, "--feature-cols", "area", "--no-adjust", "--folds", 2
    summary(
        cli,
        "cross-predict",
        *shared,
        "--estimator",
        "tree",
        "--output",
        output := tmp_path / "scored.parquet",
    )
    assert summary(cli, "evaluate", "--input", output, "--cost", 0.3)["recommendation"] == "target"
    config = tmp_path / "compare.toml"
    config.write_text('[compare.estimators]\nstump = { estimator = "tree", max_depth = 0 }\ntree = {}\n')
    assert summary(cli, "compare", *shared, "--config", config, "--cost", 0.3)["best"] == "tree"
    assert "Did you mean 'forest'?" in cli("compare", *shared, "--estimators", "tree,forrest").err


def test_a_test_is_planned_from_a_number_or_a_table(cli, mail):
    assert "8,159 rows" in cli("plan-test", "--baseline", 0.05, "--lift", 0.2).out
    assert 0.09 < summary(cli, "plan-test", "--input", mail.input, "--rows", 100)["std"] < 0.11
    assert "one of --baseline and --input" in cli("plan-test", "--effect", 1).err
