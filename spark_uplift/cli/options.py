"""What an option is, and the options that several commands share."""

from argparse import Namespace
from dataclasses import Field, dataclass, replace
from typing import Any

from spark_uplift.settings import PARAMETERS, USUAL_LEVEL, Roles

FORMATS = ("parquet", "csv", "orc", "json", "delta")
PASSWORD_ENV = "SPARK_UPLIFT_JDBC_PASSWORD"


@dataclass(frozen=True)
class Option:
    """A flag (`--max-depth`), a config key (`max_depth`) and an attribute of a command's `args`.

    `kind` is str, int, float, bool, `Real` (an int or a float), list (of text), dict (KEY=VALUE pairs, held
    as text) or object (text from a flag, any TOML value from a config file).
    """

    name: str
    kind: type
    doc: str
    default: Any = None
    required: bool = False
    choices: tuple[str, ...] = ()
    positional: bool = False  # It may also be given as the first bare word.
    group: str = ""  # Its heading in the help.

    @property
    def flag(self) -> str:
        return flag_of(self.name)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def option_of(spec: Field[Any]) -> Option:
    name, about = spec.name, spec.metadata
    return Option(name, about["kind"], about["doc"], spec.default, name == "feature_cols", about["choices"])


def setting_options(*names: str) -> list[Option]:
    """Options for training parameters, from their one declaration."""
    return [option_of(PARAMETERS[name]) for name in names]


def optional(options: list[Option]) -> list[Option]:
    return [replace(option, required=False) for option in options]


def grouped(heading: str, options: list[Option]) -> list[Option]:
    return [replace(option, group=heading) for option in options]


def values_of(args: Namespace, options: list[Option]) -> dict[str, Any]:
    """Those of the options that the user set, as keyword arguments for the library."""
    return {option.name: getattr(args, option.name) for option in options if option.name in args.given}


def _table_options(side: str, part: str) -> list[Option]:
    return [
        Option(side, str, "A path, table:NAME, or a jdbc: URL with the option dbtable.", required=True),
        Option(f"{side}_format", str, "For a path whose name does not tell.", choices=FORMATS),
        Option(f"{side}_options", dict, f"Settings for the {part}, such as sep=';' or dbtable=t."),
        Option(f"{side}_password_env", str, "The variable that holds the JDBC password.", PASSWORD_ENV),
    ]


ROLES = setting_options(*Roles.__dataclass_fields__)
MODEL = Option("model", str, "The folder that train wrote.", required=True)
OVERWRITE = Option("overwrite", bool, "Replace an output that exists.", False)
MEASURING = [
    Option("adjust", bool, "Correct for assignment that is not random, instead of taking it on trust.", True),
    Option("interval", float, "The level of the intervals.", USUAL_LEVEL),
]
_WHERE = Option("where", str, "Read only the rows that meet this Spark SQL condition. May be repeated.")
INPUT = grouped("input", [*_table_options("input", "reader"), _WHERE])
OUTPUT = grouped("output", [*_table_options("output", "writer"), OVERWRITE])
_AUTO = "Local files run in this process, unless the options below, or a session around it, ask for Spark."
ENGINE = grouped(
    "engine",
    [
        Option("engine", str, _AUTO, "auto", choices=("auto", "spark", "local")),
        Option("master", str, "Where Spark runs: local[*] unless set. Under spark-submit, its own wins."),
        Option("jars", list, "JAR files for a local session, such as a JDBC driver."),
        Option("spark_conf", dict, "Spark settings, such as spark.driver.memory=8g."),
    ],
)
EVERY_COMMAND = grouped(
    "every command",
    [
        Option("config", str, "A TOML file of options. Flags win over it."),
        Option("summary", str, "Write the result or the error as JSON to this local file; - is stdout."),
        Option("verbose", bool, "Show Spark's log, warnings and tracebacks.", False),
    ],
)
