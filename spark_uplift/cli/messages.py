"""Remarks and errors for the user, with passwords kept out of them."""

import ast
import os
import re
import shlex
import sys
from argparse import Namespace

# A secret inside a URL or a KEY=VALUE pair.
INLINE_SECRET = re.compile(
    r"(?i)(?:(?<=password=)|(?<=pwd=)|(?<=token=)|(?<=secret=))[^&;\s'\"]+|(?<=:)[^/:@\s]+(?=@[\w.-]+[:/])"
)

notes: list[str] = []  # Those of the current run, for its summary.


def note(sentence: str) -> None:
    if sentence not in notes:
        notes.append(sentence)
        print(f"Note: {sentence}", file=sys.stderr)


def for_the_shell(sentence: str) -> str:
    """The library's mend, df.filter(...), as the flag that does the same."""
    return re.sub(
        r"df\.filter\(('.*'|\".*\")\)", lambda m: f"--where {shlex.quote(ast.literal_eval(m[1]))}", sentence
    )


def without_secrets(text: str, args: Namespace) -> str:
    for option, variable in vars(args).items():
        if option.endswith("_password_env") and (password := os.environ.get(variable)):
            text = text.replace(password, "***")
    return INLINE_SECRET.sub("***", text)


def cause_of(error: BaseException | str) -> str:
    """What Spark, the JVM or a worker said, without the stack traces and query plans around it."""
    text = str(error)
    for pattern in (r"^Caused by: (.+)", r"^[\w.]+(?:Error|Exception): (.+)", r"^: (.+)"):
        if causes := re.findall(pattern, text, re.MULTILINE):
            text = causes[-1]
            break
    first_line = text.strip().partition("\n")[0] or type(error).__name__
    return re.sub(r"^(?:[a-z]\w*\.)+\w+Exception: | SQLSTATE: .*", "", first_line)
