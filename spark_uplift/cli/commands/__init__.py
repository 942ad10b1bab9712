"""The commands. To add one, put its name in COMMANDS and write a module of that name, with _ for -:

    '''Count the rows of each arm.'''            # The first line is the command's help.

    OPTIONS = [*INPUT, *OUTPUT, *ENGINE, *setting_options("treatment_col"), Option("top", int, "Help.", 10)]

    def run(args: Namespace) -> dict[str, Any]:
        job = Job(args, "output")                # Chooses the engine, and refuses a bad output early.
        table = job.read()
        arms = table.distinct({"arm": Plain(table.field(args.treatment_col).name)})
        return {"rows": job.write(arms)[0]}

Each option is a flag, a config key and an attribute of `args`; `cli.options` has the shared ones. `run`
prints for people, raises InputError for bad input, and returns the facts for `--summary` as plain JSON types.
It is written against `Table`, so it serves both engines, and it imports what is slow to import only when it runs.

`Job.read` takes the columns that a command uses from the options named `*_col` and `*_cols`. A local report
is a `cli.locations.document`, and a remark for the user goes to `cli.messages.note`.
"""

from importlib import import_module
from types import ModuleType

from spark_uplift.errors import InputError, suggestion

COMMANDS = (
    "demo",
    "generate",
    "split",
    "train",
    "score",
    "show",
    "check",
    "evaluate",
    "allocate",
    "rank-features",
    "export-sql",
)


def load_command(name: str) -> ModuleType:
    if name not in COMMANDS:
        raise InputError(f"There is no command {name!r}. {suggestion(name, COMMANDS)}")
    return import_module(f"{__name__}.{name.replace('-', '_')}")
