"""Rank features by how much the effect varies with them."""

from argparse import Namespace
from typing import Any

from spark_uplift.cli.job import Job
from spark_uplift.cli.options import (
    ENGINE,
    INPUT,
    OUTPUT,
    Option,
    grouped,
    optional,
    setting_options,
    values_of,
)

_METHOD = "causal, f or forest for any outcome; lr, kl, ed or chi2 for one of 0 and 1."
_OWN = [
    *setting_options("feature_cols", "categorical_cols", "treatment_col", "outcome_col", "control"),
    Option("method", str, _METHOD, "causal"),
    Option("n_bins", int, "The bins that a filter cuts a number into.", 10),
    Option("order", int, "f and lr: the polynomial's degree, up to 3.", 1),
]
_FOREST = grouped("with --method forest", setting_options("id_col", "weight_col", "propensity_col", "seed"))
OPTIONS = [
    *_OWN,
    Option("top", int, "The most features to print.", 30),
    *_FOREST,
    *INPUT,
    *optional(OUTPUT),
    *ENGINE,
]


def run(args: Namespace) -> dict[str, Any]:
    from spark_uplift.evaluation.ranking.features import checked_method, rank_features
    from spark_uplift.tables.frames import as_table

    forest_options = values_of(args, *(option.name for option in _FOREST))
    # A config file's shared keys are meant for train. The filters have no use for these two.
    unused: dict[str, Any] = {
        name: forest_options.pop(name) for name in ("id_col", "seed") if name in forest_options
    }
    if (method := checked_method(args.method, args.n_bins, args.order, forest_options)) == "forest":
        forest_options |= unused
    job = Job(args, *["output"] * bool(args.output))
    options = values_of(args, *(option.name for option in _OWN))
    ranking = rank_features(job.read(copies=False), **options, **forest_options)
    top = max(args.top, 1)
    print(ranking.head(top).to_string(index=False, float_format="{:.4g}".format))
    if len(ranking) > top:
        print(f"... and {len(ranking) - top:,} more. Raise --top, or write them all with --output.")
    if args.output:
        job.write(as_table(ranking))
        print(f"Wrote the ranking to {args.output}.")
    return {"method": method, "features": ranking.to_dict("records")}
