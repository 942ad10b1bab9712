"""Logging to MLflow, and the pyfunc that a logged model loads as. Logged models name this module."""

import json
import math
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spark_uplift.errors import InputError
from spark_uplift.models.archive import FORMAT_VERSION, READABLE_VERSIONS, from_bytes, to_bytes
from spark_uplift.models.base import Model

if TYPE_CHECKING:
    import pandas as pd

    from spark_uplift.evaluation.results import Evaluation

_NEEDED_TO_PREDICT = ("numpy", "pandas", "pyarrow", "numba", "scipy")
_LONGEST_PARAMETER = 500  # What every tracking server accepts. settings.json has the whole values.


def log_to_mlflow(
    model: Any, evaluation: "Evaluation | None" = None, name: str = "model", **options: Any
) -> Any:
    """Log a model with its parameters and, given an evaluation, its recommendation, metrics and report.

    It all goes to the active run, or else to a new one. Returns MLflow's `ModelInfo`, whose `model_uri`
    loads with `mlflow.pyfunc.load_model` where there is no Spark.

    Args:
        model: A fitted model, or what `spark_uplift.load` returned.
        evaluation: What `evaluate` returned.
        name: The model's name within the run. Any but the default also prefixes its parameters, metrics and files.
        options: Passed to `mlflow.pyfunc.log_model`, such as `input_example` and `registered_model_name`.
    """
    local = getattr(model, "local", model)
    if not isinstance(local, Model):
        raise InputError(
            f"log_to_mlflow takes a fitted uplift model, not {type(model).__name__}. "
            "Pass what fit returned or, from a pipeline, its uplift stage."
        )
    if evaluation is not None and not hasattr(evaluation, "beats_random"):
        raise InputError(f"evaluation must be what evaluate returned, not {type(evaluation).__name__}.")
    try:
        import mlflow
    except ModuleNotFoundError as error:
        mend = 'Install it from the project folder with: pip install ".[mlflow]"'
        raise ImportError(f"log_to_mlflow needs MLflow. {mend}") from error

    settings = {"estimator": local.kind, **local.training.settings, "control": local.arms[0]}
    prefix = "" if name == "model" else f"{name}."  # So that several models can share a run.
    with nullcontext() if mlflow.active_run() else mlflow.start_run():
        mlflow.log_params(
            {
                prefix + key: str(value)[:_LONGEST_PARAMETER]
                for key, value in settings.items()
                if value is not None
            }
        )
        mlflow.log_dict(settings, f"{prefix}settings.json")
        mlflow.log_text(repr(local), f"{prefix}model.txt")
        mlflow.log_metrics({prefix + key: value for key, value in _metrics(local, evaluation).items()})
        if evaluation is not None:
            mlflow.set_tags(
                {prefix + key: getattr(evaluation, key) for key in ("recommendation", "best_blanket")}
            )
            mlflow.log_text(evaluation.to_html(), f"{prefix}report.html")
            mlflow.log_dict(evaluation.to_dict(), f"{prefix}evaluation.json")
        return _log_pyfunc(local, name, options)


def _metrics(model: Model, evaluation: "Evaluation | None") -> dict[str, float]:
    summary = model.summary()
    metrics = {
        "training_rows": sum(model.training.rows),
        "trees": summary["trees"],
        "leaves": summary["leaves"],
    }
    if evaluation is not None:
        metrics["beats_random"] = evaluation.beats_random
        gain = "gain_over_blanket", evaluation.gain_over_blanket, *evaluation.gain_interval
        for metric, value, lower, upper in [gain, *evaluation.metrics.itertuples()]:
            metrics |= {metric: value, f"{metric}_lower": lower, f"{metric}_upper": upper}
    return {key: float(value) for key, value in metrics.items() if math.isfinite(value)}


def _log_pyfunc(model: Model, name: str, options: dict[str, Any]) -> Any:
    import mlflow.pyfunc

    # The package travels with the model, so that serving needs no index that carries it.
    defaults: dict[str, Any] = {
        "artifact_path" if mlflow.__version__.startswith("2.") else "name": name,
        "code_paths": [str(Path(__file__).parent)],
        "pip_requirements": [f"{package}=={version(package)}" for package in _NEEDED_TO_PREDICT],
    }
    if (example := options.get("input_example")) is not None:  # MLflow infers none for a loader module.
        defaults["signature"] = mlflow.models.infer_signature(example, model.predict(example))
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "uplift")
        folder.mkdir()
        (folder / "model.npz").write_bytes(to_bytes(model))
        (folder / "scoring.json").write_text(json.dumps({"format_version": FORMAT_VERSION}))
        return mlflow.pyfunc.log_model(loader_module=__name__, data_path=str(folder), **defaults | options)


@dataclass(frozen=True)
class _Pyfunc:
    model: Model

    def predict(self, frame: "pd.DataFrame", params: dict[str, Any] | None = None) -> "pd.DataFrame":
        return self.model.predict(frame)


def _load_pyfunc(folder: str) -> _Pyfunc:
    """MLflow calls this by name."""
    scoring = json.loads(Path(folder, "scoring.json").read_text())
    if scoring["format_version"] not in READABLE_VERSIONS:
        raise InputError(
            f"The logged model has format version {scoring['format_version']}. Upgrade spark-uplift."
        )
    return _Pyfunc(from_bytes(Path(folder, "model.npz").read_bytes()))
