"""The SELECT that scores a table: stages from the features to the trees' sums, and on to the scores.

The later stages repeat each model's `estimate` and `Model.score` in SQL, and tests hold them equal.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from spark_uplift.errors import InputError
from spark_uplift.models.base import Model
from spark_uplift.models.boosting import BoostingModel
from spark_uplift.models.forest import ForestModel
from spark_uplift.models.sql.arrays import WALKERS
from spark_uplift.models.sql.cases import case_sums, value_name
from spark_uplift.models.sql.dialects import INPUT, Dialect, find_dialect
from spark_uplift.models.tree import TreeModel
from spark_uplift.trees.routing import Ensemble, used_features

Stage = dict[str, str]  # Expressions by the name of their column.

# A link's mean from the score, and its slope from the mean.
_LINKS = {
    "identity": ("{0}", "1"),
    "log": ("EXP({0})", "{0}"),
    "logit": ("(1 / (1 + EXP(-{0})))", "{0} * (1 - {0})"),
}
_MOST_POSTGRES_FEATURES = 1_600  # A SELECT there has at most 1,664 columns.


class _Formulas(NamedTuple):
    """A model's estimates, from the columns that `_sum_names` gives its ensembles' outputs."""

    ensembles: dict[str, Ensemble]
    control: str
    effects: list[str]
    margins: list[str] | None = None
    leaf: str | None = None


def _sum_names(ensemble: str, width: int) -> list[str]:
    return [f"_uplift_{ensemble}{output}" for output in range(width)]


def _named(ensemble: str, sums: list[str]) -> Stage:
    return dict(zip(_sum_names(ensemble, len(sums)), sums, strict=True))


def _tree(model: TreeModel, dialect: Dialect, interval: float | None) -> _Formulas:
    known, leaves, n_treatments = model.estimates, model.trees.is_leaf, len(model.arms) - 1
    margins = [known.margins(interval)] if interval else []
    values = np.column_stack([model.segment_of, known.control, known.effects, *margins])[leaves]
    leaf, control, *rest = _sum_names("tree", values.shape[1])
    ensemble = Ensemble(model.trees, values, np.ones(len(values)))
    return _Formulas({"tree": ensemble}, control, rest[:n_treatments], rest[n_treatments:], leaf)


def _forest(model: ForestModel, dialect: Dialect, interval: float | None) -> _Formulas:
    n_arms = len(model.arms)
    *totals, baseline = _sum_names("sum", 2 * n_arms + 1)
    weights = totals[:n_arms]
    first, *means = (f"{total} / {weight}" for total, weight in zip(totals[n_arms:], weights, strict=True))
    control = f"{dialect.number(model.centre)} + {baseline} / ({' + '.join(weights)}) + {first}"
    return _Formulas({"sum": model.leaves}, control, [f"{mean} - {first}" for mean in means])


def _boosting(model: BoostingModel, dialect: Dialect, interval: float | None) -> _Formulas:
    ensembles, (mean, slope) = {"baseline": model.baseline, "absolute": model.absolute}, _LINKS[model.link]
    baseline, departures = mean.format(*_sum_names("baseline", 1)), _sum_names("absolute", len(model.arms))
    if len(model.relative.trees):
        ensembles["relative"] = model.relative
        departures = [
            f"({absolute} + {slope.format(baseline)} * {relative})"
            for absolute, relative in zip(departures, _sum_names("relative", len(model.arms)), strict=True)
        ]
    if model.apart_share:
        ensembles["apart"], share = model.apart, dialect.number(model.apart_share)
        departures = [
            f"({departure} + {share} * ({mean.format(score)} - {baseline}))"
            for departure, score in zip(departures, _sum_names("apart", len(model.arms)), strict=True)
        ]
    first, *others = departures
    return _Formulas(ensembles, f"{baseline} + {first}", [f"{other} - {first}" for other in others])


_FORMULAS: dict[str, Callable[[Any, Dialect, float | None], _Formulas]] = {
    "tree": _tree,
    "forest": _forest,
    "boosting": _boosting,
}


def _too_large(dialect: Dialect, reason: str) -> InputError:
    return InputError(
        f"This model is too large for {dialect.name} SQL: {reason}. Train one with a lower num_trees or "
        "max_depth, a higher min_samples_leaf or fewer features, or score it with transform or predict."
    )


def _summing_stages(model: Model, dialect: Dialect, ensembles: dict[str, Ensemble]) -> list[Stage]:
    n_values = sum(ensemble.values.size for ensemble in ensembles.values())
    if n_values > (most := max(dialect.most_case_values, dialect.most_array_values)):
        raise _too_large(dialect, f"its leaves hold {n_values:,} values, and the limit is {most:,}")
    forests = [ensemble.trees for ensemble in ensembles.values()]
    used = used_features(forests)
    if dialect.name == "postgres" and len(used) > _MOST_POSTGRES_FEATURES:
        raise _too_large(
            dialect, f"it uses {len(used):,} features, and the limit is {_MOST_POSTGRES_FEATURES:,}"
        )
    values = {value_name(feature): dialect.value(model.features[feature]) for feature in used}

    sums: Stage = {}
    if n_values <= dialect.most_case_values:
        for name, ensemble in ensembles.items():
            sums |= _named(name, case_sums(dialect, model.features, ensemble))
        return [stage for stage in [values, sums] if stage]

    walker = WALKERS[dialect.name](dialect, model.features, used)
    slots = {"_uplift_slots": walker.slots()}
    leaves = {
        f"_uplift_{name}": walker.leaves(e.trees, "_uplift_slots")
        for name, e in ensembles.items()
        if len(e.trees)
    }
    slots |= walker.take_constants()
    for name, ensemble in ensembles.items():
        zeros = [dialect.number(0)] * ensemble.values.shape[1]
        sums |= _named(name, walker.sums(ensemble, f"_uplift_{name}") if len(ensemble.trees) else zeros)
    return [stage for stage in [values, slots, leaves | walker.take_constants(), sums] if stage]


def _extreme(function: str, terms: list[str]) -> str:
    return f"{function}({', '.join(terms)})" if len(terms) > 1 else terms[0]


def _scoring_stages(model: Model, dialect: Dialect, formulas: _Formulas) -> list[Stage]:
    arms, effects = list(map(dialect.text, model.arms)), _sum_names("effect", len(formulas.effects))
    margins = _sum_names("margin", len(formulas.margins or ()))
    estimates = {"_uplift_control": formulas.control}
    estimates |= dict(zip(effects + margins, formulas.effects + (formulas.margins or []), strict=True))
    uplift, control = _extreme("GREATEST", effects), "_uplift_control"

    def of_best(values: list[str]) -> str:
        """Among equals the first wins, as in argmax."""
        branches = "".join(
            f"WHEN {effect} THEN {value} " for effect, value in zip(effects, values[:-1], strict=False)
        )
        return f"CASE {uplift} {branches}ELSE {values[-1]} END" if branches else values[0]

    if model.training.binary:
        control = f"LEAST(GREATEST({control}, -LEAST({', '.join(effects)}, 0)), 1 - GREATEST({uplift}, 0))"
    outcomes = [control, *(f"{control} + {effect}" for effect in effects)]
    if model.training.binary:
        outcomes = [f"LEAST(GREATEST({outcome}, 0), 1)" for outcome in outcomes]
    scores = {
        "uplift": uplift,
        "best_arm": f"CASE WHEN {uplift} > 0 THEN {of_best(arms[1:])} ELSE {arms[0]} END",
        "arm_uplift": dialect.mapping(list(zip(arms[1:], effects, strict=True))),
        "arm_outcome": dialect.mapping(list(zip(arms, outcomes, strict=True))),
    }
    if formulas.leaf:
        estimates["_uplift_leaf"], scores["leaf"] = formulas.leaf, "CAST(_uplift_leaf AS INTEGER)"
    if margins:
        scores |= {
            "uplift_lower": f"{uplift} - {of_best(margins)}",
            "uplift_upper": f"{uplift} + {of_best(margins)}",
        }
    return [estimates, scores]


def _select(row: str, stage: Stage, source: str) -> str:
    columns = [row, *(f"{expression} AS {name}" for name, expression in stage.items())]
    return "SELECT\n  " + ",\n  ".join(columns) + f"\nFROM {source}"


def to_sql(model: Model, table: str, dialect_name: str, interval: float | None) -> str:
    dialect = find_dialect(dialect_name)
    source, row = f"{dialect.table(table)} AS {INPUT}", dialect.first_row()
    formulas = _FORMULAS[model.kind](model, dialect, interval)
    *stages, scores = _summing_stages(model, dialect, formulas.ensembles) + _scoring_stages(
        model, dialect, formulas
    )
    named = []
    for number, stage in enumerate(stages, 1):
        named.append(f"_uplift_stage{number} AS (\n{_select(row, stage, source)}{dialect.fence}\n)")
        source, row = f"_uplift_stage{number}", dialect.next_row(stage)
    query = "WITH " + ",\n".join(named) + "\n" + _select(dialect.last_row(stages[-1]), scores, source)
    if (n_bytes := len(query.encode())) > dialect.most_bytes:
        raise _too_large(
            dialect, f"the query takes {n_bytes:,} bytes, and the limit is {dialect.most_bytes:,}"
        )
    return query
