import unicodedata

import numpy as np
import pyarrow as pa
import pytest
import support
from hypothesis import given
from hypothesis import strategies as st

from spark_uplift.bins import spellings
from spark_uplift.bins.cuts import learn_bins
from spark_uplift.bins.features import Binner, Feature, InputColumn
from spark_uplift.bins.layout import MISSING_BIN, OTHER_BIN
from spark_uplift.errors import InputError
from spark_uplift.models.unknown_levels import unknown_levels
from spark_uplift.tables.frames import as_table

CITY = InputColumn("city", "string", True)
TEXTS = st.lists(st.none() | st.text("oö\u0308\u0323 \u00a0\u202f", max_size=3), min_size=1, max_size=30)


def learned(texts):
    return learn_bins([CITY], [pa.array(texts, pa.string())], np.ones(len(texts), int), 255)


def bins(binner, values):
    return binner.bin([values if isinstance(values, pa.Array) else pa.array(values, pa.string())])[0].tolist()


def looks(text):
    return "".join(" " if c.isspace() else c for c in unicodedata.normalize("NFD", text))


@given(TEXTS, TEXTS)
def test_texts_share_a_bin_exactly_when_they_look_alike(trained, scored):
    binner = learned(trained)
    levels = [looks(level) for level in binner.features[0].cuts]
    assert sorted(levels) == sorted({looks(text) for text in trained if text is not None})
    assert bins(binner, scored) == [
        MISSING_BIN if text is None else levels.index(looks(text)) + 2 if looks(text) in levels else OTHER_BIN
        for text in scored
    ]
    assert learned(trained[::-1]) == binner


def test_a_level_is_counted_in_all_its_spellings_and_named_by_the_commonest():
    texts = ["Köln"] * 2 + ["Ko\u0308ln"] * 3 + ["Bonn"] * 4
    assert learn_bins([CITY], [pa.array(texts)], np.ones(9, int), 2).features[0].cuts == ("Ko\u0308ln",)


def test_mixed_spellings_train_the_model_that_one_spelling_does():
    frame = support.mixed(2000).replace({"x3": {"b": "Köln am Rhein"}})
    mixed = frame.assign(
        x3=frame.x3.mask((frame.x3 == "Köln am Rhein") & (frame.id % 3 == 0), "Ko\u0308ln\u00a0am Rhein")
    )
    plain, other = (support.tree(rows, id_col="id", max_depth=3) for rows in (frame, mixed))
    assert "Köln" in repr(plain) and other.predict(mixed).equals(plain.predict(frame))


def test_two_spellings_that_a_model_learned_as_two_levels_stay_two():
    levels = ("a\u00a0o\u0308", "a ö", "b\u00a0c", "b\u202fc")
    binner = Binner((CITY,), (Feature("city", "city", "string", True, levels),))
    assert bins(binner, [*levels, "a o\u0308", "b c"]) == [2, 3, 4, 5, 3, 4]


@pytest.mark.parametrize("text_type", [pa.string(), pa.large_string()])
@pytest.mark.parametrize("n_rows", [0, 2, 50])
def test_encoded_text_is_binned_as_plain_text_is(text_type, n_rows):
    dictionary = pa.array(["Ko\u0308ln", None, "Bonn", "Oslo", "Bonn"], text_type)
    codes = pa.array([4, None, 0, 1, 2, 3] * 10, pa.int8())
    encoded, binner = (
        pa.DictionaryArray.from_arrays(codes, dictionary).slice(1, n_rows),
        learned(["Köln", "Bonn"]),
    )
    assert bins(binner, encoded) == ([2, MISSING_BIN, 3, MISSING_BIN, 2, OTHER_BIN] * 10)[1 : 1 + n_rows]


def test_a_text_is_normalised_once_however_many_rows_have_it(monkeypatch):
    binner, seen = learned(["Köln", "Bonn"]), []
    assert binner.features[0].keys == ("Bonn", "Köln")
    monkeypatch.setattr(spellings, "normal_spelling", lambda text: seen.append(text) or text)
    bins(binner, ["Köln", "Ko\u0308ln", "Oslo", "Bonn", None] * 100)
    assert seen == ["Ko\u0308ln"]


LEARNED = [
    ("city", "string", True, ("Bonn", "Köln")),
    ("store", "integer", True, (1, 2)),
    ("age", "integer", False, (30,)),
]
BINNER = Binner(
    tuple(InputColumn(name, kind, categorical) for name, kind, categorical, _ in LEARNED),
    tuple(Feature(name, name, *rest) for name, *rest in LEARNED),
)
NEW_ROWS = pa.table(
    {"CITY": ["Ko\u0308ln", "Oslo", None, "bonn"], "store": [1, 2, 9, None], "age": [20, 20, 40, 40]}
)


def test_unknown_levels_are_counted_over_every_batch():
    assert unknown_levels(as_table(pa.concat_tables([NEW_ROWS] * 3)), BINNER) == {"city": 6, "store": 3}
    assert unknown_levels(as_table(NEW_ROWS.slice(0, 2)), BINNER) == {"city": 1}
    assert unknown_levels(as_table(NEW_ROWS.slice(0, 0)), BINNER) == {}
    assert unknown_levels(as_table(NEW_ROWS.set_column(0, "city", pa.nulls(4))), BINNER) == {"store": 1}
    with pytest.raises(InputError, match="'store' holds string"):
        unknown_levels(as_table(NEW_ROWS.set_column(1, "store", NEW_ROWS["CITY"])), BINNER)


def test_spark_counts_the_same_unknown_levels(spark):
    df = spark.createDataFrame([tuple(row.values()) for row in NEW_ROWS.to_pylist()], NEW_ROWS.column_names)
    assert unknown_levels(as_table(df.repartition(2)), BINNER) == {"city": 2, "store": 1}
