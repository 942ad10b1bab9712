"""Reading what a model predicted, and what each treatment is worth and costs, as Spark columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_uplift.errors import InputError, find_name, listing, suggestion
from spark_uplift.evaluation.arguments import checked_number
from spark_uplift.evaluation.snapshot import Rule
from spark_uplift.experiment.arms import arm_name
from spark_uplift.spark.columns import find_column, numeric_column, quoted

ScoreColumns = str | Mapping[Any, str]  # One column, or one for each treatment.
Amount = float | str  # A number, or the name of a column.
AmountByArm = Amount | Mapping[Any, Amount]

MODEL_OUTPUT = ("uplift", "best_arm", "arm_uplift", "arm_outcome", "leaf", "uplift_lower", "uplift_upper")
_LARGEST = 1e100


def has_column(df: DataFrame, name: str) -> bool:
    return name.casefold() in {column.casefold() for column in df.columns}


def column_names(given: Sequence[ScoreColumns | None]) -> list[str]:
    """The columns that these arguments name. Anything but a name, a dict of names or None is refused."""
    names = [name for one in given for name in (one.values() if isinstance(one, Mapping) else [one])]
    for name in names:
        if not isinstance(name, str | None):
            raise InputError(f"Give a column by its name, not as {name!r}.")
    return [name for name in names if name]


def model_facts(df: DataFrame, score_col: ScoreColumns) -> dict[str, Any]:
    """What `transform` recorded about the model behind this score. Empty for any other column."""
    if not column_names([score_col]):
        raise InputError("score_col must name a column.")
    if not isinstance(score_col, str):
        return {}
    return dict((df.schema[find_name(score_col, df.columns)].metadata or {}).get("spark_uplift", {}))


def is_map(df: DataFrame, name: str) -> bool:
    """A map that was saved in a JSON file comes back as a struct, and from CSV or a database as text."""
    return has_column(df, name) and isinstance(
        find_column(df, name)[1], T.MapType | T.StructType | T.StringType
    )


def _map_column(df: DataFrame, name: str) -> Column:
    column, data_type = find_column(df, name)
    if isinstance(data_type, T.MapType):
        return column
    return F.from_json(
        F.to_json(column) if isinstance(data_type, T.StructType) else column, "map<string,double>"
    )


def map_keys(df: DataFrame, name: str) -> list[str]:
    column = _map_column(df, name)
    first = df.filter(column.isNotNull()).select(F.map_keys(column)).first()
    return sorted(first[0]) if first else []


def _finite_rule(column: Column, name: str, lowest: float = -_LARGEST) -> Rule:
    valid = f"double({quoted(name)}) BETWEEN {lowest} AND {_LARGEST}"
    fault = "null, NaN or infinite" if lowest else "null, negative or not finite"
    mend = f"Mend those rows, or leave them out with df.filter({valid!r})."
    return Rule(column.between(lowest, _LARGEST), f"Column {name!r} is {fault}", mend)


def finite_column(df: DataFrame, name: str, rules: list[Rule], lowest: float = -_LARGEST) -> Column:
    """A column of numbers. The rule that it must satisfy is added to `rules`."""
    column = numeric_column(df, name)
    rules.append(_finite_rule(column, name, lowest))
    return column


def _map_entries(df: DataFrame, name: str, arms: Sequence[str], rules: list[Rule]) -> list[Column]:
    by_arm = _map_column(df, name)
    entries = [by_arm[arm].cast("double") for arm in arms]
    rules.extend(
        Rule(
            entry.between(-_LARGEST, _LARGEST),
            f"Column {name!r} has no finite value for the arm {arm!r}",
            "Score with a model that was trained on this arm, or leave the arm out.",
        )
        for arm, entry in zip(arms, entries, strict=True)
    )
    return entries


def _by_treatment(name: str, given: Mapping[Any, Any], treatments: Sequence[str]) -> list[Any]:
    named = {arm_name(arm): value for arm, value in given.items()}
    for arm in named.keys() - set(treatments):
        raise InputError(f"{name} names {arm!r}, which is not a treatment. {suggestion(arm, treatments)}")
    if missing := [arm for arm in treatments if arm not in named]:
        raise InputError(f"{name} lacks {listing(missing)}. Give an entry for every treatment.")
    return [named[arm] for arm in treatments]


def uses_arm_uplift(df: DataFrame, score_col: ScoreColumns) -> bool:
    return isinstance(score_col, str) and score_col.casefold() == "uplift" and is_map(df, "arm_uplift")


def read_effects(
    df: DataFrame, score_col: ScoreColumns, treatments: Sequence[str], rules: list[Rule]
) -> tuple[list[Column], Column]:
    """The predicted effect of each treatment, and the one score that ranks the rows.

    A score that does not tell the treatments apart is the only entry of the list.
    """
    if not isinstance(score_col, str):
        effects = [
            finite_column(df, name, rules) for name in _by_treatment("score_col", score_col, treatments)
        ]
        return effects, greatest(effects)
    score = finite_column(df, score_col, rules)
    if not uses_arm_uplift(df, score_col):
        return [score], score
    known = model_facts(df, score_col).get("arms", [])[1:] or map_keys(df, "arm_uplift")
    if set(treatments) < set(known):  # `uplift` may be the effect of an arm that these rows never had.
        effects = _map_entries(df, "arm_uplift", treatments, rules)
        return effects, greatest(effects)
    return (_map_entries(df, "arm_uplift", treatments, rules) if len(treatments) > 1 else [score]), score


def greatest(columns: Sequence[Column]) -> Column:
    return F.greatest(*columns) if len(columns) > 1 else columns[0]


def best_treatment(columns: Sequence[Column]) -> Column:
    """The position, from 1, of the first greatest column."""
    if len(columns) == 1:
        return F.lit(1)
    # The array_position of pyspark 3.5 cannot look for a column.
    return F.call_function("array_position", F.array(*columns), greatest(columns))


def pick(columns: Sequence[Column], position: Column) -> Column:
    """The column at a position counted from 1; null elsewhere."""
    return F.get(F.array(*columns), (position - 1).cast("int"))


def read_amount(df: DataFrame, name: str, amount: Amount, rules: list[Rule]) -> Column:
    if isinstance(amount, str):
        return finite_column(df, amount, rules, lowest=0)
    return F.lit(checked_number(name, amount))


def _read_amounts(
    df: DataFrame, name: str, amounts: AmountByArm, arms: Sequence[str], rules: list[Rule]
) -> list[Column]:
    if not isinstance(amounts, Mapping):
        return [read_amount(df, name, amounts, rules)] * (len(arms) - 1)
    amounts = {arm: amount for arm, amount in amounts.items() if (arm_name(arm), amount) != (arms[0], 0)}
    return [read_amount(df, name, amount, rules) for amount in _by_treatment(name, amounts, arms[1:])]


@dataclass(frozen=True)
class Prices:
    """Lists have one column for each treatment."""

    value: Column  # Of one unit of the outcome.
    upfront: list[Column]
    on_conversion: list[Column] | None  # Paid for each unit of the outcome under that treatment.
    expected: list[Column]  # Upfront, plus the predicted payment on conversion.

    def nets(self, effects: Sequence[Column], costs: Sequence[Column]) -> list[Column]:
        return [self.value * effect - cost for effect, cost in zip(effects, costs, strict=True)]


def read_prices(
    df: DataFrame,
    arms: Sequence[str],
    value: Amount,
    cost: AmountByArm,
    conversion_cost: AmountByArm | None,
    rules: list[Rule],
) -> Prices:
    worth, upfront = read_amount(df, "value", value, rules), _read_amounts(df, "cost", cost, arms, rules)
    if conversion_cost is None:
        return Prices(worth, upfront, None, upfront)
    if not is_map(df, "arm_outcome"):
        raise InputError(
            "conversion_cost needs each arm's predicted outcome, in the map column 'arm_outcome' that "
            "transform adds. Keep that column, or put the expected cost in a column and pass it as cost."
        )
    discounts = _read_amounts(df, "conversion_cost", conversion_cost, arms, rules)
    outcomes = _map_entries(df, "arm_outcome", arms[1:], rules)
    expected = [
        fixed + discount * F.greatest(outcome, F.lit(0.0))
        for fixed, discount, outcome in zip(upfront, discounts, outcomes, strict=True)
    ]
    return Prices(worth, upfront, discounts, expected)
