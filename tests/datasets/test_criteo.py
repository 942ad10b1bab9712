import gzip

import numpy as np
import pandas as pd
import pytest

from spark_uplift import InputError
from spark_uplift.datasets import local, read_criteo

FEATURES = [f"f{j}" for j in range(12)]
COLUMNS = [*FEATURES, "treatment", "conversion", "visit", "exposure"]
# The dominant value, its share, the mean, the standard deviation and the other end of the range.
PUBLISHED = {
    "f0": (12.616, 0.265, 19.620, 5.377, 26.745),
    "f1": (10.060, 0.988, 10.070, 0.105, 16.344),
    "f2": (8.214, 0.522, 8.447, 0.299, 9.052),
    "f3": (4.680, 0.819, 4.179, 1.337, -8.398),
    "f4": (10.281, 0.957, 10.339, 0.343, 21.124),
    "f5": (4.115, 0.947, 4.029, 0.431, -9.012),
    "f6": (0.294, 0.265, -4.155, 4.578, -31.430),
    "f7": (4.834, 0.947, 5.102, 1.205, 11.998),
    "f8": (3.972, 0.522, 3.934, 0.057, 3.635),
    "f9": (13.190, 0.795, 16.028, 7.019, 75.295),
    "f10": (5.300, 0.957, 5.333, 0.168, 6.474),
    "f11": (-0.169, 0.986, -0.171, 0.023, -1.384),
}


@pytest.fixture(scope="module")
def table():
    return local("criteo_like", 1_000_000)


@pytest.mark.parametrize("name", FEATURES)
def test_a_feature_has_its_published_statistics(table, name):
    mode, share, mean, sd, far_end = PUBLISHED[name]
    column = table[name]
    assert column.mode()[0] == pytest.approx(mode, abs=0.001)
    assert (column == column.mode()[0]).mean() == pytest.approx(share, abs=0.002)
    assert column.mean() == pytest.approx(mean, abs=0.005 * sd)
    assert column.std() == pytest.approx(sd, rel=0.03)
    assert 0.9 < ((column - mode) / (far_end - mode)).max() < 1.0001


def test_paired_features_leave_their_dominant_values_together(table):
    dominant = table[FEATURES] == table[FEATURES].mode().iloc[0]
    for first, second in [("f0", "f6"), ("f2", "f8"), ("f4", "f10"), ("f5", "f7")]:
        assert (dominant[first] == dominant[second]).all()


def test_the_arms_have_their_published_rates(table):
    assert list(table) == ["id", *COLUMNS, "true_uplift"]
    assert table.treatment.mean() == pytest.approx(0.85, abs=0.0015)
    arms = table.groupby("treatment")[["visit", "conversion", "exposure"]]
    published = np.array([[0.038201, 0.0019376, 0], [0.048543, 0.0030895, 0.036037]])
    assert ((arms.mean() - published).abs() <= 4 * arms.sem()).all(axis=None)
    assert (table.conversion <= table.visit).all()


def test_true_uplift_varies_and_is_the_effect_on_visits(table):
    assert table.true_uplift.mean() == pytest.approx(0.010342, abs=0.0002)
    assert table.true_uplift.std() > 0.02
    error = table.visit * np.where(table.treatment, 1 / 0.85, -1 / 0.15) - table.true_uplift
    bands = error.groupby(np.digitize(table.true_uplift, [0.005, 0.05, 0.2]))
    assert (bands.mean().abs() < 4 * bands.sem()).all()


def test_the_reader_takes_gzip_and_any_order_of_columns(spark, tmp_path):
    expected = local("criteo_like", 20)[COLUMNS]
    path = tmp_path / "criteo.csv.gz"
    path.write_bytes(gzip.compress(expected[COLUMNS[::-1]].to_csv(index=False).encode()))
    found = read_criteo(spark, path)
    assert found.dtypes == [(name, "double" if name in FEATURES else "int") for name in COLUMNS]
    np.testing.assert_array_equal(found.collect(), expected)


def test_the_reader_refuses_other_files(spark, tmp_path):
    path = tmp_path / "other.csv"
    with pytest.raises(InputError, match="cannot read"):
        read_criteo(spark, path)
    path.write_text("age,visit\n30,1\n")
    with pytest.raises(InputError, match="Its first line has 'age', 'visit'"):
        read_criteo(spark, path)


def test_a_malformed_line_is_not_read_as_nulls(spark, tmp_path):
    path = tmp_path / "cut.csv"
    path.write_text(",".join(COLUMNS) + "\n1.0,2.0\n")
    with pytest.raises(Exception, match=r"(?i)malformed|FAILED_READ_FILE"):
        read_criteo(spark, path).collect()


def test_the_reader_agrees_with_pandas_on_real_rows(spark, real_data):
    path = real_data / "criteo_uplift_1k.csv"
    expected = pd.read_csv(path, float_precision="round_trip")
    np.testing.assert_array_equal(read_criteo(spark, path).collect(), expected)
