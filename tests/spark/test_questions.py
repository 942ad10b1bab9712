"""Rules, groups, scores, folds and strata are the same in Spark as in one process."""

import pandas as pd
import pytest
from support import mixed

import spark_uplift as su
from spark_uplift.models.archive import to_bytes

FEATURES = ["x2", "x3", "x4"]


@pytest.fixture(scope="module")
def both(spark):
    rows = mixed(2000).drop(columns="x1")
    return rows, spark.createDataFrame(rows.sample(frac=1, random_state=0)).coalesce(2)


def in_order(df):
    return df.toPandas().sort_values("id", ignore_index=True)


def test_rules_on_the_cluster_and_their_sql(both):
    (rows, df), settings = both, {"cost": "weight", "value": 20, "adjust": False}
    local = su.PolicyTree(FEATURES, **settings).fit(rows)
    model = su.PolicyTree(FEATURES, execution="cluster", **settings).fit(df)
    assert len(local.rules()) > 1 and to_bytes(model.local) == to_bytes(local.local)
    found = in_order(model.transform(df).selectExpr("id", "action", f"{model.to_sql()} AS by_sql"))
    assert found.action.tolist() == found.by_sql.tolist() == local.transform(rows).action.tolist()


def test_groups_and_scores(both):
    rows, df = both
    pd.testing.assert_frame_equal(*(su.group_effects(table, ["x3", "x4"]) for table in both))
    pd.testing.assert_frame_equal(in_order(su.effect_scores(df, FEATURES)), su.effect_scores(rows, FEATURES))


def test_folds_and_strata(both):
    rows, df = both
    tree = su.UpliftTree(feature_cols=FEATURES, id_col="id", adjust=False)
    remote, local = su.cross_predict(tree, df, 2), su.cross_predict(tree, rows, 2)
    assert remote.columns == list(local) and in_order(remote).uplift.equals(local.uplift)
    remote, local = (su.train_test_split(table, id_col="id", stratify_cols=["x3"])[1] for table in (df, rows))
    assert remote.columns == list(local) and in_order(remote).id.tolist() == local.id.tolist()
