"""The adjusted rows as a learner takes them: the features alone, with weights and baselines."""

import warnings
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from spark_uplift.adjustment import notes
from spark_uplift.adjustment.baselines import Baselines
from spark_uplift.adjustment.pilot import Pilot
from spark_uplift.adjustment.stage import FEATURES_BASELINE, MOSTLY, Adjustment
from spark_uplift.adjustment.support import trends, untried_treatments
from spark_uplift.bins.blocks import Block
from spark_uplift.bins.intake import Intake
from spark_uplift.errors import InputError
from spark_uplift.numerics.blas import one_blas_thread
from spark_uplift.settings import Settings
from spark_uplift.trees.estimands import Estimand
from spark_uplift.trees.estimates import arm_means, over_control
from spark_uplift.trees.routing import Ensemble
from spark_uplift.trees.source import Source, bag_tally

_MOST_UNWARNED = 0.02  # Of the rows, without overlap.


@dataclass(frozen=True)
class Adjusted:
    source: Source
    intake: Intake
    typical: np.ndarray  # The bins of some rows, in a random order.
    largest_weight: float | None
    shares: np.ndarray  # Those that the weights give the arms, wherever they overlap.
    partial_arms: np.ndarray  # By arm: whether it is compared on fewer rows than another treatment.
    inflation: np.ndarray  # See Adjustment.inflation.
    notes: list[str] = field(default_factory=list)
    baselines: Baselines | None = None  # Only for a thorough learner: others' may read adjust_cols.
    tried: Ensemble | None = None  # See untried_treatments.
    trends: Ensemble | None = None  # Set if that is.
    pilot: Pilot | None = None  # Its departures are in the rows' baselines.


def _for_learners(n_features: int, levels: list[str], kept: tuple[str, ...], block: Block) -> Block:
    extra = {name: values for name, values in block.extra.items() if name.startswith(kept) or name in levels}
    if len(block.bins) == n_features:
        return block.with_values(extra=extra)
    return replace(block, bins=block.bins[:n_features], extra=extra, _derived={})


def _average_effects(source: Source) -> np.ndarray:
    return over_control(arm_means(source.census.target.real(source.census.bag_sums.sum(axis=0))))


def _notes(stage: Adjustment, plain: np.ndarray, source: Source) -> list[str]:
    facts, lacking = stage.intake.facts, 1 - stage.compared.mean(axis=1)
    found, overlap = [notes.moved(stage, plain, _average_effects(source))], [*notes.left_out(stage, lacking)]
    if stage.causes:
        found[0] = (
            found[0] and f"{found[0]} An average leans towards the rows that were likely to get any arm."
        )
    if lacking.max() > _MOST_UNWARNED:
        if set(stage.causes) & (set(facts.adjusting) - set(stage.roles.feature_cols)):
            overlap[0] += " A model can keep a treatment from such rows only by its feature_cols."
        warnings.warn(overlap[0], stacklevel=2)
    if stage.outliers:
        sentence = stage.outliers.sentence(stage.roles.outcome_col, (facts.lowest, facts.highest), facts.arms)
        found.append(sentence and f"{sentence} The model leaves that part out.")
    return [*filter(None, found), *overlap]


@one_blas_thread()
def adjust(
    source: Source,
    intake: Intake,
    typical: np.ndarray,
    settings: Settings,
    estimand: Estimand,
    thorough: bool,
    piloted: bool = False,
) -> Adjusted:
    """`thorough` is for a learner that keeps the baseline, and needs the rows' shard keys.

    That one, and one that is `piloted`, may go on to the features' rarer levels, and so keep their hashes.
    """
    n_arms, features = source.census.n_arms, intake.features_alone()
    levelled = [position for position in intake.levelled if position < len(features.binner.columns)]
    features = replace(features, levelled=tuple(levelled) if thorough or piloted else ())
    typical = typical[: len(features.binner.features)]
    plain = Adjusted(
        source,
        features,
        typical,
        intake.largest_weight,
        source.census.shares,
        np.zeros(n_arms, bool),
        np.ones(n_arms - 1),
    )
    stage = Adjustment.begin(source, intake, settings, True, thorough) if settings.adjust else None
    trim = partial(_for_learners, len(features.binner.features), [f"level{i}" for i in features.levelled])
    if stage is None:
        if intake.facts.n_adjusting:
            raise notes.too_small_for(settings)
        return replace(plain, notes=[notes.TOO_SMALL] * settings.adjust)

    stage.cap_outliers()
    stage.balance(settings.seed)
    if estimand.takes_baseline:
        stage.remove_baseline(settings.seed)
    elif stage.compared_controls.min() < MOSTLY:
        raise InputError(
            f"Arm {intake.facts.arms[1 + int(stage.compared_controls.argmin())]!r} ran in only some of the rows, which "
            "this criterion cannot allow for. Use criterion='causal', or leave that arm out."
        )
    stage.finish()
    pilot = stage.remove_pilot() if piloted and stage.baselines and not stage.is_partial else None
    if (
        not stage.rows.steps
        and stage.rows.snapshot is source.snapshot
        and not (intake.levelled or intake.facts.n_adjusting)
    ):
        return plain

    features = features.within(stage.limits)
    target = estimand.target(features, stage.largest_weight, stage.baselines is not None)
    last = partial(trim, (FEATURES_BASELINE, *["overlap"] * stage.is_partial))
    snapshot = stage.rows.written(last, tally=bag_tally(target, n_arms), keeps_shard_keys=thorough)
    adjusted, compared = Source(snapshot, features.profile, target), stage.compared
    tried = untried_treatments(sample := trim(("overlap",), stage.rows.sample), features.profile, n_arms)
    return Adjusted(
        adjusted,
        features,
        typical,
        stage.largest_weight,
        stage.shares,
        np.append(False, (compared != compared.any(axis=0)).any(axis=1)),
        stage.inflation,
        _notes(stage, _average_effects(source), adjusted),
        stage.baselines if thorough else None,
        tried,
        trends(sample, tried, features.binner.features) if tried else None,
        pilot,
    )
