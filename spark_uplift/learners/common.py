"""What fitting any of the three models involves."""

from dataclasses import asdict, replace
from typing import TypeVar

import numpy as np

from spark_uplift.adjustment.training import Adjusted
from spark_uplift.bins.layout import ROWS
from spark_uplift.errors import InputError
from spark_uplift.experiment.scan import Experiment
from spark_uplift.models.base import Model, Training
from spark_uplift.models.calibration import Calibration
from spark_uplift.settings import CRITERIA, CriterionSettings, Settings
from spark_uplift.trees.criteria import CAUSAL, CTS
from spark_uplift.trees.estimands import ArmMeans, Estimand, ShrunkMeans
from spark_uplift.trees.importances import swap_changes

AnyModel = TypeVar("AnyModel", bound=Model)


def require_every_arm(present: np.ndarray, facts: Experiment, where: str) -> None:
    """`present[arm]` says whether the rows that estimate the leaves have enough of it."""
    for arm in np.flatnonzero(~present):
        raise InputError(
            f"Arm {facts.arms[arm]!r} has too few units ({facts.rows[arm]:,} rows) in {where}. "
            "Leave that arm out, bring more units, or set honest=False."
        )


def arm_estimand(
    settings: CriterionSettings, min_arm: int, variance_penalty: float, coarse: bool
) -> Estimand:
    """`min_arm` is the default."""
    code, min_arm = CRITERIA.index(settings.criterion), settings.min_samples_arm or min_arm
    if code == CTS:
        return ShrunkMeans(min_arm=min_arm, shrinkage=float(settings.n_reg))
    emphasis = float(settings.control_emphasis)
    return ArmMeans(code, min_arm, variance_penalty, settings.normalize, emphasis, coarse and code == CAUSAL)


def describe_training(settings: Settings, adjusted: Adjusted) -> Training:
    facts, census, given = adjusted.intake.facts, adjusted.source.census, asdict(settings)
    del given["execution"]  # The model is the same either way.
    # Spark's float sums depend on the order of the rows in their last digits.
    means = tuple(float(f"{mean:.9g}") for mean in facts.mean_outcomes)
    rows = tuple(census.bag_sums[..., ROWS].sum(axis=0).tolist())
    return Training(given, facts.arms, facts.binary, rows, means, tuple(adjusted.notes))


def uncalibrated(adjusted: Adjusted) -> Calibration:
    facts = adjusted.intake.facts
    return Calibration.within((facts.lowest, facts.highest), len(facts.arms) - 1)


def with_importances(model: AnyModel, typical: np.ndarray) -> AnyModel:
    """Splits that only chase noise or the baseline change the effects little, and so count for little."""
    changes = np.bincount(model.binner.owners, swap_changes(model.effects, model.effect_trees, typical))
    importances = changes / changes.sum() if changes.any() else changes
    return replace(model, training=replace(model.training, importances=tuple(importances.tolist())))
