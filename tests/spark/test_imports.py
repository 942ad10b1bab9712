import subprocess
import sys


def test_an_executor_needs_no_library_for_display_or_sql():
    hidden = "import sys; sys.modules.update(dict.fromkeys(['tqdm', 'matplotlib', 'jinja2', 'sqlglot']))"
    modules = ("estimators", "evaluation.evaluate", "policy.allocation", "tables.spark.table", "datasets")
    imports = "; ".join(f"import spark_uplift.{name}" for name in modules)
    subprocess.run([sys.executable, "-c", f"{hidden}; {imports}"], check=True)
