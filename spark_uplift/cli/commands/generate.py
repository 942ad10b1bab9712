"""Write a simulated experiment, with its true effects."""

from argparse import Namespace
from inspect import Parameter, signature
from typing import Any

from spark_uplift.cli.job import Job
from spark_uplift.cli.options import ENGINE, OUTPUT, Option, flag_of, values_of
from spark_uplift.datasets import GENERATORS
from spark_uplift.datasets.tables import STREAMED
from spark_uplift.errors import InputError
from spark_uplift.tables.frames import as_table


def _parameters(generator: str) -> dict[str, Parameter]:
    return dict(list(signature(GENERATORS[generator]).parameters.items())[2:])  # Those after spark and n.


def _generator_options() -> list[Option]:
    defaults: dict[str, dict[str, Any]] = {}
    for generator in GENERATORS:
        for name, parameter in _parameters(generator).items():
            defaults.setdefault(name, {})[generator] = parameter.default
    options = []
    for name, by_generator in defaults.items():
        default = next(iter(by_generator.values()))
        kind = list if isinstance(default, tuple) else int if default is None else type(default)
        doc = "For " + ", ".join(f"{generator} ({value})" for generator, value in by_generator.items()) + "."
        doc = "For every generator." if len(by_generator) == len(GENERATORS) else doc
        options.append(Option(name, kind, doc, group="generators (defaults)"))
    return options


_GENERATOR_OPTIONS = _generator_options()
OPTIONS = [
    Option("generator", str, "What to simulate.", required=True, choices=tuple(GENERATORS), positional=True),
    Option("n", int, "The number of rows.", required=True),
    *_GENERATOR_OPTIONS,
    *OUTPUT,
    *ENGINE,
]


def run(args: Namespace) -> dict[str, Any]:
    chosen = values_of(args, _GENERATOR_OPTIONS)
    for name, value in chosen.items():
        if name not in _parameters(args.generator):
            takes = ", ".join(map(flag_of, _parameters(args.generator)))
            raise InputError(f"{args.generator} does not take {flag_of(name)}. It takes {takes}.")
        if isinstance(value, list):
            chosen[name] = _numbers(name, value)
    job = Job(args, "output")
    table = as_table(GENERATORS[args.generator](job.spark or STREAMED, args.n, **chosen))
    [rows] = job.write(table)
    print(f"Wrote {rows:,} rows of {args.generator} to {args.output}.")
    return {"generator": args.generator, "output": args.output, "rows": rows, "columns": table.names}


def _numbers(name: str, words: list[str]) -> list[float]:
    try:
        return [float(word) for word in words]
    except ValueError:
        raise InputError(f"{flag_of(name)} must be numbers, such as 0.1,0.05.") from None
