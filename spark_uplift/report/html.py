"""The HTML report, and results as a notebook shows them. The templates escape every value."""

from base64 import b64encode
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from spark_uplift.report import advice, findings

_TEMPLATES = Environment(
    loader=PackageLoader(__package__ or ""),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def _address(picture: Any) -> str:
    return "data:image/png;base64," + b64encode(picture.png()).decode()


def _chart(result: Any, kind: str, narrow: bool = False) -> str:
    from spark_uplift.report.charts import plot_evaluation
    from spark_uplift.report.style import NARROW, WIDE

    return _address(plot_evaluation(result, kind, NARROW if narrow else WIDE))


_TEMPLATES.globals.update(advice=advice, findings=findings, picture=_chart)


def report_html(result: Any, title: str | None, model: Any = None) -> str:
    check, model = result.experiment, getattr(model, "local", model)
    return _TEMPLATES.get_template("report.html").render(
        result=result,
        check=check,
        title=title or f"Uplift report: {findings.label(check, check.outcome)}",
        tree=_address(model.plot()) if hasattr(model, "plot") else None,
    )


def evaluation_html(result: Any) -> str:
    return _TEMPLATES.get_template("notebook.html").render(result=result, check=result.experiment)


def experiment_html(check: Any) -> str:
    return _TEMPLATES.get_template("notebook.html").render(result=None, check=check)
