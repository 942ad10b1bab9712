"""Add a model's uplift and best arm to every row of a table."""

from argparse import Namespace
from typing import Any

from spark_uplift.cli.job import Job, own_names
from spark_uplift.cli.options import ENGINE, INPUT, MODEL, OUTPUT, Option, setting_options
from spark_uplift.cli.prices import PREFIX, PRICES, prices_of
from spark_uplift.errors import InputError, find_name, listing, refuse_taken
from spark_uplift.models.base import Model
from spark_uplift.models.scoring import with_scores
from spark_uplift.models.unknown_levels import unknown_levels
from spark_uplift.policy.allocation import allocate
from spark_uplift.policy.effects import measure_roles
from spark_uplift.settings import checked_setting
from spark_uplift.tables.table import Table

_MOST_SHOWN = 10
OPTIONS = [
    MODEL,
    Option("keep_cols", list, "The input columns to write beside the scores. All of them unless set."),
    *setting_options("interval"),
    PREFIX,
    Option(
        "drift", bool, "Compare the features and the scores with those of training, in one more pass.", True
    ),
    Option(
        "fail_on_drift", bool, "Exit with code 4 if any has drifted. The scores are still written.", False
    ),
    *PRICES,
    *INPUT,
    *OUTPUT,
    *ENGINE,
]


def _by_net_gain(scored: Table, model: Model, prices: dict[str, Any]) -> Table:
    if "best_arm" not in model.score_names(None):
        raise InputError(f"A {model.kind} model holds the prices that it was fitted with. Leave them out.")
    best, gain = f"{model.prefix}best_arm", f"{model.prefix}best_net_gain"
    refuse_taken(scored.names, [gain])
    # The input may have columns of its own with the names that allocate adds.
    names = {
        name: scored.spare_name(name) if name.casefold() in ("action", "net_gain") else name
        for name in scored.names
    }
    renamed = scored.select({new: old for old, new in names.items()})
    prices = {"cost": 0.0, **prices}
    advised = allocate(renamed, **prices, score_col=f"{model.prefix}uplift")
    return advised.select(names | {best: "action", gain: "net_gain"})


def _report_drift(drift: Any) -> list[str]:
    """The columns that drifted."""
    drifted = drift[drift["drifted"]]
    print("These have drifted since training:" if len(drifted) else "Nothing has drifted since training.")
    for row in drifted.head(_MOST_SHOWN).itertuples():
        shares = f"{row.share_now:.1%} of the rows, against {row.share_before:.1%} in training"
        print(f"  {row.column} (PSI {row.psi:.2f}): {row.moved_most} in {shares}")
    if len(drifted) > _MOST_SHOWN:
        print(f"  and {len(drifted) - _MOST_SHOWN:,} more, which --summary lists")
    return drifted["column"].tolist()


def run(args: Namespace) -> dict[str, Any]:
    if args.interval is not None:
        checked_setting("interval", args.interval)
    job = Job(args, "output", holds_input=args.keep_cols is None)
    model = job.model().with_prefix(args.prefix)
    model, kinds = model.with_interval(args.interval or model.interval), model.column_kinds
    kinds = measure_roles(*(prices := prices_of(args)).values()) | kinds
    rows = job.read(kinds)
    kept = names = own_names(rows)
    if args.keep_cols is not None:
        kept = list(dict.fromkeys(find_name(name, names) for name in args.keep_cols))
        arm = [name for name in [model.training.settings["treatment_col"]] if prices and rows.has(name)]
        rows = job.only(
            rows, list(dict.fromkeys([*kept, *(find_name(name, names) for name in [*kinds, *arm])]))
        )
    scored = with_scores(rows, model)
    scored = _by_net_gain(scored, model, prices) if prices else scored
    columns = [*kept, *scored.names[len(rows.names) :]]
    # Before the write, which may replace the input.
    unknown = unknown_levels(rows, model.binner)
    drift = model.drift(rows) if args.fail_on_drift or (args.drift and model.reference) else None
    [n_rows] = job.write(job.only(scored, columns))
    print(f"Wrote {n_rows:,} scored rows to {args.output}.")
    if counts := [f"{count:,} in {name!r}" for name, count in unknown.items() if count]:
        print(f"Rows with a level that the model does not know, scored as a rare one: {', '.join(counts)}.")
    result = {"model": args.model, "output": args.output, "rows": n_rows, "columns": columns}
    if drift is not None and len(drift):
        result["drift"] = drift.astype(object).where(drift.notna(), None).to_dict("records")
        if (drifted := _report_drift(drift)) and args.fail_on_drift:
            result["failed_condition"] = f"{listing(drifted, 5)} drifted."
    return result | {"unknown_levels": unknown}
