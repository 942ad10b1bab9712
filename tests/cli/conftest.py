from argparse import Namespace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from spark_uplift.cli import session
from spark_uplift.cli.arguments import read_arguments
from spark_uplift.cli.main import main


@pytest.fixture
def parse():
    def parse(command, *words):
        args = Namespace()
        read_arguments(command, [str(word) for word in words], args)
        return args

    return parse


@pytest.fixture(params=["local", pytest.param("spark", marks=pytest.mark.spark)])
def engine(request):
    """Runs a test's commands once in this process, and once in Spark."""
    if request.param == "spark":
        request.getfixturevalue("spark")
    return request.param


@pytest.fixture
def cli(request, capsys, monkeypatch):
    """Runs a command in this process. It sees the tests' session only in a test that asks for that."""
    if not request.node.get_closest_marker("spark"):
        monkeypatch.setattr(session, "_is_within_spark", lambda: False)
        monkeypatch.setattr(
            session, "_start_spark", lambda _, reason: pytest.fail(f"Spark started for {reason}")
        )

    def run(*words):
        capsys.readouterr()
        code = main([str(word) for word in words])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run


@pytest.fixture(scope="session")
def mail(tmp_path_factory):
    """An experiment in which the mail works in the north alone, and a tree that has found that."""
    folder, random, n = tmp_path_factory.mktemp("mail"), np.random.default_rng(0), 600
    rows = pd.DataFrame({"id": range(n), "area": random.choice(["north", "south"], n)})
    rows["treatment"] = random.integers(0, 2, n)
    rows["outcome"] = rows.treatment * (rows.area == "north") + random.normal(0, 0.1, n).round(3)
    rows.to_parquet(folder / "rows.parquet")
    words = (
        f"train --input {folder}/rows.parquet --output {folder}/model --feature-cols area --estimator tree"
    )
    assert main([*words.split(), "--no-adjust", "--engine", "local"]) == 0
    return SimpleNamespace(rows=rows, input=folder / "rows.parquet", model=folder / "model")


@pytest.fixture
def score(cli, mail):
    def score(output, *words, source=mail.input):
        return cli("score", "--model", mail.model, "--input", source, "--output", output, *words)

    return score


@pytest.fixture
def files(tmp_path):
    """A function that gives every file below `tmp_path`, to show that nothing has changed."""
    return lambda: {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
