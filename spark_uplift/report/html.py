"""The HTML report, and results as a notebook shows them. The templates escape every value."""

from base64 import b64encode
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from spark_uplift.report import findings

_TEMPLATES = Environment(
    loader=PackageLoader(__package__ or ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def _picture(result: Any, kind: str) -> str:
    return "data:image/png;base64," + b64encode(result.plot(kind).png()).decode()


_TEMPLATES.globals.update(findings=findings, picture=_picture)


def report_html(result: Any, title: str | None) -> str:
    title = title or f"Uplift report: {result.experiment.outcome}"
    return _TEMPLATES.get_template("report.html").render(result=result, check=result.experiment, title=title)


def evaluation_html(result: Any) -> str:
    return _TEMPLATES.get_template("notebook.html").render(result=result, check=result.experiment)


def experiment_html(check: Any) -> str:
    return _TEMPLATES.get_template("notebook.html").render(result=None, check=check)
