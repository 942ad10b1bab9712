"""Files as people save them, through `train` and `score`."""

import csv
from datetime import date

import numpy as np
import openpyxl
import pandas as pd
import pytest

from spark_uplift.cli.main import main


def run(*words):
    return main([*map(str, words), "--engine", "local"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The treatment adds 1 where the whole number x is above 1,000, and nothing elsewhere."""
    folder, random = tmp_path_factory.mktemp("whole"), np.random.default_rng(0)
    rows = pd.DataFrame({"x": random.choice([2, 900, 2500], 600), "treatment": random.integers(0, 2, 600)})
    rows["outcome"] = rows.treatment * (rows.x > 1000) + random.normal(0, 0.01, 600)
    rows.to_csv(folder / "rows.csv", index=False)
    words = ["--feature-cols", "x", "--estimator", "tree", "--no-adjust"]
    assert run("train", "--input", folder / "rows.csv", "--output", folder / "model", *words) == 0
    return folder / "model"


@pytest.fixture
def scored(model, tmp_path):
    def scored(path, *words):
        assert (
            run("score", "--model", model, "--input", path, "--output", tmp_path / "o.parquet", *words) == 0
        )
        return pd.read_parquet(tmp_path / "o.parquet")

    return scored


FILES = {
    "thousands.csv": 'id,x\n1,"2,500"\n2,900\n',
    "other-commas.csv": 'id,x,items\n1,"2,500","1,2"\n2,900,3\n',
    "other-points.csv": "id;x;day\n1;2.500;31.12\n2;900;1.1\n",
    "dollars.csv": "id,x\n1,USD 2551.10\n2,USD 255.10\n",
    "reais.csv": "id,x\n1,R$ 2551.10\n2,R$ 255.10\n",
    "kroner.csv": "id,x\n1,2551 kr\n2,900 kr\n",
    "unicode.txt": "city\tx\r\nKöln\t2500\r\nBonn\t900\r\n".encode("utf-16"),
    "western.csv": "city;x\r\nKöln;2500\r\nBonn;900\r\n".encode("cp1252"),
    "replacement.csv": "city,x\nK\ufffdln,2500\nBonn,900\n",
    "totals.csv": "id,x\n1,2500\n2,900\nTotal,3400\n",
    "_in.csv": "id,x\n1,2500\n2,900\n",
    "12:30.csv": "id,x\n1,2500\n2,900\n",
    "cases.csv": "id,x,ID\n1,2500,a\n2,900,b\n",
    "long.csv": f"id,x\n{'a' * 200_000},2500\nb,900\n",
}


@pytest.mark.parametrize("name", FILES)
def test_both_customers_get_their_own_score(saved, scored, name):
    assert scored(saved(FILES[name], name)).uplift.round().tolist() == [1, 0]


def test_a_spreadsheet_is_scored(scored, tmp_path):
    book = openpyxl.Workbook()
    for row in (["x", "day"], [2500, date(2026, 2, 1)], [900, date(2026, 1, 31)]):
        book.active.append(row)
    book.save(tmp_path / "in.xlsx")
    rows = scored(tmp_path / "in.xlsx")
    assert (rows.uplift.round().tolist(), rows.day[0]) == ([1, 0], date(2026, 2, 1))


@pytest.mark.parametrize(
    "condition", ["city = 'Bonn'", "at > timestamp '2024-02-01 02:00:00Z'", "rate > 1.5"]
)
def test_a_condition_sees_values_where_a_copy_keeps_text(saved, scored, condition):
    lines = [
        "x,city,at,rate",
        '2500, Bonn ,2024-01-31T23:30:00-05:00,"1,7"',
        '900,Ulm,2024-02-01T03:00:00+02:00,"1,2"',
    ]
    assert scored(saved("\n".join(lines)), "--where", condition).x.tolist() == [2500]


def test_copied_columns_keep_their_text_and_formulas_stay_text(saved, model):
    texts = [
        "1.10",
        "12345678.90",
        "1,2",
        "TRUE",
        "N/A",
        "2024-01-31T23:30:00-05:00",
        "9007199254740993",
        " a ",
    ]
    rows = [
        ["x", *"abcdefgh", "note"],
        ["2.500", *texts, "=1+1"],
        ["900", *texts[:6], "1.5", "", "+49 30 12"],
    ]
    path = saved("".join(";".join(row) + "\r\n" for row in rows))
    assert run("score", "--model", model, "--input", path, "--output", path, "--overwrite") == 0
    rows[1][-1] = "'=1+1"
    with path.open(newline="") as file:
        assert [row[:10] for row in csv.reader(file, delimiter=";")] == rows


@pytest.mark.parametrize(
    ("content", "features", "cause"),
    [
        ("x,treatment,outcome\n2.551,0,1\n900,1,0\n", "x", "may mean 2551 or 2.551"),
        ("x,treatment,outcome\n1,a,1\n2,\uff41,0\n", "x", "how a letter is encoded"),
        ("x,treatment,outcome\n$5,0,1\n€6,1,0\n", "x", "one unit"),
        (f"{(many := ','.join(f'x{i}' for i in range(5001)))}\nragged\n", many, "limit of 5,000 features"),
    ],
    ids=["two readings", "two spellings", "two units", "too many features"],
)
def test_training_stops_with_the_cause(saved, tmp_path, capsys, content, features, cause):
    assert (
        run("train", "--input", saved(content), "--feature-cols", features, "--output", tmp_path / "m") == 2
    )
    assert cause in capsys.readouterr().err
