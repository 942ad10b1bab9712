"""Rank features by how much the effect varies with them."""

from argparse import Namespace
from typing import Any

from spark_uplift.cli.job import Job
from spark_uplift.cli.options import (
    ENGINE,
    INPUT,
    OUTPUT,
    ROLES,
    Option,
    optional,
    setting_options,
    values_of,
)
from spark_uplift.evaluation.feature_ranking.features import checked_method, rank_features
from spark_uplift.tables.frames import as_table

_METHOD = "causal, f or forest for any outcome; lr, kl, ed or chi2 for one of 0 and 1."
_OWN = [
    *ROLES,
    *setting_options("adjust", "seed"),
    Option("method", str, _METHOD, "causal"),
    Option("n_bins", int, "The bins that a filter cuts a number into.", 10),
    Option("order", int, "f and lr: the polynomial's degree, up to 3.", 1),
]
OPTIONS = [*_OWN, Option("top", int, "The most features to print.", 30), *INPUT, *optional(OUTPUT), *ENGINE]


def run(args: Namespace) -> dict[str, Any]:
    if args.method.lower() not in ("causal", "forest"):  # A config file's shared keys are meant for train.
        args.given -= {"id_col", "seed"}
    method = checked_method(args.method, args.n_bins, args.order, {})
    job = Job(args, *["output"] * bool(args.output))
    ranking = rank_features(job.read(copies=False), **values_of(args, _OWN))
    top = max(args.top, 1)
    print(ranking.head(top).to_string(index=False, float_format="{:.4g}".format))
    if len(ranking) > top:
        print(f"... and {len(ranking) - top:,} more. Raise --top, or write them all with --output.")
    if args.output:
        job.write(as_table(ranking))
        print(f"Wrote the ranking to {args.output}.")
    return {"method": method, "features": ranking.to_dict("records")}
