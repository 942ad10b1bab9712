from functools import cache

import numpy as np
import pandas as pd
import pytest
import support

from spark_uplift.errors import InputError

FRAME = support.mixed(6000, 0, 3, binary=True)
OPTIONS = {"tree": {}, "forest": {"num_trees": 10}, "boosting": {"num_trees": 10}}
every_kind = pytest.mark.parametrize("kind", OPTIONS)


@cache
def fitted(kind):
    return getattr(support, kind)(FRAME.assign(x5=FRAME.weight), control=0, **OPTIONS[kind])


def predict(frame, kind="tree", **options):
    return fitted(kind).predict(frame.assign(x5=1.0), **options)


@every_kind
def test_the_columns_agree_with_each_other(kind):
    scored = predict(FRAME, kind)
    outcomes, effects = pd.DataFrame(list(scored.arm_outcome)), pd.DataFrame(list(scored.arm_uplift))
    assert list(scored) == fitted(kind).score_names(None) and list(outcomes) == ["0", "1", "2"]
    assert scored.uplift.equals(effects.max(axis=1)) and list(scored.best_arm) == list(
        outcomes.idxmax(axis=1)
    )
    np.testing.assert_allclose(outcomes[["1", "2"]].sub(outcomes["0"], axis=0), effects, atol=1e-12)
    assert outcomes.stack().between(0, 1).all() and scored.best_arm.nunique() > 1
    assert outcomes.to_numpy()[FRAME.index, FRAME.treatment].mean() == pytest.approx(
        FRAME.outcome.mean(), abs=0.03
    )


@every_kind
def test_a_row_scores_alike_alone_and_in_a_crowd(kind):
    scored = predict(FRAME, kind)
    for position in (0, FRAME.x3.isna().idxmax(), FRAME.x1.isna().idxmax(), 5999):
        pd.testing.assert_frame_equal(
            predict(FRAME.loc[[position]], kind), scored.loc[[position]], check_exact=True
        )
    assert list(predict(FRAME.head(0), kind)) == list(scored)


@every_kind
def test_importances_leave_out_noise(kind):
    frame = support.mixed(12_000, 0, 3)  # Continuous, so that x3's effect is plain to all three.
    fit = getattr(support, kind)
    importances = fit(frame.assign(x5=frame.weight), control=0, **OPTIONS[kind]).feature_importances
    assert importances.sum() == pytest.approx(1) and importances["x5"] < importances["x3"] / 2


def test_other_pandas_types_score_alike():
    other = FRAME.astype({"x1": "Float32", "x2": float, "x3": "category", "x4": "UInt8"}).rename(
        columns=str.upper
    )
    pd.testing.assert_frame_equal(predict(other[other.columns[::-1]]), predict(FRAME))


def test_unseen_values_follow_the_larger_child():
    frame = support.mixed(4000)
    for column, small, unseen in [
        ("x2", frame.x2 > 1, None),
        ("x2", frame.x2 < -1, None),
        ("x3", frame.x3 == "a", "z"),
    ]:
        model = support.tree(
            frame.assign(outcome=frame.outcome + 5 * frame.treatment * small), max_depth=1, adjust=False
        )
        assert (
            model.predict(frame.head(1).assign(**{column: unseen})).leaf[0] == model.segments().rows.idxmax()
        )


def test_a_tree_s_scores_are_its_segments():
    scored = predict(FRAME, interval=0.8)
    names = ["uplift", "uplift_lower", "uplift_upper", "best_arm"]
    expected = fitted("tree").segments(0.8).loc[scored.leaf, names].reset_index(drop=True)
    pd.testing.assert_frame_equal(scored[names], expected)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME.drop(columns="x2"), "no column 'x2'"),
        (FRAME.astype({"x2": str}), "'x2' holds string values"),
        (FRAME.head(2).assign(x3=["a", 1]), "'x3' holds mixed kinds of values"),
    ],
)
def test_a_frame_that_does_not_fit_is_refused(frame, message):
    with pytest.raises(InputError, match=message):
        predict(frame)


@pytest.mark.parametrize("kind", ["tree", "forest"])
@pytest.mark.parametrize("level", [95, 1, -0.5, "0.9"])
def test_an_interval_must_be_a_level(kind, level):
    with pytest.raises(InputError, match="interval must be"):
        predict(FRAME.head(1), kind, interval=level)
    with pytest.raises(InputError, match="interval must be"):
        fitted("tree").segments(level)


def test_boosting_s_intervals_widen_with_their_level():
    half, most = (predict(FRAME, "boosting", interval=level) for level in (0.5, 0.95))
    assert (half.uplift_lower < half.uplift).all()
    np.testing.assert_allclose(
        most.uplift_upper - most.uplift, 2.9058 * (half.uplift - half.uplift_lower), 1e-4
    )


@every_kind
@pytest.mark.parametrize(
    "frame",
    [
        support.mixed(30),
        support.mixed(600).assign(outcome=0.0),
        support.mixed(600).assign(outcome=7.5),
        support.mixed(600).assign(x1=np.nan, x2=1, x3="a", x4=0),
        support.mixed(600, binary=True).assign(outcome=lambda rows: rows.outcome * rows.treatment),
        support.mixed(600, binary=True).assign(outcome=lambda rows: rows.treatment * 1.0),
        support.mixed(5000, 0, 25).assign(outcome=lambda rows: (rows.id % 500 == 0) * 1.0),
    ],
    ids=[
        "30 rows",
        "no events",
        "one outcome",
        "flat features",
        "no control events",
        "all respond",
        "25 arms",
    ],
)
def test_thin_data_gives_finite_effects(kind, frame):
    scored = getattr(support, kind)(frame, control=0, **OPTIONS[kind]).predict(frame)
    assert np.isfinite(pd.DataFrame(list(scored.arm_outcome))).all(axis=None)
    means = frame.groupby("treatment").outcome.mean()
    assert scored.arm_uplift.map(lambda arms: arms["1"]).mean() == pytest.approx(means[1] - means[0], abs=0.3)
