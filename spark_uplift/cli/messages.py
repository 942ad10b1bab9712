"""Remarks and errors for the user, with passwords kept out of them."""

import ast
import os
import re
import shlex
import sys
from argparse import Namespace

from spark_uplift.cli.options import flag_of
from spark_uplift.errors import InputError
from spark_uplift.tables.stores.replacement import ADD_OVERWRITE

# Each has one group: what comes before the secret.
_IN_URL = re.compile(r"(://[^/:@\s;?]*:(?!\d+/)|jdbc:oracle:\w+:[^/@\s]+/)[^\s;?]+(?=@)")
_IN_PAIR = re.compile(r"(?i)((?:password|passwd|pwd|token|secret) *= *)(?:\{[^}]*\}|[^&;\s'\"]+)")
_SECRET_KEY = re.compile(r"(?i)(password|pwd|token|secret|secret\.key)$")
_FILTER = re.compile(
    r"""(?:leave them out with df\.filter\(|keep only those where )('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")\)?(?=\.$)"""
)
_KEYWORD = re.compile(r"(?<![^ ])(\w+)=(True|False|'\w+')(?=[ ,.;]|$)")
_OVERWRITE = re.compile(rf"{re.escape(ADD_OVERWRITE)}|To replace it, pass overwrite=True\.")

notes: list[str] = []  # Those of the current run, for its summary.


def note(sentence: str) -> None:
    if sentence not in notes:
        notes.append(sentence)
        print(f"Note: {sentence}", file=sys.stderr)


def for_the_shell(sentence: str, args: Namespace) -> str:
    """The library's mends, as the flag or the command that does the same."""

    def condition(found: re.Match[str]) -> str:
        so_far = f"({args.where}) AND " if getattr(args, "where", None) else ""
        return f"leave them out with --where {shlex.quote(so_far + ast.literal_eval(found[1]))}"

    def flag(found: re.Match[str]) -> str:
        name, value = found[1], found[2].strip("'")
        shown = {"True": flag_of(name), "False": flag_of(f"no_{name}")}.get(value, f"{flag_of(name)} {value}")
        return shown if name in args else found[0]

    sentence = _FILTER.sub(condition, _KEYWORD.sub(flag, sentence))
    sentence = _OVERWRITE.sub("Add --overwrite to replace it, or name another output.", sentence)
    return sentence.replace("with train_test_split.", "with spark-uplift split.")


def refuse_inline_secrets(args: Namespace) -> None:
    """The names of inputs and outputs are printed, and are in the summary."""
    for option in ("input", "output", "test_output", "model"):
        name = getattr(args, option, None) or ""
        keys = map(str.lower, getattr(args, f"{option}_options", ()))
        is_jdbc = name.startswith("jdbc:")
        if _IN_URL.search(name) or (is_jdbc and (_IN_PAIR.search(name) or "password" in keys)):
            variable = getattr(args, f"{option}_password_env", None)
            place = f"the environment variable {variable}" if is_jdbc and variable else "Spark's settings"
            raise InputError(
                f"Take the password out of the {option}, where logs and process lists would show it. "
                f"Put it in {place}."
            )


def without_secrets(text: str, args: Namespace) -> str:
    secrets = []
    for option, value in vars(args).items():
        if option.endswith("_password_env"):
            secrets.append(os.environ.get(value, ""))
        elif isinstance(value, dict):
            secrets += [str(setting) for key, setting in value.items() if _SECRET_KEY.search(key)]
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    return _IN_PAIR.sub(r"\1***", _IN_URL.sub(r"\1***", text))
