"""Fitting a few rules: search on some rows, size the tree by cross-validation there, and judge it on the rest."""

import operator
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from spark_uplift.adjustment import notes
from spark_uplift.adjustment.scores import Balanced, Scores, population
from spark_uplift.bins.blocks import Block
from spark_uplift.bins.layout import BUCKETS_PER_BAG, N_BAGS, N_BUCKETS
from spark_uplift.errors import InputError, listing
from spark_uplift.experiment.arms import arm_name
from spark_uplift.experiment.holdout import with_holdout
from spark_uplift.experiment.scan import Experiment, scan
from spark_uplift.learners.common import with_importances
from spark_uplift.models.drift import with_reference
from spark_uplift.models.policy_tree import PolicyModel, RuleEstimates
from spark_uplift.models.schema import Training
from spark_uplift.numerics.statistics import ratio, t_quantiles
from spark_uplift.numerics.sums import addable, sums_by
from spark_uplift.policy.effects import measure_roles
from spark_uplift.policy.prices import Prices, refuse_recorded_cost
from spark_uplift.settings import PARAMETERS, Roles, checked_number, parameter, require_adjusting
from spark_uplift.tables.frames import as_table
from spark_uplift.tables.rules import enforce, reads_of, require
from spark_uplift.tables.snapshot import Snapshot
from spark_uplift.tables.table import Batch, Table
from spark_uplift.trees.policy_search import NO_FOLD, Search, flattened
from spark_uplift.trees.routing import Trees

_N_FOLDS, _CHOOSING_BAGS = 5, 40
_FOLD_OF_BAG = np.where(
    np.arange(N_BAGS) < _CHOOSING_BAGS, np.arange(N_BAGS) * _N_FOLDS // _CHOOSING_BAGS, NO_FOLD
)
_FOLD_OF_BUCKET = _FOLD_OF_BAG.repeat(BUCKETS_PER_BAG)
_MIN_LEAF = 50
_MOST_PAIR_BYTES = 40 << 30  # Of all the histograms of one pass, which are made a few at a time.
_MOST_ROOT_BYTES = 512 << 20
# The two-sided levels at which held-out rows must favour the first rules, and further ones. The folds' trees share
# their training rows, and so their luck, which makes these err more often than they say.
_FIRST_LEVEL, _FURTHER_LEVEL = 0.9995, 0.95
_TYPICAL_ROWS = 20_000
_ROWS, _WEIGHT, _GAINS = 0, 1, 2  # The channels of a leaf's sums. The gains are followed by as many effects.


def _as_for_estimators(name: str) -> Any:
    return field(default=PARAMETERS[name].default, metadata=PARAMETERS[name].metadata)


def _checked_price(name: str, price: Any) -> Any:
    if isinstance(price, Mapping) and name != "value":
        arms = (arm.item() if hasattr(arm, "item") else arm for arm in price)
        return {
            arm_name(arm): _checked_price("value" if isinstance(one, Mapping) else name, one)
            for arm, one in zip(arms, price.values(), strict=True)
        }
    return price if isinstance(price, str) else checked_number(name, price)


@dataclass(frozen=True, kw_only=True)
class PolicySettings(Roles):
    value: Any = parameter(1.0, Any, "The worth of one unit of the outcome: a number or a column.")
    cost: Any = parameter(
        0.0, Any, "Of treating a row: a number, a column, or a dict of either by treatment."
    )
    conversion_cost: Any = parameter(
        0.0, Any, "Like cost, but paid for each unit of the outcome: a discount."
    )
    max_depth: int = parameter(2, int, "The most conditions in a rule.", within=(0, 5))
    min_samples_leaf: int | None = _as_for_estimators("min_samples_leaf")
    max_bins: int = parameter(64, int, "The most bins or levels for a feature.", within=(2, 255))
    prune: bool = parameter(True, bool, "Keep only the rules that held-out rows support.")
    adjust: bool = _as_for_estimators("adjust")
    prefix: str = _as_for_estimators("prefix")
    seed: int = _as_for_estimators("seed")
    execution: str = _as_for_estimators("execution")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.feature_cols:
            raise InputError("feature_cols is required: list the columns known before the treatment.")
        require_adjusting(self, self.adjust)
        for name in ("value", "cost", "conversion_cost"):
            object.__setattr__(self, name, _checked_price(name, getattr(self, name)))
        for name in measure_roles(self.value, self.cost, self.conversion_cost):
            if name.casefold() in (self.treatment_col.casefold(), self.outcome_col.casefold()):
                raise InputError(
                    f"{name!r} is the treatment or the outcome, but a price is known before both."
                )

    @property
    def column_roles(self) -> dict[str, str]:
        return measure_roles(self.value, self.cost, self.conversion_cost) | super().column_roles


