"""What `evaluate` and `allocate` share: scored input, and the options that put a price on treatments."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from spark_uplift.cli.job import Job
from spark_uplift.cli.options import Option, grouped
from spark_uplift.errors import InputError

if TYPE_CHECKING:
    from spark_uplift.tables.table import Table

SCORES = [
    Option("model", str, "A folder that train wrote, to score the input with. Else it must hold scores."),
    Option("score_col", str, "The column of predicted effects.", "uplift"),
]
PRICES = grouped(
    "prices",
    [
        Option("value", object, "The worth of one unit of the outcome: a number or a column. Default: 1."),
        Option("cost", object, "Of treating a row: a number, a column, or pairs such as 'mail=0.1,call=2'."),
        Option("conversion_cost", object, "Like --cost, but paid for each unit of the outcome: a discount."),
    ],
)


def _amount(given: Any) -> Any:
    """A number where the text is one, and otherwise a column's name."""
    try:
        return float(given) if isinstance(given, str) else given
    except ValueError:
        return given.strip()


def _amounts(name: str, given: Any) -> Any:
    if isinstance(given, str) and "=" in given:
        pairs = [pair.rpartition("=") for pair in given.split(",")]
        if not all(arm.strip() and amount.strip() for arm, _, amount in pairs):
            raise InputError(f"{name} must be ARM=AMOUNT pairs between commas, not {given!r}.")
        given = {arm.strip(): amount for arm, _, amount in pairs}
    return (
        {arm: _amount(amount) for arm, amount in given.items()} if isinstance(given, dict) else _amount(given)
    )


def prices_of(args: Namespace) -> dict[str, Any]:
    """The prices that the user set, as keyword arguments for the library."""
    given = [option.name for option in PRICES if option.name in args.given]
    return {name: _amounts(name, getattr(args, name)) for name in given}


def read_scored(job: Job, numeric: list[Any]) -> "Table":
    """The input, scored by `--model` if there is one. Names in `numeric` are read from text as numbers."""
    args = job.args
    amounts = [one for given in numeric for one in (given.values() if isinstance(given, dict) else [given])]
    kinds = {name: "measure" for name in amounts if isinstance(name, str)}
    if args.model is None:
        return job.read(kinds)
    from spark_uplift.models.scoring import with_scores

    model = job.model()
    # The score does not exist yet, and the columns that training used need their types as they were then.
    roles = {
        role: getattr(args, role) or model.training.settings[role]
        for role in ("treatment_col", "outcome_col")
        if role in args
    }
    return with_scores(job.read(kinds | model.column_kinds, **roles, score_col=None), model)
