import inspect
import json
import os
import subprocess
import sys
import tomllib
from dataclasses import fields
from pathlib import Path

import pytest

import spark_uplift
from spark_uplift.cli.commands import COMMANDS, load_command
from spark_uplift.cli.session import _local_conf
from spark_uplift.errors import InputError
from spark_uplift.settings import BoostingSettings, ForestSettings, TreeSettings

CONF = Path(__file__).resolve().parents[2] / "conf"
TRAIN = ["train", "--input", "in.csv", "--output", "model", "--feature-cols", "a,b"]


def test_every_setting_is_an_option_of_train():
    settings = {f.name for kind in (TreeSettings, ForestSettings, BoostingSettings) for f in fields(kind)}
    assert settings <= {option.name for option in load_command("train").OPTIONS}


@pytest.mark.parametrize(
    ("command", "function"),
    [
        ("split", "train_test_split"),
        ("check", "check_experiment"),
        ("rank-features", "rank_features"),
        ("evaluate", "evaluate"),
        ("allocate", "allocate"),
    ],
)
def test_a_commands_help_shows_its_functions_defaults(command, function):
    parameters = inspect.signature(getattr(spark_uplift, function)).parameters
    options = load_command(command).OPTIONS
    shown = {o.name: o.default for o in options if o.name in parameters and o.default is not None}
    assert shown and shown == {name: parameters[name].default for name in shown}


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        (["--no-honest"], "honest", False),
        (["--honest", "false"], "honest", False),
        (["--honest=False"], "honest", False),
        (["--no-honest", "--honest"], "honest", True),
        (["--max-features", "1"], "max_features", 1),
        (["--max-features", "1.0"], "max_features", 1.0),
        (["--seed", "-3"], "seed", -3),
        (["--control", "No E-Mail"], "control", "No E-Mail"),
        (["--categorical-cols", "a,", "b"], "categorical_cols", ["a", "b"]),
        (["--input-options", "sep=;", "nullValue=="], "input_options", {"sep": ";", "nullValue": "="}),
    ],
)
def test_flags_take_their_kinds(parse, words, name, value):
    found = getattr(parse(*TRAIN, *words), name)
    assert (found, type(found)) == (value, type(value))


def test_flags_win_over_a_section_and_a_section_over_the_top(parse, tmp_path):
    config = tmp_path / "run.toml"
    config.write_text(
        'seed = 1\nmax_depth = 1\nmax_bins = 9\nkeep_cols = ["for score"]\n'
        "[spark_conf]\nspark.a.b = true\nspark.c = 1\n"
        '[train]\nseed = 2\nmax_depth = 2\ncontrol = 0\nfeature_cols = ["net, in EUR"]\n'
    )
    args = parse(
        "train", "--input", "i", "--output", "o", "--config", config, "--seed", 3, "--spark-conf", "spark.c=2"
    )
    assert (args.seed, args.max_depth, args.max_bins, args.control) == (3, 2, 9, 0)
    assert args.feature_cols == ["net, in EUR"]
    assert args.spark_conf == {"spark.a.b": "true", "spark.c": "2"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_dept = 3", "unknown key 'max_dept'. Did you mean 'max_depth'"),
        ("[score]\nmodle = 'm'", r"\[score\].*Did you mean 'model'"),
        ("[trian]\nseed = 1", "Did you mean 'train'"),
        ("max_depth = 2.5", "--max-depth must be a whole number"),
        ("honest = 'maybe'", "--honest must be true or false"),
        ("input_options = 'sep'", "KEY=VALUE"),
        ("seed = ", "cannot be read as TOML"),
    ],
)
def test_a_bad_config_is_refused(parse, tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        parse(*TRAIN, "--config", tmp_path / "run.toml")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian"], "Did you mean 'train'?"),
        (["train"], "train needs --input and --output and --feature-cols"),
        ([*TRAIN, "--max-dept", "3"], "Did you mean '--max-depth'?"),
        ([*TRAIN, "--criterion", "casual"], "Did you mean 'causal'?"),
        ([*TRAIN, "--control", "No", "E-Mail"], "Put quotes around"),
        ([*TRAIN, "--max-depth", "-1"], "max_depth must be from 0"),
        ([*TRAIN, "--estimator", "tree", "--num-trees", "5"], "--num-trees is for forest and boosting"),
        ([*TRAIN, "--output", "in.csv", "--overwrite"], "is the input"),
        ([*TRAIN, "--output", ".", "--overwrite"], "holds the input"),
        (["generate", "cts", "--n", "1", "--output", ".", "--overwrite"], "holds the current folder"),
        ([*TRAIN, "--summary", "in.csv/run.json"], "is inside the input"),
        (["generate", "nie_wagner", "--n", "1", "--output", "o"], "Did you mean 'nie_wager'?"),
        (["generate", "cts", "--n", "1", "--output", "o", "--setup", "A"], "cts does not take --setup"),
    ],
)
def test_bad_words_get_one_line_and_exit_code_2(cli, words, message):
    result = cli(*words)
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_every_flag(cli, capsys, command):
    with pytest.raises(SystemExit, match="0"):
        cli(command, "--help")
    text = capsys.readouterr().out
    assert all(option.flag in text for option in load_command(command).OPTIONS)


@pytest.mark.parametrize("config", sorted(CONF.glob("*.toml")), ids=lambda path: path.name)
def test_each_section_of_an_example_is_complete(parse, config):
    sections = [name for name in tomllib.loads(config.read_text()) if name in COMMANDS]
    assert sections
    for command in sections:
        assert "config" in parse(command, "--config", config).given


def test_the_summary_records_a_refusal_and_replaces_only_a_summary(cli, tmp_path):
    summary = tmp_path / "run.json"
    for flag in ("--sead", "--dept"):
        assert cli(*TRAIN, flag, "1", "--summary", summary).code == 2
        written = json.loads(summary.read_text())
        assert (written["status"], written["exit_code"]) == ("bad_input", 2)
        assert flag in written["error"]
    summary.write_text('{"precious": 1}')
    assert "not an earlier summary" in cli(*TRAIN, "--summary", summary).err
    assert summary.read_text() == '{"precious": 1}'


@pytest.mark.parametrize(
    ("hidden", "message"), [("sys.modules['pyspark'] = None", 'pip install ".[spark]"'), ("pass", "Java 17")]
)
def test_what_is_not_installed_gets_one_line(tmp_path, hidden, message):
    script = f"import sys; {hidden}; from spark_uplift.cli.main import main; main(['-h']); sys.exit(main())"
    result = subprocess.run(
        [sys.executable, "-c", script, *TRAIN, "--engine", "spark"],
        env={"PATH": str(tmp_path), "PYTHONPATH": os.environ.get("PYTHONPATH", "")},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr.count("\n")) == (3, 1)
    assert message in result.stderr


def test_only_a_small_input_goes_without_javas_optimising_compiler(parse, tmp_path):
    (tmp_path / "part").write_bytes(b"0")

    def is_quick(name):
        return "TieredStop" in _local_conf(parse("check", "--input", name))["spark.driver.extraJavaOptions"]

    assert is_quick(tmp_path) and is_quick(tmp_path / "part") and not is_quick("table:t")
    os.truncate(tmp_path / "part", 9 << 20)
    assert not is_quick(tmp_path) and not is_quick(tmp_path / "part")
