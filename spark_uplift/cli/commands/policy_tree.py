"""Find the few rules that earn most, and save them as a model for score, show and export-sql."""

from argparse import Namespace
from dataclasses import fields
from typing import Any

from spark_uplift.cli.job import Job
from spark_uplift.cli.messages import note
from spark_uplift.cli.options import ENGINE, INPUT, OVERWRITE, Option, grouped, option_of, values_of
from spark_uplift.cli.prices import PRICES, prices_of
from spark_uplift.errors import InputError
from spark_uplift.policy.policy_tree import PolicySettings, fit_policy

_OWN = [option_of(spec) for spec in fields(PolicySettings) if spec.metadata["kind"] is not Any]
_OUTPUT = [Option("output", str, "The folder for the model. Unset, the rules are only printed."), OVERWRITE]
OPTIONS = [*_OWN, *PRICES, *INPUT, *grouped("output", _OUTPUT), *ENGINE]


def run(args: Namespace) -> dict[str, Any]:
    settings = PolicySettings(**values_of(args, _OWN), **prices_of(args))
    if (args.output or "").startswith(("table:", "jdbc:")):
        raise InputError("A model is saved as a folder, so --output must be a path.")
    job = Job(args, *["output"] * bool(args.output), saves_model=True)
    print(model := fit_policy(job.read(settings.column_roles), settings))
    if args.output:
        model.save(args.output, args.overwrite, job.spark)
        print(f"Saved the model to {args.output}.")
    for sentence in model.notes:
        note(sentence)
    return {"output": args.output, "model": model.summary()}
