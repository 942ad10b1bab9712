"""The command line as a Spark job: spark-submit [SPARK OPTIONS] jobs/uplift.py COMMAND [OPTIONS]."""

import sys

from spark_uplift.cli.main import main

if __name__ == "__main__":
    # Databricks reports any SystemExit as a failure, even that of code 0.
    if code := main():
        sys.exit(code)
