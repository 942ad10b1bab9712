"""What must not change a model, and what must change it in a known way."""

import numpy as np
import pytest
import support

from spark_uplift.models.archive import to_bytes

KINDS = {"tree": {}, "forest": {"num_trees": 8}, "boosting": {"num_trees": 8}}
every_kind = pytest.mark.parametrize("kind", KINDS)


def fit(kind, frame, **options):
    return getattr(support, kind)(frame, **{"control": 0} | KINDS[kind] | options)


def effects(kind, frame, **options):
    model = fit(kind, frame, **options)
    return model.effects(support.bins_of(model, frame))


def confounded(frame):
    return frame[(frame.treatment == 0) | (frame.x2 > 0) | (frame.id % 3 == 0)]


@every_kind
@pytest.mark.parametrize(
    ("binary", "options"),
    [(True, {}), (False, {"id_col": "id"}), (False, {"weight_col": "weight"})],
    ids=["duplicates", "repeated ids", "weights"],
)
def test_row_order_and_blocks_change_no_byte(kind, binary, options):
    frame = confounded(support.mixed(9000 if binary else 3000, 1, 2 + binary, binary)).assign(
        id=lambda rows: rows.id // 2
    )
    model = fit(kind, frame, **options)
    shuffled = fit(kind, frame.sample(frac=1, random_state=0), batch_rows=333, scattered=True, **options)
    assert to_bytes(shuffled) == to_bytes(model)
    assert "Confounding was found" in model.notes[0] and model.feature_importances.any()


@every_kind
def test_the_arms_names_do_not_matter(kind):
    frame = support.mixed(2000, 2, 3)
    named = frame.assign(treatment=frame.treatment.map({0: "none", 1: "call", 2: "post"}))
    assert np.array_equal(
        effects(kind, named, control="none", adjust=False), effects(kind, frame, adjust=False)
    )


@pytest.mark.parametrize("kind", ["tree", "forest"])
def test_swapping_treatments_swaps_their_effects(kind):
    frame = support.mixed(3000, 2, 3)
    swapped = frame.assign(treatment=frame.treatment.map({0: 0, 1: 2, 2: 1}))
    expected = effects(kind, frame, id_col="id", adjust=False)
    np.testing.assert_allclose(
        effects(kind, swapped, id_col="id", adjust=False)[:, ::-1], expected, atol=1e-9
    )


@every_kind
@pytest.mark.parametrize("adjust", [False, True])
def test_flipping_the_treatment_negates_the_effect(kind, adjust):
    frame = support.mixed(2000, 3)
    expected = effects(kind, frame, id_col="id", adjust=adjust)
    np.testing.assert_allclose(
        -effects(kind, frame, id_col="id", adjust=adjust, control=1), expected, atol=1e-6
    )
    assert expected.std() > 0.1


@every_kind
@pytest.mark.parametrize("adjust", [False, True])
def test_effects_follow_the_outcome_s_scale_and_ignore_its_level(kind, adjust):
    frame = support.mixed(2000, 4)
    expected = effects(kind, frame, id_col="id", adjust=adjust)
    for scale, shift in [(1e-9, 0), (1, 1e9), (-1e12, 0)]:
        found = effects(kind, frame.assign(outcome=frame.outcome * scale + shift), id_col="id", adjust=adjust)
        np.testing.assert_allclose(found / scale, expected, atol=1e-4)


@every_kind
@pytest.mark.parametrize("adjust", [False, True])
def test_the_weights_scale_does_not_matter(kind, adjust):
    frame, options = support.mixed(2000, 5), {"id_col": "id", "weight_col": "weight", "adjust": adjust}
    found = effects(kind, frame.assign(weight=frame.weight * 1e-7), **options)
    np.testing.assert_allclose(found, effects(kind, frame, **options), atol=1e-6)


@pytest.mark.parametrize("kind", ["tree", "forest"])
def test_only_a_feature_s_order_matters(kind):
    frame, options = support.mixed(2000, 6), {"id_col": "id", "adjust": False}
    stretched = frame.assign(x1=np.exp(5 * frame.x1), x2=frame.x2 + 2**60, x3=frame.x3 + "!")
    assert np.array_equal(effects(kind, stretched, **options), effects(kind, frame, **options))


@pytest.mark.parametrize("kind", ["tree", "forest"])
def test_the_outcomes_of_weightless_rows_do_not_matter(kind):
    frame = support.mixed(3000, 7).assign(weight=lambda rows: rows.weight * (rows.id % 4 > 0))
    options = {"id_col": "id", "weight_col": "weight", "adjust": False}
    spoiled = frame.assign(outcome=frame.outcome.mask(frame.weight == 0, 9 * frame.treatment * frame.x2))
    np.testing.assert_allclose(effects(kind, spoiled, **options), effects(kind, frame, **options), atol=1e-7)


def test_an_outlier_in_one_leaf_costs_the_other_no_digits():
    frame = support.mixed(4000, 8)
    outlier = np.flatnonzero(support.buckets(frame.id) >= 128)[0]
    spoiled = frame.assign(outcome=frame.outcome.mask(frame.index == outlier, 1e9))
    options = {"id_col": "id", "adjust": False, "max_depth": 1, "interval": 0.9}
    one, other = (fit("tree", rows, **options).predict(frame) for rows in (frame, spoiled))
    apart, columns = one.leaf != one.leaf[outlier], ["uplift", "uplift_lower", "uplift_upper"]
    assert apart.any()
    np.testing.assert_allclose(other.loc[apart, columns], one.loc[apart, columns], atol=1e-4)
