"""What several commands share: scored input, and the options that put a price on treatments."""

from argparse import Namespace
from typing import Any

from spark_uplift.cli.job import Job
from spark_uplift.cli.options import Option, grouped, values_of
from spark_uplift.errors import InputError
from spark_uplift.models.scoring import with_scores
from spark_uplift.policy.effects import measure_roles
from spark_uplift.tables.table import Table

PREFIX = Option("prefix", str, "Before each scored column's name. The model's unless set.")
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


def amounts(name: str, given: Any) -> Any:
    """One amount, or a dict of them from pairs."""
    if isinstance(given, str) and "=" in given:
        pairs = [pair.rpartition("=") for pair in given.split(",")]
        if not all(arm.strip() and amount.strip() for arm, _, amount in pairs):
            raise InputError(
                f"{name} must be {'VALUE' if name == 'budget' else 'ARM'}=AMOUNT pairs between commas, not {given!r}."
            )
        given = {arm.strip(): amount for arm, _, amount in pairs}
    return {arm: _amount(one) for arm, one in given.items()} if isinstance(given, dict) else _amount(given)


def prices_of(args: Namespace) -> dict[str, Any]:
    """The prices that the user set, as keyword arguments for the library."""
    return {name: amounts(name, given) for name, given in values_of(args, PRICES).items()}


def read_scored(job: Job, *numeric: Any, action_col: str | None = None, by: str | None = None) -> Table:
    """The input, scored by `--model` if there is one. Columns that `numeric` name are read as numbers."""
    roles = measure_roles(job.args.score_col, *numeric) | ({action_col: "arm"} if action_col else {})
    roles |= {by: "label"} if by else {}
    if job.args.model is None:
        return job.read(roles)
    model = job.model()
    # To be evaluated, the columns that training used need their types as they were then.
    trained = job.roles(model.training.settings) if "treatment_col" in job.args else {}
    if "score_col" not in job.args.given:
        job.args.score_col = f"{model.prefix}uplift"
    return with_scores(job.read(trained | roles | model.column_kinds), model)
