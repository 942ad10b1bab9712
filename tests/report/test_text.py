import re

import numpy as np
import pandas as pd
import pytest
import support

from spark_uplift.bins.features import Feature
from spark_uplift.bins.layout import N_BINS
from spark_uplift.report.tree_text import OutlineNode, describe_bins, tree_html, tree_text


def described(kind, cuts, bins, categorical=False, has_nulls=True):
    feature = Feature("x", "x", kind, categorical or kind == "string", tuple(cuts), has_nulls)
    return describe_bins(feature, np.isin(np.arange(N_BINS), list(bins)))


@pytest.mark.parametrize(
    ("kind", "cuts", "bins", "expected"),
    [
        ("number", [0.5, 2.0], [1], "x <= 0.5"),
        ("number", [0.5, 2.0], [2], "0.5 < x <= 2"),
        ("number", [0.5, 2.0], [0, 3], "(x > 2 or null)"),
        ("number", [0.5, 2.0], [0], "x is null"),
        ("number", [0.5, 2.0], [1, 2, 3], "x is not null"),
        ("integer", [2**60 + 1], [1], "x <= 1152921504606846977"),
        ("boolean", [0], [2], "x = true"),
        ("date", [19_000], [2], "x > 2022-01-08"),
        ("timestamp", [86_400_000_000], [1], "x <= 1970-01-02 00:00:00"),
        ("string", "abc", [2], "x = 'a'"),
        ("string", "abc", [0, 2, 4], "(x in ('a', 'c') or null)"),
        ("string", "abc", [1, 3], "x not in ('a', 'c')"),
        ("string", ["", "O'Brien\n"], [1, 2], 'x != "O\'Brien\\n"'),
        ("string", "abcdefghij", range(2, 12), "x in ('a', 'b', 'c', 'd', 'e', 'f', 'g', 'h' and 2 more)"),
    ],
)
def test_bins_in_words(kind, cuts, bins, expected):
    assert described(kind, cuts, bins) == expected


def test_numeric_levels_and_nulls_that_training_never_met():
    assert described("integer", [3, 10, 12], [0, 2, 3], categorical=True, has_nulls=False) == "x in (3, 10)"


def selected(rule, frame):
    """The rows that a printed rule picks, read as a pandas query."""
    chosen = pd.Series(True, frame.index)
    for condition in rule.split(" and "):
        null = frame[re.search(r"x\d", condition)[0]].isna()
        if condition.endswith("is null") or condition.endswith("is not null"):
            chosen &= null == condition.endswith("is null")
        elif condition.endswith(" or null)"):
            chosen &= null | frame.eval(condition[1:-9].replace(" = ", " == "))
        else:
            chosen &= ~null & frame.eval(condition.replace(" = ", " == "))
    return chosen


@pytest.mark.parametrize("seed", range(3))
def test_each_printed_rule_picks_the_rows_of_its_leaf(seed):
    frame = support.mixed(5000, seed).assign(x5=lambda rows: rows.weight * 1e-5)
    model = support.tree(frame, honest=False, prune=False, adjust=False, max_depth=5)
    leaf, segments = model.predict(frame).leaf, model.segments()
    assert len(segments) > 15 and segments.rows.sum() == len(frame)
    for segment in segments.itertuples():
        assert selected(segment.rule, frame).equals(leaf == segment.leaf), segment.rule


def node(depth, condition, effect, leaf=None):
    return OutlineNode(
        depth, condition, condition, (600, 700), 0.1, (effect,), (effect - 0.02,), (effect + 0.02,), leaf
    )


def test_the_printed_tree():
    outline = [
        node(0, "all rows", 0.05),
        node(1, "age <= 30", 0.1),
        node(2, "new = false", -0.01, 0),
        node(2, "new = true", 0.2, 1),
        node(1, "age > 30", 0.0, 2),
    ]
    assert tree_text(outline, ["none", "mail"]).splitlines() == [
        "segment            leaf   rows           effect of mail",
        "all rows                 1,300  +0.050 [+0.030, +0.070]",
        "├─ age <= 30             1,300  +0.100 [+0.080, +0.120]",
        "│  ├─ new = false     0  1,300  -0.010 [-0.030, +0.010]",
        "│  └─ new = true      1  1,300  +0.200 [+0.180, +0.220]",
        "└─ age > 30           2  1,300  +0.000 [-0.020, +0.020]",
    ]


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_the_printed_effect_keeps_its_digits_at_any_scale(scale):
    frame = support.mixed(1000)
    model = support.tree(
        frame.assign(outcome=(frame.outcome + frame.treatment) * scale), max_depth=0, adjust=False
    )
    printed = re.search(r"all rows +0 +[\d,]+ +(\S+)", repr(model))[1]
    assert float(printed.replace(",", "")) == pytest.approx(model.segments().uplift[0], rel=0.01, abs=0)


def test_users_words_stay_text_in_html():
    page = tree_html("<i>", [node(0, "x = '<script>'", 0.1, 0)], ["a", "<u>"], ["<s>"])
    assert set(re.findall(r"<(\w+)", page)) == {"p", "b", "table", "tr", "th", "td"}
    assert "&lt;script&gt;" in page
