"""What a command says: causes without traces, mends as flags, and no passwords."""

import os
import signal
from argparse import Namespace

import pytest

from spark_uplift.cli.locations import location_of
from spark_uplift.cli.messages import for_the_shell, without_secrets
from spark_uplift.errors import InputError, cause_of


@pytest.fixture
def args(parse):
    def args(source, output=None, *words):
        return parse("score", "--model", "model", "--input", source, "--output", output or source, *words)

    return args


def test_each_side_has_its_own_password_variable(args, monkeypatch):
    monkeypatch.setenv("WRITERS", "w")
    given = args("jdbc:x://a", "jdbc:x://b", "--output-password-env", "WRITERS")
    assert [location_of(given, side).options.get("password") for side in ("input", "output")] == [None, "w"]


def test_secrets_are_masked(monkeypatch):
    monkeypatch.setenv("PW", "s3cret!")
    text = "s3cret! in jdbc:x://me:hunter2@db:5432/a?Password=hunter2&ssl=1 for s3a://bucket/a@b/c"
    masked = "*** in jdbc:x://me:***@db:5432/a?Password=***&ssl=1 for s3a://bucket/a@b/c"
    assert without_secrets(text, Namespace(input_password_env="PW")) == masked


def test_a_trace_is_cut_to_its_root_cause():
    trace = (
        "An error occurred while calling o1.save.\n: org.x.SparkException: Job aborted.\n\tat a.b(C.scala)\n"
    )
    assert (
        cause_of(RuntimeError(trace + "Caused by: java.io.IOException: Disk full\n\tat d.e")) == "Disk full"
    )


@pytest.mark.parametrize(
    "name",
    [
        "jdbc:oracle:thin:me/hunter2@127.0.0.1:1/db",
        "jdbc:mysql://me:hunter2@localhost",
        "jdbc:mysql://me:a@b/hunter2@localhost/db",
        "jdbc:sqlserver://localhost;password = {a;hunter2}",
        "s3a://key:a/hunter2@bucket/scores",
    ],
)
def test_a_password_in_a_name_is_refused_and_masked(args, name):
    with pytest.raises(InputError, match="Take the password out of the output"):
        args("in", name)
    assert "hunter2" not in without_secrets(f"{name} cannot be used", Namespace())


@pytest.mark.parametrize(
    "name", ["jdbc:sqlserver://db:1433;user=me@db", "hdfs://db:8020/me@db", "abfss://a@b/c", "data/token=7"]
)
def test_a_name_with_no_password_is_taken(args, name):
    assert args(name).input == name


def test_secret_settings_are_not_repeated_in_errors(args):
    with pytest.raises(InputError) as refusal:
        args("in", "out", "--input-options", "password", "hunter2")
    assert "hunter2" not in str(refusal.value)
    assert without_secrets("bad: t0k", Namespace(input_options={"accessToken": "t0k"})) == "bad: ***"


def test_a_second_condition_narrows_the_first(args):
    assert args("in", "out", "--where", "a OR b", "--where", "c").where == "(a OR b) AND (c)"
    name = "df.filter('x')"
    sentence = f"Column {name!r} is null. Mend it, or leave them out with df.filter('b')."
    mended = for_the_shell(sentence, Namespace(where="a"))
    assert mended == f"Column {name!r} is null. Mend it, or leave them out with --where '(a) AND b'."


@pytest.mark.parametrize(
    ("python", "shell"),
    [
        ("Or keep only those where '`y` > 0'.", "Or leave them out with --where '`y` > 0'."),
        ("Hold some out with train_test_split.", "Hold some out with spark-uplift split."),
        ("Bring more units, or set honest=False.", "Bring more units, or set --no-honest."),
        (
            "Too many for execution='driver'. Use 'cluster'.",
            "Too many for --execution driver. Use 'cluster'.",
        ),
        ("Add --input-options quote='x'.", "Add --input-options quote='x'."),
    ],
)
def test_the_librarys_mends_become_flags_and_commands(python, shell):
    assert for_the_shell(python, Namespace(honest=True, execution="auto")) == shell


def test_a_password_in_a_url_is_sent_to_its_variable(args):
    with pytest.raises(InputError, match="environment variable SPARK_UPLIFT_JDBC_PASSWORD"):
        args("jdbc:postgresql://127.0.0.1/db?password=x")


def test_a_killed_worker_is_named_as_the_cause(spark, score, tmp_path, monkeypatch):
    from spark_uplift.cli.job import Job

    def die(batches):
        os.kill(os.getpid(), signal.SIGKILL)
        yield from batches

    monkeypatch.setattr(
        Job, "write", lambda *_: spark.range(0, 10**6, 1, 1).mapInArrow(die, "id long").count()
    )
    run = score(tmp_path / "out")
    assert (run.code, run.err.count("Error")) == (1, 1)
    assert "worker was killed or crashed, most often for lack of memory" in run.err


@pytest.mark.parametrize(
    ("reader", "blames_a_worker"),
    [
        ("org.apache.spark.sql.execution.python.PythonArrowOutput", True),
        ("org.postgresql.core.PGStream", False),
    ],
)
def test_a_reset_connection_is_a_dead_worker_only_if_python_was_at_its_other_end(reader, blames_a_worker):
    """Spark 3.5 reports the death this way when the worker leaves input unread."""
    trace = (
        "java.net.SocketException: Connection reset\n"
        "\tat java.base/java.io.DataInputStream.readInt(DataInputStream.java:381)\n"
        f"\tat {reader}.read(Source.scala:105)\n"
    )
    assert ("worker was killed" in cause_of(trace)) == blames_a_worker
