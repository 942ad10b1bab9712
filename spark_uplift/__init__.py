"""Honest uplift trees, forests and boosting, in Spark or in one process."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names load on first use: executors import only what a task needs, and a command only what it runs.
_HOME_OF = {
    "InputError": "errors",
    "PolicyTree": "estimators",
    "PolicyTreeModel": "estimators",
    "UpliftBoosting": "estimators",
    "UpliftBoostingModel": "estimators",
    "UpliftForest": "estimators",
    "UpliftForestModel": "estimators",
    "UpliftTree": "estimators",
    "UpliftTreeModel": "estimators",
    "UpliftEvaluator": "evaluation.evaluator",
    "allocate": "policy.allocation",
    "check_experiment": "evaluation.check",
    "compare": "evaluation.comparison",
    "cross_predict": "evaluation.cross_prediction",
    "effect_scores": "evaluation.effect_scores",
    "evaluate": "evaluation.evaluate",
    "group_effects": "evaluation.group_effects",
    "load": "models.archive",
    "log_to_mlflow": "tracking",
    "plan_test": "evaluation.planning",
    "rank_features": "evaluation.feature_ranking.features",
    "train_test_split": "experiment.split",
}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOME_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