@dataclass(frozen=True)
class _Gains:
    """From scores to money."""

    prices: Prices
    discounts: Prices  # Whose costs are paid for each unit of the outcome.
    sign: int

    @classmethod
    def of(cls, table: Table, facts: Experiment, settings: PolicySettings) -> "_Gains":
        prices = Prices.of(table, facts.arms, settings.value, settings.cost, None)
        discounts = Prices.of(table, facts.arms, 0, settings.conversion_cost, None)
        gains = cls(prices, discounts, 1 if settings.higher_is_better else -1)
        if gains.reads:
            enforce(table, prices.rules + discounts.rules)
        refuse_recorded_cost(
            table, settings.treatment_col, facts.arms, settings.cost, settings.conversion_cost
        )
        return gains

    @property
    def reads(self) -> dict[str, Any]:
        return reads_of(self.prices.rules + self.discounts.rules)

    def extras(self, batch: Batch) -> dict[str, np.ndarray]:
        require(self.prices.rules + self.discounts.rules, batch) if self.reads else None
        return {f"price{i}": np.array(batch[name]) for i, name in enumerate(self.reads)}

    def __call__(self, scores: Scores, n_features: int, block: Block) -> Block:
        """The rows with the features alone, and in `extra` each channel but the first."""
        effects, outcomes, compared = scores(block)
        batch = {name: pa.array(block.extra[f"price{i}"]) for i, name in enumerate(self.reads)}
        effects = effects * compared  # Nothing shows that a treatment helps a row that had no chance of it.
        gains = self.sign * self.prices.value(batch) * effects - self.prices.costs(batch)
        weight = population(block)
        channels = [weight, *(weight * (gains - self.discounts.costs(batch) * outcomes)), *(weight * effects)]
        extra = {str(channel): values for channel, values in enumerate(channels, _WEIGHT)}
        return replace(
            block, bins=block.bins[:n_features], weight=None, baseline=None, extra=extra, _derived={}
        )


def _sizes(block: Block) -> np.ndarray:
    """[(sum of sizes, sum of squares), channel]"""
    return np.array(
        [[len(block)] * 2, *([np.abs(v).sum(), np.square(v).sum()] for v in block.extra.values())]
    ).T


def _channels(bounds: np.ndarray, wanted: Sequence[int], block: Block) -> np.ndarray:
    """[channel, row]: the rows, and then those that are wanted, rounded so that their sums are exact."""
    rounded = (addable(block.extra[str(channel)], bounds[channel], 4) for channel in wanted)
    return np.stack([np.ones(len(block)), *rounded])


def _leaf_sums(trees: Trees, bounds: np.ndarray, block: Block) -> np.ndarray:
    """[node, bucket, channel]"""
    channels, sums = _channels(bounds, range(_WEIGHT, len(bounds)), block), []
    for number in range(len(trees)):
        tree = trees.part(number, number + 1)
        sums.append(sums_by(tree.leaves(block.bins)[0], len(tree.nodes), channels, block.bucket, N_BUCKETS))
    return np.concatenate(sums)


