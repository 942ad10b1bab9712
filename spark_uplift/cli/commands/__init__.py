"""The commands. To add one, put its name in COMMANDS and write a module of that name, with _ for -.

The first line of its docstring is its help. Each of its `OPTIONS` is a flag, a config key and an attribute of
`args`. Its `run(args)` reads and writes through a `cli.job.Job`, and so serves both engines. It prints for
people, raises InputError for bad input, and returns the facts for `--summary` as plain JSON types.
"""

from importlib import import_module
from types import ModuleType

from spark_uplift.errors import InputError, suggestion

COMMANDS = (
    *("demo", "generate", "split", "train", "score", "show"),
    *("check", "evaluate", "allocate", "rank-features", "export-sql"),
    *("plan-test", "group-effects", "effect-scores", "cross-predict", "compare", "policy-tree"),
)


def load_command(name: str) -> ModuleType:
    if name not in COMMANDS:
        raise InputError(f"There is no command {name!r}. {suggestion(name, COMMANDS)}")
    return import_module(f"{__name__}.{name.replace('-', '_')}")
