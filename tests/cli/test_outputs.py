"""The rule for replacing an output, on paths."""

import errno
import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import spark_uplift
from spark_uplift.cli import job
from spark_uplift.tables.stores import drafts, paths, table_files
from spark_uplift.tables.stores.filesystems import HadoopFiles, LocalFiles


def ids(path):
    return set((pd.read_csv(path) if path.is_file() else pd.read_parquet(path, columns=["id"])).id)


@pytest.fixture
def split(cli, mail):
    def split(train, test, seed):
        words = ["--output", train, "--test-output", test, "--seed", seed, "--id-col", "id", "--overwrite"]
        return cli("split", "--input", mail.input, *words)

    return split


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(job.Job, "read", lambda *_, **__: pytest.fail("the work began"))


@pytest.mark.parametrize("name", ["out", "out.csv", "folder without exchange"])
def test_an_output_is_replaced_only_when_asked_and_keeps_its_permissions(
    engine, score, tmp_path, monkeypatch, name
):
    if "exchange" in name:
        monkeypatch.setattr(drafts, "_exchange", lambda *_: False)
    out = tmp_path / name
    assert score(out, "--where", "id < 2").code == 0
    out.chmod(0o700)
    assert "exists. Add --overwrite" in score(out).err and ids(out) == {0, 1}
    assert score(out, "--overwrite", "--where", "id = 5").code == 0 and ids(out) == {5}
    assert os.listdir(tmp_path) == [name] and out.stat().st_mode & 0o777 == 0o700


def test_a_private_file_replaced_by_a_folder_stays_private(score, tmp_path):
    (tmp_path / "out.parquet").touch(0o600)
    assert score(tmp_path / "out.parquet", "--overwrite").code == 0
    assert (tmp_path / "out.parquet").stat().st_mode & 0o777 == 0o700


def test_a_folder_keeps_the_format_of_its_files(score, tmp_path):
    score(tmp_path / "out", "--output-format", "orc")
    assert score(tmp_path / "out", "--overwrite").code == 0
    assert [path.suffix for path in tmp_path.glob("out/part-*")] == [".orc"]


@pytest.mark.parametrize(
    "inside",
    [
        "letter.docx",
        "part-1.txt",
        ".git/HEAD",
        "v1/metadata/part-0",
        "2024/part-0.parquet",
        "day=1/part-0.parquet",
        "",
    ],
)
def test_overwrite_spares_what_is_not_an_earlier_output(cli, mail, tmp_path, files, no_work, inside):
    (tmp_path / "docs" / inside).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "docs" / inside).write_text("precious")
    before, reading = files(), ["--input", mail.input]
    for command in (
        ["generate", "cts", "--n", 10],
        ["split", *reading, "--test-output", tmp_path / "test"],
        ["train", *reading, "--feature-cols", "area"],
        ["score", *reading, "--model", mail.model],
        ["allocate", *reading, "--cost", 1],
        ["rank-features", *reading, "--feature-cols", "area"],
        ["evaluate", *reading],
        ["export-sql", mail.model, "--table", "t"],
        ["demo"],
    ):
        run = cli(*command, "--output", tmp_path / "docs", "--overwrite")
        assert (
            (run.code, run.err.count("\n")) == (2, 1) and "docs" in run.err and "--overwrite" not in run.err
        )
    assert files() == before


def test_a_model_and_a_table_do_not_replace_each_other(cli, score, mail, tmp_path):
    training = [
        "train",
        "--input",
        mail.input,
        "--feature-cols",
        "area",
        "--estimator",
        "tree",
        "--overwrite",
    ]
    assert score(tmp_path / "table").code == cli(*training, "--output", tmp_path / "model").code == 0
    assert "not a saved model" in cli(*training, "--output", tmp_path / "table").err
    assert "not an earlier output" in score(tmp_path / "model", "--overwrite").err
    assert cli(*training, "--output", tmp_path / "model").code == 0


def test_a_report_or_a_query_replaces_only_its_own_kind(cli, mail, tmp_path):
    report = ["evaluate", "--model", mail.model, "--input", mail.input, "--overwrite", "--output"]
    query = ["export-sql", mail.model, "--table", "t", "--overwrite", "--output"]
    for _ in range(2):
        assert cli(*report, tmp_path / "report").code == cli(*query, tmp_path / "query").code == 0
    assert "not an earlier report" in cli(*report, tmp_path / "query").err
    (tmp_path / "mine.sql").write_text("WITH recent AS (SELECT 1) SELECT * FROM recent")
    for name in ("report", "mine.sql"):
        assert "not an earlier query" in cli(*query, tmp_path / name).err


