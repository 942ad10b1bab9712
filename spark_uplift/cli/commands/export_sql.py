"""Write a saved model as a SELECT that scores a table. A local folder needs no Spark."""

import io
import sys
from argparse import Namespace
from dataclasses import replace
from typing import Any

from spark_uplift.cli.job import open_model
from spark_uplift.cli.locations import document
from spark_uplift.cli.options import ENGINE, MODEL, OVERWRITE, Option
from spark_uplift.cli.prices import PREFIX, PRICES, prices_of

OPTIONS = [
    replace(MODEL, positional=True),
    Option("table", str, "The table to score, named as in a query.", required=True),
    Option("dialect", str, "spark, duckdb, postgres, bigquery or snowflake.", "spark"),
    Option("output", str, "A local file for the query. It is printed unless this is set."),
    OVERWRITE,
    PREFIX,
    *PRICES,
    *ENGINE,
]


def run(args: Namespace) -> dict[str, Any]:
    file = document(args, "query")
    query = open_model(args).with_prefix(args.prefix).to_sql(args.table, args.dialect, **prices_of(args))
    n_bytes = len(query.encode())
    if file:
        file.write(query + "\n", args.overwrite)
        print(f"Wrote {n_bytes:,} bytes of {args.dialect} SQL to {args.output}.")
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # A level with a character replaced would never match.
        print(query)
    return {"model": args.model, "dialect": args.dialect, "output": args.output, "bytes": n_bytes}
