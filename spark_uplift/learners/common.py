"""What fitting any of the three models involves."""

import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, TypeVar

import numpy as np

from spark_uplift.bins.intake import Intake
from spark_uplift.bins.layout import ROWS, WEIGHT
from spark_uplift.errors import InputError, listing
from spark_uplift.experiment.scan import Experiment
from spark_uplift.models.base import Model, Training
from spark_uplift.numerics.threads import in_parallel
from spark_uplift.settings import CRITERIA, CriterionSettings, Settings
from spark_uplift.trees.criteria import CTS, FOR_BINARY_OUTCOMES, Rules
from spark_uplift.trees.routing import Trees, used_features
from spark_uplift.trees.source import Census

_PROBE_BUDGET = 30_000_000  # Rows times features times trees.

AnyModel = TypeVar("AnyModel", bound=Model)


def needs_rates(settings: Settings) -> bool:
    """Whether the criterion compares rates, and so takes no baseline off the outcome."""
    return (
        isinstance(settings, CriterionSettings) and CRITERIA.index(settings.criterion) in FOR_BINARY_OUTCOMES
    )


def require_fitting_outcome(settings: Any, facts: Experiment) -> None:
    if needs_rates(settings) and not facts.binary:
        others = [name for code, name in enumerate(CRITERIA) if code not in FOR_BINARY_OUTCOMES]
        raise InputError(
            f"criterion={settings.criterion!r} needs an outcome of 0 and 1, but column {settings.outcome_col!r} "
            f"runs from {facts.lowest:g} to {facts.highest:g}. Use one of {listing(others)}."
        )


def require_every_arm(present: np.ndarray, facts: Experiment, where: str) -> None:
    """`present[arm]` says whether the rows that estimate the leaves have enough of it."""
    for arm in np.flatnonzero(~present):
        raise InputError(
            f"Arm {facts.arms[arm]!r} has too few units ({facts.rows[arm]:,} rows) in {where}. "
            "Leave that arm out, bring more units, or set honest=False."
        )


def weighted_shares(census: Census) -> np.ndarray:
    weights = census.bag_sums[..., WEIGHT].sum(axis=0)
    return weights / weights.sum()


def criterion_rules(
    settings: CriterionSettings, census: Census, min_leaf: int, min_arm: int, variance_penalty: float
) -> Rules:
    """`min_leaf` and `min_arm` are the defaults."""
    criterion = CRITERIA.index(settings.criterion)
    return Rules(
        criterion,
        settings.min_samples_leaf or min_leaf,
        settings.min_samples_arm or min_arm,
        weighted_shares(census),
        min_gain=-1e-300 if criterion == CTS else 0.0,  # CTS takes splits that gain nothing.
        variance_penalty=variance_penalty,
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


def scarce_arm_notes(facts: Experiment, rules: Rules, share: float) -> list[str]:
    """Every leaf needs rows of every arm, so one tiny arm can hide what the others show.

    `share` of the rows choose a tree's splits.
    """
    arm = int(np.argmin(facts.rows))
    limiting = facts.rows[arm] * share < 8 * rules.min_arm and rules.criterion != CTS
    if not (arm and limiting and 10 * facts.rows[arm] < max(facts.rows[1:])):
        return []
    note = (
        f"Arm {facts.arms[arm]!r} has only {facts.rows[arm]:,} rows, and every leaf needs {rules.min_arm} of each "
        "arm, so few splits were possible. To see how the other arms' effects vary, fit without it."
    )
    warnings.warn(note, stacklevel=2)
    return [note]


def swap_changes(
    predict: Callable[[np.ndarray], np.ndarray], forests: list[Trees], bins: np.ndarray
) -> np.ndarray:
    """For each feature, how much predictions change when it is swapped between rows: its total Sobol index.

    `forests` are the trees behind `predict`, and the rows must be in a random order.
    """
    used = used_features(forests)
    bins = bins[:, : max(_PROBE_BUDGET // (len(used) * (sum(map(len, forests)) + 20) + 1), 200)].copy()
    usual = predict(bins)

    def change(feature: int) -> float:
        swapped = bins.copy()
        swapped[feature] = np.roll(bins[feature], 1)
        return float(np.mean((predict(swapped) - usual) ** 2))

    changes = np.zeros(len(bins))
    changes[used] = list(in_parallel(change, list(used)))
    return changes


def with_importances(model: AnyModel, typical: np.ndarray) -> AnyModel:
    """Splits that only chase noise or the baseline change the effects little, and so count for little."""
    changes = swap_changes(model.effects, model.effect_trees, typical)
    importances = changes / changes.sum() if changes.any() else changes
    return replace(model, training=replace(model.training, importances=tuple(importances.tolist())))