def test_in_python_a_report_and_a_model_replace_only_their_own_kind(mail, tmp_path, files):
    model = spark_uplift.load(mail.model)
    estimated = spark_uplift.UpliftTreeModel.load(mail.model)
    result = spark_uplift.evaluate(estimated.transform(mail.rows))
    (tmp_path / "index.html").write_text("<!doctype html><title>My site</title>")
    before = files()
    for write in (
        lambda: result.to_html(tmp_path / "index.html"),
        lambda: model.save(tmp_path, overwrite=True),
        lambda: estimated.write().overwrite().save(str(tmp_path)),
    ):
        with pytest.raises(spark_uplift.InputError, match="is not a"):
            write()
    assert files() == before
    for title in ("First", "Second"):
        assert result.to_html(tmp_path / "report.html", title) == (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("source", "output", "words", "message"),
    [
        ("data/in", "data", [], "holds the input"),
        ("data", "data/out", [], "is inside the input"),
        ("data/*.csv", "data", [], "holds the input"),
        ("data/*.csv", "data/scores.csv", [], "is inside the input"),
        ("data/{a,b}.csv", "data/a.csv", [], "is inside the input"),
        ("l*/a.csv", "data/a.csv", [], "holds the input"),
        ("link/a.csv", "data/../data/a.csv", ["--where", "id > 1"], "would lack some of its rows"),
        ("data/a.csv", "data/a.csv", ["--keep-cols", "id"], "is the input. Name another"),
        ("data/a.csv", "data/a.csv", ["--input-options", "mode=PERMISSIVE"], "would lack some of its rows"),
        ("data/a.csv", "data/a.csv/out", [], "is inside the input"),
        ("in", "data/a.csv/out", [], "is not a writable folder"),
        ("in", "out.xlsx", [], "cannot write"),
        ("in", "out.csv.zst", [], "cannot write"),
        ("in", "pipe", [], "pipe or a device"),
    ],
)
def test_outputs_that_overwrite_does_not_allow(score, tmp_path, no_work, source, output, words, message):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.csv").write_text("id,area\n1,north\n")
    (tmp_path / "link").symlink_to("data")
    os.mkfifo(tmp_path / "pipe")
    run = score(tmp_path / output, "--overwrite", *words, source=tmp_path / source)
    assert run.code == 2 and message in run.err


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("rows", "pathGlobFilter=2024*"),
        ("rows", "mode=DROPMALFORMED"),
        ("jdbc:x://localhost/db", "query=SELECT id FROM t"),
    ],
)
def test_an_input_that_spark_reads_in_part_is_not_replaced(score, monkeypatch, name, option):
    monkeypatch.setattr(job, "session_for", lambda *_: None)
    run = score(name, "--overwrite", "--input-options", option, "--output-options", "dbtable=t", source=name)
    assert run.code == 2 and "would lack some of its rows" in run.err


def test_standard_output_is_added_to_and_never_replaced(cli, score, mail, tmp_path):
    with (tmp_path / "job.log").open("w") as log:
        print("Earlier lines", file=log, flush=True)
        assert cli("show", mail.model, "--summary", f"/dev/fd/{log.fileno()}").code == 0
        for name in ("-", f"/dev/fd/{log.fileno()}"):
            assert "pipe or a device" in score(name, "--overwrite").err
    earlier, _, summary = (tmp_path / "job.log").read_text().partition("\n")
    assert (earlier, json.loads(summary)["status"]) == ("Earlier lines", "ok")


def test_the_input_is_known_through_hadoops_mount_table(spark, score, mounted, tmp_path, files):
    assert score(tmp_path / "rows").code == 0
    before, here, there = files(), f"file:{tmp_path}/rows", f"{mounted}/rows"
    some = ["--overwrite", "--where", "id < 10"]
    assert "is the input" in score(here, *some, source=there).err
    assert "is the input" in score(there, *some, source=here).err
    assert "is inside the input" in score(f"{there}/new/out", source=here).err
    spark.conf.set("fs.defaultFS", mounted.removesuffix("mount"))
    try:
        assert (
            "is the input" in score("/mount/rows", *some, "--model", f"file:{tmp_path}/m", source=there).err
        )
    finally:
        spark.conf.unset("fs.defaultFS")
    assert files() == before


@pytest.mark.parametrize("name", ["out", "out.csv"])
def test_a_remote_output_is_replaced_whole_and_may_be_the_input(spark, cli, score, mounted, tmp_path, name):
    assert score(f"{mounted}/{name}", "--where", "id < 2").code == 0
    assert "--overwrite" in score(f"{mounted}/{name}").err
    words = ["--input", f"{mounted}/{name}", "--output", f"{mounted}/{name}", "--cost", 0.5, "--overwrite"]
    run = cli("allocate", *words)
    assert run.code == 0 and ids(tmp_path / name) == {0, 1}, run.err
    assert [path.name for path in tmp_path.glob("[!.]*")] == [name] and not list(tmp_path.glob(".*tmp"))


