"""The metrics of `evaluate` as a pyspark.ml Evaluator. Saved tuning models name this module."""

from dataclasses import dataclass, fields
from typing import Any, Self

from spark_uplift.errors import InputError
from spark_uplift.evaluation.evaluate import known_folds, model_roles
from spark_uplift.evaluation.offers import Offers, fold_rule, true_effects
from spark_uplift.evaluation.policies import Policies
from spark_uplift.evaluation.results import whole_percent
from spark_uplift.evaluation.study import Study, given_roles
from spark_uplift.policy.effects import Effects, measure_roles
from spark_uplift.settings import USUAL_LEVEL, Roles, parameter
from spark_uplift.spark_ml import Evaluator, Stage, documented
from spark_uplift.tables.frames import as_table

_AREAS = ("qini", "auuc", "qini_area", "uplift_area", "autoc", "criteo_auuc")


@dataclass(frozen=True, kw_only=True)
class EvaluatorSettings(Roles):
    metric: str = parameter(
        "qini",
        str,
        f"{', '.join(_AREAS)}; uplift_at_k; response, the expected outcome when each row gets its best arm; "
        "or mse against true_uplift, the only one where lower is better.",
        choices=(*_AREAS, "uplift_at_k", "response", "mse"),
    )
    k: float = parameter(0.3, float, "The top fraction, for uplift_at_k.")
    score_col: Any = parameter("uplift", Any, "The column where higher means treat first.")
    adjust: bool = parameter(True, bool, "Correct for confounding where features predict the arm.")


@documented
class UpliftEvaluator(Evaluator, Stage):
    """One figure for a scored experiment, for CrossValidator and TrainValidationSplit.

    A column that is not named is the one that the model behind the score used. Where a lower outcome is
    better, uplift_at_k and response change their sign, so that a larger figure is still the better one.
    """

    settings_class = EvaluatorSettings

    def setParams(self, **params: Any) -> Self:
        super().setParams(**given_roles(**params))
        whole_percent(self._settings().k)
        return self

    def isLargerBetter(self) -> bool:
        return self._settings().metric != "mse"

    def _evaluate(self, dataset: Any) -> float:
        settings = self._settings()
        metric, score_col = settings.metric, settings.score_col
        given = given_roles(
            **{spec.name: getattr(settings, spec.name) for spec in fields(Roles) if self.isSet(spec.name)}
        )
        table = as_table(dataset, settings.column_roles | measure_roles(score_col))
        with table.progress("UpliftEvaluator") as progress:
            adjust = settings.adjust and (metric != "mse" or bool(settings.adjust_cols))
            study = Study(table, model_roles(table, given, score_col, adjust), USUAL_LEVEL, progress, adjust)
            score = Effects.of(table, score_col, study.experiment.arms[1:], study.roles.higher_is_better)
            truth = true_effects(table, study.experiment, score) if metric == "mse" else None
            if metric == "mse" and not truth:
                raise InputError(
                    "The metric mse needs the true effects, in true_uplift or true_uplift_<arm>."
                )
            fold_col = known_folds(table, score_col)
            fold = fold_rule(table, fold_col) if fold_col else None
            measures = study.measure(Offers(study.experiment, score, truth, fold=fold, sign=score.sign))
        if metric == "uplift_at_k":
            return score.sign * float(measures.curve().at[whole_percent(settings.k), "effect"])
        if metric == "response":
            return score.sign * float(Policies(measures).table().at["model", "response"])
        return measures.true_error()["mse"] if truth else float(measures.areas[metric].value)
