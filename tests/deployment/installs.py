"""The package as users get it, outside the checkout. Too slow for `make test`: run `make test-install`."""

import csv
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from spark_uplift.errors import INSTALL_SPARK

pytestmark = pytest.mark.deployment

ROOT = Path(__file__).resolve().parents[2]
ENV = {key: value for key, value in os.environ.items() if not key.startswith(("PYSPARK", "SPARK", "PYTHON"))}
NO_JAVA = {"PATH": "", "JAVA_HOME": ""}
FLOOR = Path(os.environ["SPARK_UPLIFT_TEST_FLOOR"])
PYTHONS = {"newest": Path(sys.executable), "floor": FLOOR / "bin/python"}

ROWS = """
import json, sys
import spark_uplift
from spark_uplift import datasets
rows = datasets.local("nie_wager", 3000, setup="B").round(6)
rows["word"] = [["a", "b", None][int(x > 0) + int(x > 1)] for x in rows.x2]
"""
SESSION = f"""{ROWS}
from pyspark.sql import SparkSession
spark = SparkSession.builder.config("spark.ui.enabled", "false").getOrCreate()
df = spark.createDataFrame(rows)
def scores(model):
    return [row[0] for row in model.transform(df).orderBy("id").select("uplift").collect()]
"""
KINDS = ("UpliftTree", "UpliftForest", "UpliftBoosting")
SAVE = f"""
for kind in {KINDS}:
    model = getattr(spark_uplift, kind)(feature_cols=["x1", "word"], max_depth=3).fit(df)
    model.save(f"{{sys.argv[1]}}/{{kind}}")
    json.dump(scores(model), open(f"{{sys.argv[1]}}/{{kind}}.json", "w"))
"""
LOAD = f"""
for kind in {KINDS}:
    model = getattr(spark_uplift, kind + "Model").load(f"{{sys.argv[2]}}/{{kind}}")
    json.dump(scores(model), open(f"{{sys.argv[2]}}/{{kind}}.reloaded.json", "w"))
"""


def run(*command, cwd, code=0, **env):
    env = ENV | {"SPARK_LOCAL_IP": "127.0.0.1"} | {key: str(value) for key, value in env.items()}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == code, result.stdout[-3000:] + result.stderr[-3000:]
    return result


def new_environment(folder, requirement):
    run(sys.executable, "-m", "venv", folder / "env", cwd=folder)
    run(folder / "env/bin/pip", "install", "--no-compile", requirement, cwd=folder)
    return folder / "env/bin"


def run_demo(programs, folder):
    printed = run(programs / "spark-uplift", "demo", "--n", 30_000, "--summary", "-", cwd=folder).stdout
    leaves = json.loads(printed)["result"]["leaves"]
    assert len(leaves) >= 3
    assert all(abs(leaf["uplift"] - leaf["true_uplift"]) < 0.4 for leaf in leaves)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    # From a copy, because setuptools builds in the source folder and reuses what it left there.
    shutil.copytree(ROOT / "spark_uplift", folder / "source/spark_uplift")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "source")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./source", cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def bare(wheel, tmp_path_factory):
    """The programs of an environment with the wheel and no extra."""
    return new_environment(tmp_path_factory.mktemp("bare"), wheel)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder where each Spark has saved its models and scores, and has rescored the other's models."""
    folder = tmp_path_factory.mktemp("saved")
    for name, other, steps in (
        ("newest", "", SAVE),
        ("floor", "newest", SAVE + LOAD),
        ("newest", "floor", LOAD),
    ):
        python, kernels = PYTHONS[name], {"NUMBA_CACHE_DIR": FLOOR / "kernels"} if name == "floor" else {}
        env = {"PYSPARK_PYTHON": python, "PATH": f"{python.parent}:{ENV['PATH']}", **kernels}
        run(python, "-c", SESSION + steps, name, other, cwd=folder, **env)
    return folder


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("name", "major"), [("floor", "3"), ("newest", "4")])
def test_a_model_scores_the_same_under_the_other_spark(saved, name, major, kind):
    metadata = json.loads(next((saved / name / kind).glob("metadata/part-*")).read_text())
    assert metadata["sparkVersion"].startswith(major)
    scores, reloaded = (
        json.loads((saved / name / f"{kind}{end}.json").read_text()) for end in ("", ".reloaded")
    )
    assert reloaded == scores
    assert len(set(scores)) > 2


