"""Choosing an action for each row, for the most expected net value within a budget."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from spark_uplift.errors import InputError, listing, refuse_taken, require_frame
from spark_uplift.evaluation import scores
from spark_uplift.evaluation.arguments import checked_number, checked_roles
from spark_uplift.evaluation.identity import content_hash, content_order, id_rule, spare_name, stable_count
from spark_uplift.evaluation.scores import Amount, AmountByArm, ScoreColumns
from spark_uplift.evaluation.snapshot import Rule, enforce, snapshot
from spark_uplift.experiment.arms import arm_name
from spark_uplift.policy.knapsack import ROUNDING, Cutoff, Purse, choose_arms, find_cutoff, list_steps
from spark_uplift.spark.columns import find_column, id_hash
from spark_uplift.spark.session import plain_errors
from spark_uplift.tables.spark.udfs import RowUdf

_TOTALS = ["action", "rows", "spend", "net_gain"]


@plain_errors()
def allocate(
    scored: DataFrame,
    cost: AmountByArm,
    value: Amount = 1.0,
    budget: float | None = None,
    id_col: str | None = None,
    *,
    conversion_cost: AmountByArm | None = None,
    score_col: ScoreColumns = "uplift",
    control: Any = None,
) -> DataFrame:
    """Add a column `action`: the arm to give each row, or the control's name for no treatment.

    A treatment's net gain is `value` times its predicted effect, less its cost. No row gets a treatment
    without a net gain, so part of the budget may stay unspent.

    Args:
        scored: What a model's `transform` returned, or any frame with predicted effects.
        cost: Of treating a row: a number, a column's name, or a dict of either by treatment.
        value: Of one unit of the outcome: a number or a column's name.
        budget: The most to spend in all. None is no limit.
        id_col: Breaks ties: the smallest integer first, other types in the order of a hash. Without
            it, a hash of the whole row does.
        conversion_cost: Like `cost`, but paid only for each unit of the outcome, as a discount is. The
            budget then limits the expected spend.
        score_col: The predicted effect, or a dict of columns by treatment.
        control: The name for no treatment, if the frame does not tell it.

    The result is lazy: it applies the cutoff found now to `scored` when it is read. Write it out before
    the source changes.
    """
    require_frame("allocate", scored)
    refuse_taken(scored.columns, ["action"])
    arms = _find_arms(scored, score_col, cost, control)
    rules = [] if id_col is None else [id_rule(scored, id_col)]
    nets, costs = _nets_and_costs(scored, arms, score_col, value, cost, conversion_cost, rules)
    names = F.array(*map(F.lit, arms))
    if budget is None:
        enforce(scored, rules)
        arm = F.when(scores.greatest(nets) > 0, scores.best_treatment(nets)).otherwise(0)
        return scored.withColumn("action", names[arm])

    purse = Purse(checked_number("budget", budget), len(nets))
    columns: dict[str, Column] = {}
    for i, (net, price) in enumerate(zip(nets, costs, strict=True), 1):
        columns |= {f"net{i}": net, f"cost{i}": price}
    # Last, because `RowUdf.added_to` is quick only if its first input can be null, and a hash cannot.
    columns["tie"] = _tie_breaker(scored, id_col)
    # The cutoff keeps to the budget only if every read gives the same rows.
    key = F.xxhash64(*columns.values())
    # A model's scores follow from the rows, and are dear to repeat.
    if scores.model_facts(scored, score_col):
        key = content_hash(scored, scores.MODEL_OUTPUT) if id_col is None else columns["tie"]
    n_rows = stable_count(scored, key)
    with snapshot(scored, n_rows, columns, rules, partial(list_steps, purse=purse)) as steps:
        cutoff = find_cutoff(steps, purse) if n_rows else None
    return _up_to_cutoff(scored, columns, purse, cutoff, names)


def totals_by_action(
    audience: DataFrame,
    cost: AmountByArm,
    value: Amount = 1.0,
    *,
    conversion_cost: AmountByArm | None = None,
    score_col: ScoreColumns = "uplift",
    control: Any = None,
) -> pd.DataFrame:
    """The rows, expected spend and expected net gain of each action in what `allocate` returned."""
    arms = _find_arms(audience, score_col, cost, control)
    nets, costs = _nets_and_costs(audience, arms, score_col, value, cost, conversion_cost, [])
    arm = F.call_function("array_position", F.array(*map(F.lit, arms)), F.col("action")) - 1
    sums = (F.coalesce(F.sum(scores.pick(amounts, arm)), F.lit(0.0)) for amounts in (costs, nets))
    totals = (total.alias(name) for total, name in zip((F.count(F.lit(1)), *sums), _TOTALS[1:], strict=True))
    found = audience.groupBy("action").agg(*totals).collect()
    return pd.DataFrame(sorted(found, key=lambda row: arms.index(row[0])), None, _TOTALS)


def _nets_and_costs(
    scored: DataFrame,
    arms: list[str],
    score_col: ScoreColumns,
    value: Amount,
    cost: AmountByArm,
    conversion_cost: AmountByArm | None,
    rules: list[Rule],
) -> tuple[list[Column], list[Column]]:
    effects, _ = scores.read_effects(scored, score_col, arms[1:], rules)
    prices = scores.read_prices(scored, arms, value, cost, conversion_cost, rules)
    return prices.nets(effects, prices.expected), prices.expected


def _find_arms(scored: DataFrame, score_col: ScoreColumns, cost: AmountByArm, control: Any) -> list[str]:
    """The control's name, then the treatments', from whatever tells them."""
    known = scores.model_facts(scored, score_col).get("arms")
    if known is None and scores.uses_arm_uplift(scored, score_col):
        treatments = scores.map_keys(scored, "arm_uplift")
        everyone = scores.map_keys(scored, "arm_outcome") if scores.is_map(scored, "arm_outcome") else []
        name = next((arm for arm in everyone if arm not in treatments), None)
        known = [name, *treatments] if treatments else None
    name = known and known[0] if control is None else arm_name(checked_roles(control=control)["control"])
    if known is None:
        by_arm = next((given for given in (score_col, cost) if isinstance(given, Mapping)), ["treatment"])
        known = [None, *(arm_name(arm) for arm in by_arm if arm_name(arm) != name)]
    treatments = list(known[1:])
    name = name or {"1": "0", "true": "false"}.get(",".join(treatments), "control")
    if name in treatments or not treatments:
        raise InputError(f"The control {name!r} must differ from the treatments ({listing(treatments)}).")
    if len(treatments) > 1 and isinstance(score_col, str) and not scores.uses_arm_uplift(scored, score_col):
        raise InputError(
            f"Column {score_col!r} is one score, but there are several treatments: {listing(treatments)}. "
            "Keep the column 'arm_uplift', or give score_col as a dict of columns by treatment."
        )
    return [name, *treatments]


def _tie_breaker(scored: DataFrame, id_col: str | None) -> Column:
    if id_col is None:
        return content_hash(scored)
    column, data_type = find_column(scored, id_col)
    return column.cast("long") if isinstance(data_type, T.IntegralType) else id_hash(scored, id_col)


def _only_step_taken(columns: dict[str, Column], purse: Purse, cutoff: Cutoff | None) -> Column:
    """`choose_arms` for one treatment, in the same arithmetic, so that the audience needs no Python."""
    net = columns["net1"]
    price = F.ceil(F.least(columns["cost1"], F.lit(purse.dearest)) * purse.scale * ROUNDING).cast("double")
    worthwhile = (net > 0) & (price <= purse.units)
    if cutoff is None:
        return worthwhile
    gain, last_gain = F.when(price > 0, net / price).otherwise(float("inf")), cutoff.gain
    wins_tie = columns["tie"] < cutoff.signed_tie
    if cutoff.copies:
        wins_tie |= (columns["tie"] == cutoff.signed_tie) & (columns["copy"] <= cutoff.copies)
    return worthwhile & ((gain > last_gain) | ((gain == last_gain) & wins_tie))


def _with_arm(
    scored: DataFrame, name: str, columns: dict[str, Column], purse: Purse, cutoff: Cutoff | None
) -> DataFrame:
    """With a column `name`: each row's arm, where 0 is the control."""
    if purse.n_treatments == 1:
        return scored.withColumn(name, _only_step_taken(columns, purse, cutoff).cast("int"))

    def choose(names: list[str], arrays: Sequence[pa.Array]) -> list[np.ndarray]:
        return [choose_arms(dict(zip(names, map(np.asarray, arrays), strict=True)), purse, cutoff)]

    schema = T.StructType([T.StructField("arm", T.ByteType())])
    udf = RowUdf(list(columns.values()), partial(choose, list(columns)), schema)
    return udf.added_to(scored, lambda struct: [struct["arm"].cast("int").alias(name)])


def _up_to_cutoff(
    scored: DataFrame, columns: dict[str, Column], purse: Purse, cutoff: Cutoff | None, names: Column
) -> DataFrame:
    arm, copy, early, late = (spare_name(scored, name) for name in ("arm", "copy", "early", "late"))
    if cutoff is not None and cutoff.copies:
        # The budget ends among rows with one tie key: copies of a row, or a repeated id. Only those
        # are shuffled to number them, and those whose arm hangs on their number are numbered apart.
        is_marginal = columns["tie"] == cutoff.signed_tie
        marginal = scored.filter(is_marginal)
        for name, n in ((early, 1), (late, cutoff.copies + 1)):
            marginal = _with_arm(marginal, name, columns | {"copy": F.lit(n)}, purse, cutoff)
        window = Window.partitionBy(F.col(early) != F.col(late)).orderBy(*content_order(scored))
        marginal = marginal.withColumn(copy, F.row_number().over(window)).drop(early, late)
        scored = scored.filter(~is_marginal).withColumn(copy, F.lit(0)).union(marginal)
        columns = {**columns, "copy": F.col(copy)}
    chosen = _with_arm(scored, arm, columns, purse, cutoff)
    return chosen.withColumn("action", names[F.col(arm)]).drop(arm, copy)
