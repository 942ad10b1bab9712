"""Train a model on an experiment, and save it."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from spark_uplift.cli.job import Job
from spark_uplift.cli.messages import note
from spark_uplift.cli.options import ENGINE, INPUT, OVERWRITE, Option, grouped, setting_options, values_of
from spark_uplift.errors import InputError, listing
from spark_uplift.learners.fit import fit
from spark_uplift.settings import PARAMETERS, BoostingSettings, ForestSettings, Settings, TreeSettings

_SETTINGS: dict[str, Any] = {"tree": TreeSettings, "forest": ForestSettings, "boosting": BoostingSettings}


def _takers(name: str) -> str:
    return " and ".join(kind for kind, settings in _SETTINGS.items() if name in settings.__dataclass_fields__)


# Every estimator's parameters, headed by the estimators that take them.
_SETTING_OPTIONS = [
    replace(option, group="every estimator" if hasattr(Settings, option.name) else _takers(option.name))
    for option in setting_options(*PARAMETERS)
]
OPTIONS = [
    Option("estimator", str, "The kind of model.", "boosting", choices=tuple(_SETTINGS)),
    *INPUT,
    *grouped("output", [Option("output", str, "The folder for the model.", required=True), OVERWRITE]),
    *_SETTING_OPTIONS,
    *ENGINE,
]


def run(args: Namespace) -> dict[str, Any]:
    settings = _checked_settings(args)
    if args.output.startswith(("table:", "jdbc:")):
        raise InputError("A model is saved as a folder, so --output must be a path.")
    job = Job(args, "output", saves_model=True)
    model = fit(job.read(), settings)
    model.save(args.output, args.overwrite, job.spark)

    print(model)
    if text_features := [name for name, kind in model.column_kinds.items() if kind == "string"]:
        print(f"\nText features, split on as categories: {listing(text_features)}.")
    print(f"Saved the model to {args.output}.")
    for sentence in model.notes:
        note(sentence)
    return {"output": args.output, "model": model.summary()}


def _checked_settings(args: Namespace) -> Settings:
    """The parameters that the user set, refused before anything is read if they cannot be used."""
    chosen = _SETTINGS[args.estimator]
    for option in _SETTING_OPTIONS:
        if option.name in args.given and option.name not in chosen.__dataclass_fields__:
            raise InputError(
                f"{option.flag} is for {option.group}, but --estimator is {args.estimator}. Change one."
            )
    return chosen(**values_of(args, _SETTING_OPTIONS))
