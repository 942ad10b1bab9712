"""The first pass of an evaluation: what must be known of all rows before any can be counted.

counts.py lists a block's values.
"""

from dataclasses import dataclass

import numpy as np

from spark_uplift.adjustment.outliers import Outliers, tail_sums
from spark_uplift.adjustment.rows import COMPARED, overlap_of
from spark_uplift.bins.blocks import Block
from spark_uplift.experiment.scan import ID_GROUPS
from spark_uplift.numerics.statistics import ratio
from spark_uplift.numerics.sums import sums_by
from spark_uplift.tables.snapshot import Summary


@dataclass(frozen=True)
class Survey:
    names: frozenset[str]
    rows: np.ndarray  # By arm, like the next four.
    events: np.ndarray
    plain_means: np.ndarray
    weight: np.ndarray
    effective_rows: np.ndarray  # As many rows of equal weight would be as precise (Kish).
    plain_effects: np.ndarray  # By treatment, like the next two: weighted only as the user asked.
    compared_rows: np.ndarray  # The rows that its average effect is about,
    compared_weight: np.ndarray  # and their weight.
    outliers: Outliers | None
    n_units: int
    # Outcomes are counted as sign * (outcome - centre): higher is then better, a large mean costs no precision,
    # and a binary outcome is still 0 or 1.
    sign: int
    centre: float
    money_centre: float
    baseline: float
    worth: float  # The mean of value times baseline.
    binary: bool
    event_squares: dict[str, float]  # What one more event would add to the squares of `outcome` and `money`.

    @property
    def shares(self) -> np.ndarray:
        return self.weight / self.weight.sum()

    @property
    def is_partial(self) -> bool:
        """Whether some treatment is compared on only some of the rows that have weight."""
        return bool((self.compared_weight < (1 - 1e-9) * self.weight.sum()).any())


def survey_sums(rows: Block, n_arms: int, tails: tuple[float, float] | None) -> Summary:
    block, outcome = rows.arrays(), rows.outcome.astype(np.float64, copy=False)
    weight = block.get("weight", ones := np.ones(len(rows)))
    balanced = weight / block["propensity"] if "propensity" in block else weight
    averaged = {name: block[name] for name in ("money", "expected") if name in block} | {"outcome": outcome}
    if "expected" in block and "value" in block:
        averaged["worth"] = block["value"] * block["expected"]
    sized = {"outcome": outcome} | ({"money": block["value"] * outcome} if "value" in block else {})
    compared = overlap_of(rows, n_arms) == COMPARED if "overlap1" in block else None
    return {
        "plain": sums_by(rows.arm, n_arms, [outcome], weight=block.get("population", weight)),
        "compared": np.tile([[len(rows)], [weight.sum()]], n_arms - 1)
        if compared is None
        else np.stack([np.count_nonzero(compared, axis=1), compared @ weight]),
        "tails": tail_sums(*tails, n_arms, rows) if tails else 0,
        "arms": sums_by(rows.arm, n_arms, [ones, outcome != 0, outcome, weight, balanced, balanced**2]),
        "groups": np.bincount(block.get("group", [0]), minlength=ID_GROUPS),
        "names": dict.fromkeys(block, 0),
        "sums": {name: np.einsum("i,i", weight, values) for name, values in averaged.items()},
        "squares": {name: np.einsum("i,i", values, values) for name, values in sized.items()},
    }


def read_survey(found: Summary, binary: bool, sign: int, tails: tuple[float, float] | None) -> Survey:
    rows, events, outcomes, weight, balanced, balanced_squares = found["arms"].T
    plain = found["plain"][:, 1] / found["plain"][:, 0]
    means = {name: float(total / weight.sum()) for name, total in found["sums"].items()}
    # An amount that is hardly ever zero has no events to miss.
    rarity = 1 if binary else 1 - events.sum() / rows.sum()
    return Survey(
        names=frozenset(found["names"]),
        rows=rows.astype(np.int64),
        events=events.astype(np.int64),
        plain_means=outcomes / rows,
        weight=weight,
        effective_rows=balanced**2 / balanced_squares,
        plain_effects=plain[1:] - plain[0],
        compared_rows=found["compared"][0].astype(np.int64),
        compared_weight=found["compared"][1],
        outliers=Outliers.find(found["tails"], *tails) if tails else None,
        n_units=int(np.count_nonzero(found["groups"]) if "group" in found["names"] else rows.sum()),
        sign=sign,
        centre=float(sign < 0) if binary else means["outcome"],
        money_centre=means.get("money", 0.0),
        baseline=means.get("expected", 0.0),
        worth=means.get("worth", 0.0),
        binary=binary,
        event_squares={
            name: float(rarity * ratio(total, events.sum(), binary))
            for name, total in found["squares"].items()
        },
    )