@pytest.mark.parametrize("failing", ["old-", "new-", "new- and back"])
def test_a_remote_rename_that_copies_part_of_a_folder_loses_nothing(
    spark, score, mounted, tmp_path, monkeypatch, failing
):
    spark.range(0, 6, 1, 3).write.parquet(str(tmp_path / "out"))
    rename, failed = HadoopFiles.rename, []

    def as_an_object_store(files, name, to):
        if "and back" in failing and failed:
            raise OSError("The store is down")
        if failed or ("/old-" in to) != (failing == "old-"):
            return rename(files, name, to)
        failed.append(part := next(file for file in files.files(name) if file.startswith("part-")))
        rename(files, f"{name}/{part}", f"{to}/{part}")
        raise OSError("The copy broke off")

    monkeypatch.setattr(HadoopFiles, "rename", as_an_object_store)
    run = score(f"{mounted}/out", "--overwrite")
    assert run.code == 1 and failed
    if "and back" in failing:
        (kept,) = tmp_path.glob(".spark-uplift.*/old-*")
        assert ids(kept) == set(range(6)) and kept.name in run.err
    else:
        assert ids(tmp_path / "out") == set(range(6)) and os.listdir(tmp_path) == ["out"]


def test_a_path_that_only_sparks_jobs_reach_is_written_but_never_replaced(
    spark, score, tmp_path, monkeypatch
):
    for module in (paths, table_files):
        monkeypatch.setattr(module, "locate", lambda name, _: (None, name))
    assert score(tmp_path / "out").code == 0
    assert "cannot replace it safely" in score(tmp_path / "out", "--overwrite", "--where", "id < 2").err
    assert len(ids(tmp_path / "out")) == 600
    (tmp_path / "out/_delta_log").mkdir()
    (tmp_path / "out/_delta_log/0.json").write_text("{}")
    assert "no Delta Lake" in score(tmp_path / "other", source=tmp_path / "out").err


def test_the_old_output_stays_when_the_executors_write_to_disks_of_their_own(
    spark, score, tmp_path, monkeypatch
):
    def only_the_success_mark(_, url, rows):
        Path(url.removeprefix("file:")).mkdir()
        Path(url.removeprefix("file:"), "_SUCCESS").touch()

    score(tmp_path / "out")
    monkeypatch.setattr(table_files._Layout, "write_by_spark", only_the_success_mark)
    assert "do not share" in score(tmp_path / "out", "--overwrite").err and len(ids(tmp_path / "out")) == 600


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()], ids=["fails", "interrupted"]
)
@pytest.mark.parametrize("step", ["second write", 1, 2, 3, 4])
def test_split_changes_both_outputs_or_neither(split, tmp_path, files, monkeypatch, error, step):
    outputs = tmp_path / "train.csv", tmp_path / "test"
    split(*outputs, 1)
    owner, method = (table_files._Layout, "write_here") if step == "second write" else (LocalFiles, "rename")
    before, original, calls = files(), getattr(owner, method), []

    def breaking(*arguments):
        calls.append(result := original(*arguments))
        if len(calls) == (2 if step == "second write" else step):
            raise error
        return result

    monkeypatch.setattr(owner, method, breaking)
    assert split(*outputs, 2).code == (1 if isinstance(error, OSError) else 130)
    assert files() == before


def test_wherever_split_is_killed_no_row_is_on_both_sides(split, tmp_path, monkeypatch):
    train, test = tmp_path / "train.csv", tmp_path / "test"
    split(train, test, 1)
    moments = []

    def watched(move):
        def watching(*arguments):
            result = move(*arguments)
            moments.append([ids(path) if path.exists() else set() for path in (train, test)])
            return result

        return watching

    for owner, name in ((os, "rename"), (os, "replace"), (drafts, "_exchange")):
        monkeypatch.setattr(owner, name, watched(getattr(owner, name)))
    assert split(train, test, 2).code == 0
    assert len(moments) >= 2 and not any(one & other for one, other in moments)
    assert len(moments[-1][0] | moments[-1][1]) == 600


@pytest.mark.parametrize(
    ("command", "output", "n_bytes"),
    [
        ("train", "new/model", 600),
        ("score", "new/out.csv", 600),
        ("score", "out", 600),
        ("show", None, 200),
        ("show", None, 0),
    ],
)
def test_a_full_disk_gets_one_sentence_and_leaves_no_draft_or_stale_success(
    cli, mail, tmp_path, command, output, n_bytes
):
    """A limit on the size of files fails a write as a full disk does."""
    words = {
        "train": ["--input", mail.input, "--feature-cols", "area", "--estimator", "tree", "--no-adjust"],
        "score": ["--input", mail.input, "--model", mail.model],
        "show": [mail.model],
    }[command] + ["--summary", tmp_path / "s.json", *(["--output", tmp_path / output] if output else [])]
    assert cli("show", mail.model, "--summary", tmp_path / "s.json").code == 0

    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, n_bytes))

    program = [sys.executable, "-B", "-m", "spark_uplift", command, *map(str, words), "--engine", "local"]
    run = subprocess.run(program, preexec_fn=limit, capture_output=True, text=True)
    assert (run.returncode, run.stderr.count("\n")) == (1, 1) and "File too large" in run.stderr, run.stderr
    assert set(os.listdir(tmp_path)) <= {"s.json"}
    assert all(json.loads(path.read_text())["status"] != "ok" for path in tmp_path.iterdir())
    assert cli(command, *words).code == 0
