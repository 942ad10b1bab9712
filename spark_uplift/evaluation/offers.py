"""The columns that say how a score would rank the rows, what it would offer each, and what that pays."""

from dataclasses import dataclass, field

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from spark_uplift.errors import listing
from spark_uplift.evaluation import scores
from spark_uplift.evaluation.scores import Prices, ScoreColumns
from spark_uplift.evaluation.snapshot import Rule
from spark_uplift.spark.columns import find_column
from spark_uplift.spark.experiment import Experiment

_FREE = 1e-100  # Stands for a cost of zero, so that free treatments come first, in order of their gain.


@dataclass
class Targeting:
    """Collects `columns`, named as counting.py wants them, and the `rules` that they must satisfy."""

    df: DataFrame
    experiment: Experiment
    columns: dict[str, Column] = field(default_factory=dict)
    rules: list[Rule] = field(default_factory=list)
    effects: list[Column] = field(default_factory=list)  # The score's: one, or one for each treatment.

    def _offer(self, name: str, options: list[Column]) -> None:
        if len(options) > 1:
            self.columns[f"{name}_offer"] = scores.best_treatment(options).cast("byte")

    def _rank(self, name: str, score_col: ScoreColumns) -> list[Column]:
        effects, self.columns[name] = scores.read_effects(
            self.df, score_col, self.experiment.arms[1:], self.rules
        )
        self._offer(name, effects)
        return effects

    def _treat_where_positive(self, gain: Column, options: list[Column]) -> None:
        self.columns["policy"] = (gain <= 0).cast("byte")
        self._offer("policy", options)

    def add_score(self, score_col: ScoreColumns) -> None:
        self.effects = self._rank("score", score_col)
        self._treat_where_positive(self.columns["score"], self.effects)

    def add_rival(self, score_col: ScoreColumns) -> None:
        self._rank("rival", score_col)

    def add_truth(self) -> None:
        """Simulated data has the true effects. A score that pools several treatments has no one truth."""
        treatments = self.experiment.arms[1:]
        names = [f"true_uplift_{arm}" for arm in treatments]
        if len(treatments) == 1 and scores.has_column(self.df, "true_uplift"):
            names = ["true_uplift"]
        if len(names) == len(self.effects) and all(scores.has_column(self.df, name) for name in names):
            truths = [scores.finite_column(self.df, name, self.rules) for name in names]
            self.columns["truth"] = scores.pick(truths, scores.best_treatment(self.effects))

    def add_prices(self, prices: Prices) -> None:
        arm, outcome = self.experiment.arm, self.experiment.outcome
        paid = prices.upfront
        if prices.on_conversion is not None:
            paid = [cost + each * outcome for cost, each in zip(paid, prices.on_conversion, strict=True)]
        self.columns["value"] = prices.value
        self.columns["money"] = prices.value * outcome - F.coalesce(scores.pick(paid, arm), F.lit(0.0))

        costs = prices.expected
        if len(self.effects) < len(costs):
            # One score for all treatments: they are mixed as in the experiment.
            rows = [treatment["rows"] for treatment in self.experiment.by_arm[1:]]
            costs = [sum((cost * (n / sum(rows)) for cost, n in zip(costs, rows, strict=True)), F.lit(0.0))]
        nets = prices.nets(self.effects, costs)
        self.columns["spend"] = scores.pick(costs, scores.best_treatment(nets))
        self.columns["yield"] = scores.greatest(nets) / F.greatest(self.columns["spend"], F.lit(_FREE))
        self._offer("yield", nets)
        self._treat_where_positive(scores.greatest(nets), nets)

    def add_actions(self, action_col: str) -> None:
        """Judge these actions in place of treating wherever a gain is predicted."""
        arms, column = self.experiment.arms, find_column(self.df, action_col)[0].cast("string")
        action = F.coalesce(*(F.when(column == arm, i) for i, arm in enumerate(arms)))
        mend = f"Each row needs one of {listing(arms)}; give allocate the control's name."
        self.rules.append(Rule(action.isNotNull(), f"Column {action_col!r} does not name an arm", mend))
        self.columns["policy"] = (action == 0).cast("byte")
        if len(arms) > 2:
            otherwise = self.columns.get("policy_offer", F.lit(0))
            self.columns["policy_offer"] = F.when(action > 0, action).otherwise(otherwise).cast("byte")
