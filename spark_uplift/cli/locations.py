"""The places that a command's options name, and the guards between them."""

import os
from argparse import Namespace
from typing import Any

from spark_uplift.cli.options import PASSWORD_ENV, flag_of
from spark_uplift.errors import InputError
from spark_uplift.tables.stores.documents import Document
from spark_uplift.tables.stores.location import Location
from spark_uplift.tables.stores.places import relation


def location_of(args: Namespace, option: str) -> Location:
    side, name = option.removeprefix("test_"), getattr(args, option)
    options = {key.lower(): value for key, value in getattr(args, f"{side}_options", {}).items()}
    if name.startswith("jdbc:") and (variable := getattr(args, f"{side}_password_env", None)):
        if variable in os.environ:
            options["password"] = os.environ[variable]
        elif variable != PASSWORD_ENV:
            raise InputError(f"--{side}-password-env names a variable that is not set.")
    return Location(side, name, getattr(args, f"{side}_format", None), options)


def refuse_overlap(
    output: Location, args: Namespace, spark: Any = None, *, may_be_input: bool = False
) -> bool:
    """Even --overwrite must not delete what the command reads, nor leave files among an input's own.

    Returns whether the output is the input.
    """
    is_input = False
    for option in ("input", "model", "config"):
        if name := getattr(args, option, None):
            # The config file is on this machine, whatever Spark's default file system.
            here = Location(option, f"file:{os.path.abspath(name)}")
            found = relation(output, here if option == "config" else location_of(args, option), spark)
            if (found, option) == ("is", "input") and may_be_input:
                is_input = True
            elif found:
                raise InputError(f"The output {output.name} {found} the {option}. Name another output.")
    return is_input


def document(args: Namespace, kind: str, option: str = "output") -> Document | None:
    """The local file for a report, a query or a summary, if there is one. It is refused before the work."""
    if not (name := getattr(args, option)):
        return None
    output = Document(name, kind)
    refuse_overlap(Location(option, name), args)
    output.check(kind == "summary" or args.overwrite)
    return output


def summary_file(args: Namespace) -> Document | None:
    """Each run replaces its summary, so that must be none of the command's other files."""
    for option in ("output", "test_output"):
        name = getattr(args, option, None)
        found = name and relation(Location("summary", args.summary), Location(option, name))
        if found in ("is", "is inside"):
            raise InputError(f"--summary {args.summary} {found} the {flag_of(option)}. Name another file.")
    return document(args, "summary", "summary")
