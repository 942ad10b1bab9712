"""Add each row's doubly robust score: a label from which any regressor learns the effect."""

from argparse import Namespace
from typing import Any

from spark_uplift.cli.job import Job
from spark_uplift.cli.options import ENGINE, INPUT, OUTPUT, ROLES, setting_options, values_of
from spark_uplift.errors import listing
from spark_uplift.evaluation.effect_scores import effect_scores

_OWN = [*ROLES, *setting_options("seed")]
OPTIONS = [*_OWN, *INPUT, *OUTPUT, *ENGINE]


def run(args: Namespace) -> dict[str, Any]:
    job = Job(args, "output", holds_input=True)
    scored = effect_scores(rows := job.read(), **values_of(args, _OWN))
    [n_rows], added = job.write(scored), scored.names[len(rows.names) :]
    print(f"Wrote {n_rows:,} rows with {listing(added)} to {args.output}.")
    return {"output": args.output, "rows": n_rows, "added": added}
