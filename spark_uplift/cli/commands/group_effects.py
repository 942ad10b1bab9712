"""Measure each treatment's effect and lift within groups, such as regions."""

from argparse import Namespace
from typing import Any

from spark_uplift.cli.job import Job
from spark_uplift.cli.options import ENGINE, INPUT, MEASURING, OUTPUT, ROLES, Option, optional, values_of
from spark_uplift.evaluation.group_effects import group_effects
from spark_uplift.evaluation.results import plain
from spark_uplift.tables.frames import as_table

_OWN = [
    Option("other_outcome_cols", list, "Guardrails, such as unsubscribes, to measure in the same way."),
    *optional(ROLES),
    *MEASURING,
]
_BY = Option("by", list, "The columns whose values make the groups. Unset, all rows are one group.")
OPTIONS = [_BY, *_OWN, *INPUT, *optional(OUTPUT), *ENGINE]
_UNPRINTED = ["treated_rows", "control_rows"]


def run(args: Namespace) -> dict[str, Any]:
    job = Job(args, *["output"] * bool(args.output))
    roles = dict.fromkeys(args.by or (), "label") | dict.fromkeys(args.other_outcome_cols or (), "measure")
    effects = group_effects(job.read(roles | job.roles(), copies=False), args.by, **values_of(args, _OWN))
    lifts = dict.fromkeys(("lift", "lift_lower", "lift_upper"), "{:+.1%}".format)
    print(
        effects.drop(columns=_UNPRINTED).to_string(
            index=False, formatters=lifts, float_format="{:,.4g}".format
        )
    )
    if args.output:
        job.write(as_table(effects))
        print(f"Wrote the effects to {args.output}.")
    return {"output": args.output, "effects": plain(effects)}
