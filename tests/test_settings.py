"""No parameter is ignored, and none takes nonsense."""

from dataclasses import fields
from functools import cache

import numpy as np
import pytest
import support

from spark_uplift.errors import InputError
from spark_uplift.experiment.arms import order_arms
from spark_uplift.settings import BoostingSettings, ForestSettings, TreeSettings

SETTINGS = {"tree": TreeSettings, "forest": ForestSettings, "boosting": BoostingSettings}
BASES = {"tree": {"prune": False}, "forest": {"num_trees": 6}, "boosting": {"num_trees": 6}}
# For each parameter, another value, and any settings without which it has no meaning.
CHANGES = {
    "feature_cols": (["x1", "x2"], {}),
    "categorical_cols": (["x5"], {}),
    "treatment_col": ("reversed_treatment", {}),
    "outcome_col": ("weight", {}),
    "control": (1, {}),
    "higher_is_better": (False, {}),
    "prefix": ("a_", {}),
    "id_col": ("id", {}),
    "weight_col": ("weight", {}),
    "propensity_col": ("propensity", {}),
    "adjust": (True, {}),
    "adjust_cols": (["day"], {"adjust": True}),
    "calibrate": (True, {}),
    "max_depth": (1, {}),
    "min_samples_leaf": (300, {}),
    "min_samples_arm": (80, {}),
    "max_bins": (3, {}),
    "seed": (1, {}),
    "criterion": ("it", {}),
    "honest": (False, {}),
    "normalize": (False, {"criterion": "chi2", "min_samples_arm": 5}),
    "control_emphasis": (0.2, {"criterion": "kl"}),
    "n_reg": (50.0, {"criterion": "cts"}),
    "interval": (0.9, {}),
    "prune": (True, {}),
    "num_trees": (9, {}),
    "subsample": (0.3, {}),
    "max_features": (1, {}),
    "learning_rate": (0.5, {}),
}


@cache
def experiment():
    frame = support.mixed(4000, 0, 3, binary=True)
    flipped = (frame.x2 > 0) & (frame.x1 > 2) & (frame.treatment > 0)  # An interaction, which needs trees.
    return frame.assign(
        x5=frame.x3.map({level: code for code, level in enumerate("abcdef")}),
        x3=0,
        day=frame.id % 7,
        outcome=frame.outcome.mask(flipped, 1 - frame.outcome),
        reversed_treatment=2 - frame.treatment,
        propensity=(frame.treatment + 2) / 9 * (0.8 + frame.weight / 8),
    )


def scores(kind, options):
    model = getattr(support, kind)(experiment(), **{"control": 0, "adjust": False} | BASES[kind] | options)
    return model.predict(experiment().head(300))


@cache
def base_scores(kind, needs):
    return scores(kind, dict(needs))


@pytest.mark.parametrize(
    ("kind", "name"),
    # `execution` is there to change nothing, and `randomized` to refuse.
    [
        (kind, spec.name)
        for kind, cls in SETTINGS.items()
        for spec in fields(cls)
        if spec.name not in ("execution", "randomized")
    ],
)
def test_every_parameter_changes_the_scores(kind, name):
    value, needs = CHANGES[name]
    assert not scores(kind, needs | {name: value}).equals(base_scores(kind, tuple(needs.items())))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feature_cols": []}, "feature_cols is required"),
        ({"feature_cols": "age"}, r"such as \['age'\]"),
        ({"feature_cols": ["age", "Age"]}, "more than once"),
        ({"feature_cols": ["Outcome"]}, "is the outcome_col"),
        ({"id_col": "age"}, "is the id_col"),
        ({"adjust_cols": ["Treatment"]}, "cannot be in adjust_cols"),
        ({"adjust_cols": ["day"], "adjust": False}, "no effect"),
        ({"outcome_col": "treatment"}, "both treatment_col and outcome_col"),
        ({"categorical_cols": ["aeg"]}, "Did you mean 'age'"),
        ({"criterion": "KL"}, "Did you mean 'kl'"),
        ({"max_depth": 2.5}, "whole number"),
        ({"max_depth": True}, "whole number"),
        ({"max_bins": 256}, "from 2 to 255"),
        ({"honest": "false"}, "true or false"),
        ({"subsample": float("nan")}, "subsample must be from"),
        ({"max_features": 2.0}, "share above 1"),
        ({"seed": None}, "whole number"),
    ],
)
def test_nonsense_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        ForestSettings(**{"feature_cols": ["age"]} | options)


def test_numpy_values_become_plain_ones():
    settings = ForestSettings(feature_cols=np.array(["age"]), max_depth=np.int64(3), honest=np.False_)
    assert [type(value) for value in (settings.feature_cols[0], settings.max_depth, settings.honest)] == [
        str,
        int,
        bool,
    ]


@pytest.mark.parametrize(("given", "count"), [(None, 4), (1, 1), (1.0, 10), (0.3, 3), (0.001, 1), (99, 10)])
def test_max_features_is_a_count_or_a_share(given, count):
    assert ForestSettings(feature_cols=["age"], max_features=given).features_per_node(10, 4) == count


@pytest.mark.parametrize(
    ("found", "control", "expected"),
    [
        ([1, 0], None, [0, 1]),
        ([True, False], None, [False, True]),
        ([10, 2, 3], "3", [3, 2, 10]),
        ("cab", "B ", [*"bac"]),
    ],
)
def test_the_control_comes_first(found, control, expected):
    assert order_arms(found, control, "arm") == expected


@pytest.mark.parametrize(
    ("found", "control", "message"),
    [
        ([], None, "no rows"),
        ([1], None, "only the arm '1'"),
        ([1, 2], None, "Set control"),
        ("ab", "c", "not among the arms"),
        (["Control", "control ", "B"], "B", "differ only in letter case"),
        ([" ", "a"], "a", "blank"),
        (range(101), 0, "more than 100 values"),
    ],
)
def test_unusable_arms_are_refused(found, control, message):
    with pytest.raises(InputError, match=message):
        order_arms(found, control, "arm")
