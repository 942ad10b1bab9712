"""The metrics of `evaluate` as a pyspark.ml Evaluator, for CrossValidator and TrainValidationSplit."""

from typing import Any

from pyspark.ml.evaluation import Evaluator
from pyspark.ml.param import Param, Params
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable
from pyspark.sql import DataFrame

from spark_uplift.errors import InputError, require_frame, suggestion
from spark_uplift.evaluation.arguments import checked_roles, whole_percent
from spark_uplift.evaluation.evaluate import measure, open_study
from spark_uplift.evaluation.study import Roles
from spark_uplift.settings import PARAMETERS, USUAL_LEVEL
from spark_uplift.spark.session import plain_errors

METRICS = (
    "qini",
    "auuc",
    "qini_area",
    "uplift_area",
    "autoc",
    "criteo_auuc",
    "uplift_at_k",
    "response",
    "mse",
)
_ROLES = tuple(Roles.__dataclass_fields__)


def _param(name: str, doc: str | None = None) -> Param[Any]:
    return Param(Params._dummy(), name, doc or PARAMETERS[name].metadata["doc"])


class UpliftEvaluator(Evaluator, DefaultParamsReadable["UpliftEvaluator"], DefaultParamsWritable):
    """One figure for a scored experiment. The parameters are `evaluate`'s, and:

    metric: `qini`, `auuc`, `qini_area`, `uplift_area`, `autoc`, `criteo_auuc`; `uplift_at_k`, the effect
        among the top fraction `k`; `response`, the expected outcome when each row gets its best arm; or
        `mse` against `true_uplift`, the only one where lower is better.
    """

    metric = _param("metric", f"One of {', '.join(METRICS)}.")
    k = _param("k", "The top fraction, for uplift_at_k.")
    score_col = _param("score_col", "The column where higher means treat first.")
    treatment_col = _param("treatment_col")
    outcome_col = _param("outcome_col")
    control = _param("control")
    id_col = _param("id_col")
    weight_col = _param("weight_col")
    propensity_col = _param("propensity_col")
    feature_cols = _param("feature_cols")
    categorical_cols = _param("categorical_cols")
    adjust = _param("adjust", "Correct for confounding where features predict the arm.")

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self._setDefault(metric="qini", k=0.3, score_col="uplift", adjust=True)
        self.setParams(**params)

    def setParams(self, **params: Any) -> "UpliftEvaluator":
        known = [param.name for param in self.params]
        for name in params.keys() - set(known):
            raise InputError(f"UpliftEvaluator has no parameter {name!r}. {suggestion(name, known)}")
        params |= checked_roles(**{name: params.get(name) for name in _ROLES})
        self._set(**{name: value for name, value in params.items() if value is not None})
        self._checked_metric()
        return self

    def _checked_metric(self) -> str:
        metric = self.getOrDefault("metric")
        if metric not in METRICS:
            raise InputError(f"metric cannot be {metric!r}. {suggestion(str(metric), METRICS)}")
        whole_percent(self.getOrDefault("k"))
        return str(metric)

    def isLargerBetter(self) -> bool:
        return self._checked_metric() != "mse"

    @plain_errors()
    def _evaluate(self, dataset: DataFrame) -> float:
        require_frame("UpliftEvaluator", dataset)
        metric, values = self._checked_metric(), {p.name: v for p, v in self.extractParamMap().items()}
        roles = checked_roles(**{name: values.get(name) for name in _ROLES})
        study, targeting = open_study(dataset, roles, values["score_col"], USUAL_LEVEL)
        if metric == "mse":
            targeting.add_truth()
            if "truth" not in targeting.columns:
                raise InputError(
                    "The metric mse needs the true effects, in true_uplift or true_uplift_<arm>."
                )
        adjust = values["adjust"] and metric != "mse" and not study.roles.propensity_col
        balance = study.balance(study.sample()) if adjust else None
        _, measures = measure(study, targeting, balance, adjust)
        if metric == "uplift_at_k":
            return float(measures.curve().at[whole_percent(values["k"]), "effect"])
        if metric == "response":
            return float(measures.policies().at["model", "response"])
        return measures.true_error()["mse"] if metric == "mse" else float(measures.areas[metric].value)
