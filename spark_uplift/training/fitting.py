"""What fitting any of the three models involves."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, TypeVar

import numpy as np

from spark_uplift.core.criteria import CTS, FOR_BINARY_OUTCOMES, Rules
from spark_uplift.core.layout import ROWS, WEIGHT
from spark_uplift.core.settings import CRITERIA, CriterionSettings, Settings
from spark_uplift.core.sources import Census, in_parallel
from spark_uplift.errors import InputError, listing
from spark_uplift.models.base import Model, Training
from spark_uplift.training.intake import Facts, Intake

_PROBE_BUDGET = 30_000_000  # Rows times features times trees.

AnyModel = TypeVar("AnyModel", bound=Model)
Fit = Callable[[Any, Intake, Any], Model]  # Takes a Source and the estimator's own Settings.


def needs_rates(settings: Settings) -> bool:
    """Whether the criterion compares rates, and so takes no baseline off the outcome."""
    return (
        isinstance(settings, CriterionSettings) and CRITERIA.index(settings.criterion) in FOR_BINARY_OUTCOMES
    )


def require_fitting_outcome(settings: Any, facts: Facts) -> None:
    if needs_rates(settings) and not facts.binary:
        others = [name for code, name in enumerate(CRITERIA) if code not in FOR_BINARY_OUTCOMES]
        raise InputError(
            f"criterion={settings.criterion!r} needs an outcome of 0 and 1, but column {settings.outcome_col!r} "
            f"runs from {facts.lowest:g} to {facts.highest:g}. Use one of {listing(others)}."
        )


def require_every_arm(present: np.ndarray, facts: Facts, where: str) -> None:
    """`present[arm]` says whether the rows that estimate the leaves have enough of it."""
    for arm in np.flatnonzero(~present):
        raise InputError(
            f"Arm {facts.arms[arm]!r} has too few units ({facts.rows[arm]:,} rows) in {where}. "
            "Leave that arm out, bring more units, or set honest=False."
        )


def weighted_shares(census: Census) -> np.ndarray:
    weights = census.bag_sums[..., WEIGHT].sum(axis=0)
    return weights / weights.sum()


def criterion_rules(settings: CriterionSettings, census: Census, min_leaf: int, min_arm: int) -> Rules:
    """`min_leaf` and `min_arm` are the defaults."""
    criterion = CRITERIA.index(settings.criterion)
    return Rules(
        criterion,
        settings.min_samples_leaf or min_leaf,
        settings.min_samples_arm or min_arm,
        weighted_shares(census),
        min_gain=-1e-300 if criterion == CTS else 0.0,  # CTS takes splits that gain nothing.
        variance_penalty=2.0 if settings.honest else 0.0,
        normalize=settings.normalize,
        control_emphasis=float(settings.control_emphasis),
        shrinkage=float(settings.n_reg),
    )


def describe_training(settings: Settings, intake: Intake, census: Census, notes: list[str]) -> Training:
    facts, given = intake.facts, asdict(settings)
    del given["execution"]  # The model is the same either way.
    # Spark's float sums depend on the order of the rows in their last digits.
    means = tuple(float(f"{mean:.9g}") for mean in facts.mean_outcomes)
    rows = tuple(census.bag_sums[..., ROWS].sum(axis=0).tolist())
    return Training(given, facts.arms, facts.binary, rows, means, tuple(notes))


def with_importances(model: AnyModel, typical: np.ndarray) -> AnyModel:
    """A feature matters as much as the predicted effects change when it is swapped between rows.

    This is its total Sobol index. Splits that only chase noise or the baseline change little.
    """
    used = np.unique(np.concatenate([trees.nodes["feature"][~trees.is_leaf] for trees in model.effect_trees]))
    n_trees = sum(map(len, model.effect_trees))
    bins = typical[:, : max(_PROBE_BUDGET // (len(used) * (n_trees + 20) + 1), 200)].copy()
    effects = model.estimate(bins).effects

    def change(feature: int) -> float:
        swapped = bins.copy()
        swapped[feature] = np.roll(bins[feature], 1)
        return float(np.mean((model.estimate(swapped).effects - effects) ** 2))

    changes = np.zeros(len(typical))
    changes[used] = list(in_parallel(change, list(used)))
    importances = changes / changes.sum() if changes.any() else changes
    return replace(model, training=replace(model.training, importances=tuple(importances.tolist())))
