"""The SELECT that scores a table: stages from the features to the trees' sums, and on to the scores."""

from collections.abc import Sequence

from spark_uplift.bins.features import Feature
from spark_uplift.errors import InputError
from spark_uplift.models.formula import Formula, ensembles, ordered, output
from spark_uplift.models.net_gains import price_in
from spark_uplift.models.sql.arithmetic import Stage, scoring_stages
from spark_uplift.models.sql.arrays import WALKERS
from spark_uplift.models.sql.cases import case_sums, value_name
from spark_uplift.models.sql.dialects import INPUT, Dialect, find_dialect
from spark_uplift.trees.routing import Ensemble, used_features

_MOST_POSTGRES_FEATURES = 1_600  # A SELECT there has at most 1,664 columns.


def _sum_name(ensemble: int, position: int) -> str:
    return f"_uplift_sum{ensemble}_{position}"


def _named(sums: list[list[str]]) -> Stage:
    return {_sum_name(i, k): text for i, outputs in enumerate(sums) for k, text in enumerate(outputs)}


def _too_large(dialect: Dialect, reason: str) -> InputError:
    return InputError(
        f"This model is too large for {dialect.name} SQL: {reason}. Train one with a lower num_trees or "
        "max_depth, a higher min_samples_leaf or fewer features, or score it with transform or predict."
    )


def _summing_stages(dialect: Dialect, features: Sequence[Feature], summed: list[Ensemble]) -> list[Stage]:
    n_values = sum(ensemble.values.size for ensemble in summed)
    if n_values > (most := max(dialect.most_case_values, dialect.most_array_values)):
        raise _too_large(dialect, f"its leaves hold {n_values:,} values, and the limit is {most:,}")
    used = used_features([ensemble.trees for ensemble in summed])
    if dialect.name == "postgres" and len(used) > _MOST_POSTGRES_FEATURES:
        raise _too_large(
            dialect, f"it uses {len(used):,} features, and the limit is {_MOST_POSTGRES_FEATURES:,}"
        )
    values = {value_name(feature): dialect.value(features[feature]) for feature in used}
    if n_values <= dialect.most_case_values:
        return [values, _named([case_sums(dialect, features, ensemble) for ensemble in summed])]

    walker = WALKERS[dialect.name](dialect, features, used)
    slots, by_name = (
        {"_uplift_slots": walker.slots()},
        {f"_uplift_leaves{i}": e for i, e in enumerate(summed)},
    )
    leaves = {name: walker.leaves(e.trees, "_uplift_slots") for name, e in by_name.items() if len(e.trees)}
    slots |= walker.take_constants()
    sums = [
        walker.sums(ensemble, name) if name in leaves else [dialect.number(0)] * ensemble.values.shape[1]
        for name, ensemble in by_name.items()
    ]
    return [values, slots, leaves | walker.take_constants(), _named(sums)]


def _price(dialect: Dialect, name: str, column: str) -> str:
    """A row whose price is missing or negative gains nothing. SQL has no way to refuse it."""
    number = dialect.without_nan.format(f"CAST({dialect.column(column)} AS {dialect.double})")
    return f"CASE WHEN {number} >= 0 THEN {number} ELSE {dialect.number(0 if name == 'value' else 1e100)} END"


def _select(row: str, stage: Stage, source: str) -> str:
    columns = [row, *(text if text == name else f"{text} AS {name}" for name, text in stage.items())]
    return "SELECT\n  " + ",\n  ".join(columns) + f"\nFROM {source}"


def to_sql(formula: Formula, features: Sequence[Feature], table: str, dialect_name: str) -> str:
    dialect = find_dialect(dialect_name)
    source, row = f"{dialect.table(table)} AS {INPUT}", dialect.first_row()
    summed = ensembles(formula.results)
    numbers = {matrix: number for number, matrix in enumerate(summed)}
    sums = {
        term: _sum_name(numbers[term.arguments[0]], term.arguments[1])
        for term in ordered(formula.results)
        if term.function is output
    }
    summing = _summing_stages(dialect, features, list(summed.values()))
    for term in filter(lambda term: term.function is price_in, ordered(formula.results)):
        sums[term] = name = f"_uplift_price{len(sums)}"
        for number, stage in enumerate(summing):  # Only the first can read the table.
            stage[name] = name if number else _price(dialect, *term.arguments)
    *stages, scores = [stage for stage in summing if stage] + scoring_stages(dialect, formula, sums)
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