@dataclass(frozen=True)
class _Candidate:
    tree: Trees
    sums: np.ndarray  # [node, bucket, channel]
    actions: np.ndarray  # By node: the arm that earns most on the rows that chose the tree.

    @classmethod
    def of(cls, tree: Trees, sums: np.ndarray, choosing: np.ndarray) -> "_Candidate":
        unpriced = cls(tree, tree.summed_upward(sums), np.empty(0))
        return replace(unpriced, actions=unpriced.by_arm[:, choosing].sum(axis=1).argmax(axis=1))

    @property
    def by_arm(self) -> np.ndarray:
        """The gains [node, bucket, arm]."""
        return self.sums[..., _WEIGHT : _WEIGHT + self.sums.shape[2] // 2] * (
            np.arange(self.sums.shape[2] // 2) > 0
        )

    @property
    def earned(self) -> np.ndarray:
        """By bucket."""
        leaves = self.tree.is_leaf
        return self.by_arm[leaves, :, self.actions[leaves]].sum(axis=0)

    def over_random(self, buckets: np.ndarray) -> np.ndarray:
        """For each of these buckets: what the rules earn beyond giving the same actions at random."""
        leaves = self.tree.is_leaf
        gains, weights = self.by_arm[:, buckets], self.sums[:, buckets, _WEIGHT]
        gains = gains - weights[..., None] * ratio(gains[0].sum(axis=0), weights[0].sum())
        shares = ratio(weights[leaves].sum(axis=1), weights[0].sum())
        return gains[leaves, :, self.actions[leaves]].sum(axis=0) - (
            gains[0][:, self.actions[leaves]] * shares
        ).sum(axis=1)


def _mean(totals: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From sums by bucket on the last axis: a mean, its standard error, and the degrees of freedom of that."""
    mean, n_filled = ratio(totals.sum(axis=-1), weights.sum(axis=-1)), np.count_nonzero(weights, axis=-1)
    squares = np.square(totals - mean[..., None] * weights).sum(axis=-1) * ratio(n_filled, n_filled - 1)
    return mean, ratio(np.sqrt(squares), weights.sum(axis=-1)), np.maximum(n_filled - 1.0, 0)


def _supported_size(by_fold: list[list[_Candidate]], inflation: float) -> int:
    """The position in a family that the held-out folds support.

    The first rules must earn more than the best blanket policy, and tell rows apart beyond doubt. That is far easier
    to show than the gain itself, and still rules out noise. Further rules must show their gain.
    """
    folds, size = np.arange(_N_FOLDS)[:, None] == _FOLD_OF_BUCKET, 0
    weights = np.concatenate([by_fold[0][0].sums[0, own, _WEIGHT] for own in folds])
    for larger in range(1, len(by_fold[0])):
        pairs = [(family[size], family[larger], own) for family, own in zip(by_fold, folds, strict=True)]
        gains = np.concatenate([(new.earned - old.earned)[own] for old, new, own in pairs])
        tested = gains if size else np.concatenate([new.over_random(own) for _, new, own in pairs])
        mean, error, freedom = _mean(tested, weights)
        level = (
            1 - (1 - (_FURTHER_LEVEL if size else _FIRST_LEVEL)) / max((len(by_fold[0]) - 1) / 3, 1) ** 0.5
        )
        if gains.sum() > 0 and freedom and mean > t_quantiles(level, freedom) * error * inflation**0.5:
            size = larger
    return size


def _estimates(chosen: _Candidate, inflation: float) -> RuleEstimates:
    held_out = _FOLD_OF_BUCKET == NO_FOLD
    sums = np.moveaxis(chosen.sums[:, held_out], 1, 2)  # [node, channel, bucket]
    weights = sums[:, _WEIGHT : _WEIGHT + 1]
    means, errors, freedom = _mean(sums[:, _GAINS:], weights)
    earned, blanket = chosen.earned[held_out], chosen.by_arm[0, held_out, chosen.actions[0]]
    totals, total_errors, _ = _mean(np.stack([earned, earned - blanket]), weights[0])
    return RuleEstimates(
        actions=chosen.actions.astype(np.int64),
        rows=sums[:, _ROWS].sum(axis=1).astype(np.int64),
        shares=chosen.sums[..., _WEIGHT].sum(axis=1) / chosen.sums[0, :, _WEIGHT].sum(),
        means=means,
        errors=errors * inflation**0.5,
        freedom=freedom[:, 0],
        totals=np.column_stack([totals, total_errors * inflation**0.5]),
    )


def _require_affordable(search: Search, max_depth: int) -> None:
    n_features, n_bytes = len(search.profile.n_bins), search.n_bytes(_N_FOLDS, max_depth)
    if max_depth and (n_bytes > _MOST_ROOT_BYTES or n_features * n_bytes > _MOST_PAIR_BYTES):
        raise InputError(
            f"{n_features:,} features of up to {search.profile.n_bins.max() - 1} bins, with {search.n_channels} arms, "
            "make too many rules to search. Lower max_bins, or choose fewer feature_cols with rank_features."
        )


def _chosen(snapshot: Snapshot, search: Search, settings: PolicySettings, inflation: float) -> _Candidate:
    folds = _FOLD_OF_BAG if settings.prune else np.where(_FOLD_OF_BAG == NO_FOLD, NO_FOLD, 0)
    families = search.run(snapshot, folds, settings.max_depth) if settings.max_depth else [[(0.0, None)]]
    n_sizes = max(map(len, families))
    # A search that ended early keeps its last tree.
    roots = [[family[min(size, len(family) - 1)][1] for size in range(n_sizes)] for family in families]
    trees = [
        flattened(root, search.profile.categorical)
        for own in roots
        for root in own[-n_sizes if settings.prune else -1 :]
    ]
    joined = Trees.join(trees)
    sums = snapshot.reduce(partial(_leaf_sums, joined, snapshot.tally[0]), operator.add, "judging the rules")
    left_out = np.arange(len(trees)) // n_sizes - 1
    candidates = [
        _Candidate.of(tree, own, (_FOLD_OF_BUCKET != NO_FOLD) & (fold != _FOLD_OF_BUCKET))
        for tree, own, fold in zip(trees, np.split(sums, joined.start[1:-1]), left_out, strict=True)
    ]
    by_fold = [candidates[first : first + n_sizes] for first in range(n_sizes, len(trees), n_sizes)]
    return candidates[_supported_size(by_fold, inflation) if by_fold else 0]


def _notes(balanced: Balanced, settings: PolicySettings) -> list[str]:
    if not (stage := balanced.stage):
        return [notes.TOO_SMALL] * settings.adjust
    found = [f"{note} The rules take it to do nothing for the rest." for note in balanced.overlap_notes()]
    for note in found[:1]:
        warnings.warn(note, stacklevel=2)
    if causes := [name for name in stage.causes if name not in balanced.intake.facts.adjusting]:
        found.append(
            f"Confounding was found: the arm can be predicted from {listing(causes, 5)}. The rules are adjusted for "
            "that, and hold if nothing else drove both the arm and the outcome. But a column that was recorded after "
            "the treatment looks the same, and must be taken out of feature_cols."
        )
    return found


def fit_policy(data: Any, settings: PolicySettings) -> PolicyModel:
    table = as_table(data, settings.column_roles)
    settings = with_holdout(table, settings)
    with table.progress("PolicyTree") as progress:
        progress.expect(8)
        progress.report("checking the experiment")
        facts = scan(table, settings)
        gains, n_treatments = _Gains.of(table, facts, settings), len(facts.arms) - 1
        balanced = Balanced.of(
            *(table, facts, settings, progress, settings.adjust, settings.max_bins, settings.seed),
            *(gains.reads, gains.extras),
            execution=settings.execution,
        )
        rows, features = balanced.rows, balanced.intake.features_alone()
        scores, n_features = (
            Scores.of(balanced, rows.sample, settings, settings.seed),
            len(features.binner.features),
        )
        snapshot = rows.written(partial(gains, scores, n_features), tally=_sizes, keeps_shard_keys=False)
        (bounds, squares), channels = snapshot.tally, range(_GAINS, _GAINS + n_treatments)
        bounds[channels] = bounds[channels].max()  # So that the gains of two treatments also add up exactly.
        search = Search(
            features.profile,
            partial(_channels, bounds, channels),
            n_channels=1 + n_treatments,
            min_leaf=settings.min_samples_leaf
            or max(_MIN_LEAF, snapshot.n_rows * _CHOOSING_BAGS // N_BAGS // 500),
            noise=float(f"{np.sqrt(squares[channels].mean() / snapshot.n_rows):.3g}"),
        )
        _require_affordable(search, settings.max_depth)
        chosen = _chosen(snapshot, search, settings, balanced.inflation)
    given = {name: value for name, value in asdict(settings).items() if name != "execution"}
    means = tuple(float(f"{mean:.9g}") for mean in facts.mean_outcomes)
    training = Training(given, facts.arms, facts.binary, facts.rows, means, tuple(_notes(balanced, settings)))
    model = PolicyModel(features.binner, training, chosen.tree, _estimates(chosen, balanced.inflation))
    typical = rows.sample.bins[:n_features, np.argsort(rows.sample.shard_key, kind="stable")[:_TYPICAL_ROWS]]
    typical = np.ascontiguousarray(typical)
    return with_reference(with_importances(model, typical), typical)
