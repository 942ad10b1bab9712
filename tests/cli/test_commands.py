import json
import shlex

import numpy as np
import pandas as pd
import pytest

import spark_uplift
import spark_uplift.datasets
from spark_uplift.cli.main import main


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A tree trained on a file where the mail works only in the postal area 01234."""
    folder = tmp_path_factory.mktemp("trained")
    rng = np.random.default_rng(0)
    n = 2000
    frame = pd.DataFrame(
        {
            "zip": rng.choice(["01234", "1234", "99999"], n),
            "net.spend": rng.random(n).round(2),
            "seen": pd.Timestamp("2024-03-09") + pd.to_timedelta(rng.integers(0, 72, n), "h"),
            "arm": rng.choice(["No mail", "mail"], n),
        }
    )
    frame["sales"] = (frame.arm == "mail") * (frame.zip == "01234") + rng.normal(0, 0.1, n)
    frame.to_csv(folder / "train.csv", index=False, sep=";", decimal=",")
    words = (
        f"--input {folder}/train.csv --output {folder}/model --summary {folder}/train.json --estimator tree"
    )
    words += (
        " --feature-cols zip,net.spend,seen --treatment-col arm --outcome-col sales --max-depth 1 --no-adjust"
    )
    assert main(["train", *words.split(), "--control", "No mail", "--engine", "local"]) == 0
    return folder


def test_train_summarises_its_model(trained):
    summary = json.loads((trained / "train.json").read_text())
    model = spark_uplift.load(str(trained / "model"))
    assert (summary["status"], summary["result"]["model"]) == ("ok", model.summary())
    assert model.column_kinds == {"zip": "string", "net.spend": "number", "seen": "timestamp"}
    assert "leading zeros" in summary["notes"][0]


def test_score_reads_a_file_as_the_model_knows_it(engine, cli, trained, tmp_path):
    (tmp_path / "new.csv").write_text("who,seen,net.spend,zip\n007,2024-01-01,1,1234\n8,,NA,01234\n")
    words = f"--model {trained}/model --input {tmp_path}/new.csv --output {tmp_path}/scores.csv"
    result = cli("score", *words.split(), "--keep-cols", "who", "--interval", 0.9, "--summary", "-")
    assert json.loads(result.out)["result"]["rows"] == 2
    scores = pd.read_csv(tmp_path / "scores.csv", dtype={"who": str})
    assert scores.who.tolist() == ["007", "8"]
    assert "zip" not in scores
    assert scores.uplift.tolist() == pytest.approx([0, 1], abs=0.05)
    assert (scores.uplift_lower < scores.uplift_upper).all()


def test_train_keeps_a_model_that_exists(cli, trained):
    result = cli(
        "train", "--input", trained / "train.csv", "--output", trained / "model", "--feature-cols", "zip"
    )
    assert result.code == 2
    assert "--overwrite" in result.err


def test_the_mend_for_missing_outcomes_is_a_flag_that_works(engine, cli, mail, tmp_path):
    mail.rows.assign(outcome=mail.rows.outcome.where(mail.rows.id >= 7)).to_parquet(tmp_path / "in")
    words = ["check", "--input", tmp_path / "in", "--where", "id != 100"]
    mend = shlex.split(cli(*words).err.partition("leave them out with ")[2].rstrip(".\n"))
    run = cli("split", *words[1:3], *mend, "--output", tmp_path / "a", "--test-output", tmp_path / "b")
    assert run.code == 0, run.err
    assert len(pd.read_parquet(tmp_path / "a")) + len(pd.read_parquet(tmp_path / "b")) == 592


def test_score_counts_the_levels_that_the_model_does_not_know(engine, score, tmp_path):
    pd.DataFrame({"area": ["north", "west", "east", None, "west"]}).to_parquet(tmp_path / "in")
    run = score(tmp_path / "out", "--summary", "-", source=tmp_path / "in")
    assert json.loads(run.out)["result"]["unknown_levels"] == {"area": 3}
    assert "3 in 'area'" in run.err


def test_too_many_features_are_refused_before_the_rows_are_read(cli, tmp_path):
    names = ",".join(f"x{i}" for i in range(5001))
    row = "0," * 5002 + "0\n"
    (tmp_path / "in.csv").write_text(f"{names},treatment,outcome\n" + row * 500 + "a row,cut short\n")
    for command in (["train", "--output", tmp_path / "model"], ["rank-features"], ["check"]):
        run = cli(*command, "--input", tmp_path / "in.csv", "--feature-cols", names)
        assert run.code == 2 and "limit of 5,000 features" in run.err


def test_a_forest_past_the_limit_on_nodes_is_refused_and_leaves_nothing(cli, tmp_path):
    cli("generate", "nie_wager", "--n", 50_000, "--output", tmp_path / "in")
    words = "--feature-cols x1,x2 --num-trees 10000 --max-depth 64 --min-samples-leaf 2 --min-samples-arm 1"
    words += " --estimator forest"
    run = cli(
        "train", "--input", tmp_path / "in", "--output", tmp_path / "model", *words.split(), "--no-adjust"
    )
    assert run.code == 2 and "limit of 20,000,000 nodes" in run.err and not (tmp_path / "model").exists()


def test_a_ranking_is_written_as_a_table(engine, cli, mail, tmp_path):
    mail.rows.to_csv(tmp_path / "in.csv", index=False)
    words = ["--input", tmp_path / "in.csv", "--feature-cols", "id,area", "--output", tmp_path / "out.csv"]
    assert cli("rank-features", *words).code == 0
    assert pd.read_csv(tmp_path / "out.csv").feature.tolist() == ["area", "id"]


def test_generate_writes_the_rows_of_the_generator(engine, cli, tmp_path):
    assert cli("generate", "nie_wager", "--n", 40_000, "--setup", "C", "--output", tmp_path / "out").code == 0
    expected = spark_uplift.datasets.local("nie_wager", 40_000, setup="C")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out"), expected, check_exact=True)


def test_an_interval_that_was_set_after_training_reaches_the_commands(cli, trained, tmp_path):
    spark_uplift.UpliftTreeModel.load(trained / "model").setParams(interval=0.8).save(tmp_path / "model")
    assert "uplift_lower" in cli("export-sql", tmp_path / "model", "--table", "t").out