def test_without_pyspark_or_java_a_model_from_spark_predicts(bare, saved):
    script = ROWS + "print(spark_uplift.load('floor/UpliftForest').predict(rows).uplift.tolist())"
    predicted = json.loads(run(bare / "python", "-c", script, cwd=saved, **NO_JAVA).stdout)
    assert predicted == json.loads((saved / "floor/UpliftForest.json").read_text())


def test_without_pyspark_or_java_the_whole_job_runs_and_spark_says_what_to_install(bare, tmp_path):
    def command(line, code=0):
        return run(bare / "spark-uplift", *line.split(), cwd=tmp_path, code=code, **NO_JAVA)

    command("generate nie_wager --n 4000 --setup B --output rows.csv")
    command("split --input rows.csv --where id>=1000 --id-col id --output train.csv --test-output test.csv")
    command("train --input train.csv --feature-cols x1,x2 --estimator tree --output model")
    command("evaluate --model model --input test.csv --output report.html")
    command("allocate --model model --input test.csv --cost 0.5 --budget 50 --output audience.csv")
    with (tmp_path / "audience.csv").open() as audience:
        assert sum(row["action"] == "1" for row in csv.DictReader(audience)) == 100
    assert "data:image/png" in (tmp_path / "report.html").read_text()
    refusal = command("score --model model --input test.csv --output scores.csv --engine spark", code=3)
    assert INSTALL_SPARK in refusal.stderr


def test_the_wheel_runs_the_demo(wheel, tmp_path):
    templates = {path.name for path in (ROOT / "spark_uplift/report/templates").iterdir()}
    assert templates <= {Path(name).name for name in zipfile.ZipFile(wheel).namelist()}
    run_demo(new_environment(tmp_path, f"{wheel}[spark]"), tmp_path)


def test_an_install_from_git_runs_the_demo(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    url = ROOT.as_uri().replace("file://", "git+file://localhost")  # Older pips want a host.
    run_demo(new_environment(tmp_path, f"spark-uplift[spark] @ {url}"), tmp_path)


@pytest.mark.parametrize("name", PYTHONS)
def test_executors_train_from_a_shipped_zip_with_no_writable_home(name, tmp_path):
    archive = shutil.make_archive(tmp_path / "code/spark_uplift", "zip", ROOT, "spark_uplift")
    os.chmod(archive, 0o444)
    (packages,) = PYTHONS[name].parents[1].glob("lib/python*/site-packages")
    # Without `site`, Python sees the dependencies but not this package's editable install. Not even root
    # can make a folder under /dev/null.
    python = tmp_path / "python"
    python.write_text(
        "#!/bin/sh\nexport HOME=/dev/null XDG_CACHE_HOME=/dev/null NUMBA_CACHE_DIR=\n"
        f'PYTHONPATH="$PYTHONPATH:{packages}" exec "{PYTHONS[name]}" -S "$@"\n'
    )
    python.chmod(0o755)
    (tmp_path / "job.py").write_text(f"""{SESSION}
tree = spark_uplift.UpliftTree(feature_cols=["x1"], max_depth=1, adjust=False, prune=False, execution="cluster")
assert len(set(scores(tree.fit(df)))) == 2
home = spark.sparkContext.parallelize([0], 1).map(lambda _: spark_uplift.__file__).first()
assert ".zip" in home and ".zip" in spark_uplift.__file__, home
""")
    submit = [packages / "pyspark/bin/spark-submit", "--master", "local[1]", "--py-files", archive, "job.py"]
    run(*submit, cwd=tmp_path, PYSPARK_PYTHON=python, SPARK_HOME=packages / "pyspark")
