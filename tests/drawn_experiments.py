"""Experiments drawn at random with the troubles that real ones have, and what the product makes of them.

The tests run a few, and benchmarks/real_experiments.py runs hundreds.
"""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

import spark_uplift as su

TROUBLES = (
    "confounding",
    "untreated region",
    "arm in one region",
    "many levels",
    "ramp-up",
    "clusters",
    "outlier",
)
ESTIMATORS = {"tree": su.UpliftTree, "forest": su.UpliftForest, "boosting": su.UpliftBoosting}
TEST_ROWS = 10_000


def _smooth(random, width):
    """A function of the features with a spread near 1: a line, a bend, and one of three kinds of interaction."""
    (i, j, k), (a, b, c) = random.permutation(width)[:3], random.dirichlet(np.ones(3)) ** 0.5
    bend = [np.tanh, np.sin, np.sign, lambda x: np.abs(x) - 0.8][random.integers(4)]
    direction, cuts = random.normal(size=width) / width**0.5, random.normal(0, 0.5, 3)
    interaction = [
        lambda x: np.tanh(x[:, i]) * np.sign(x[:, k]),
        lambda x: np.maximum(x @ direction, 0) - 0.4,
        lambda x: 1.5 * (x[:, [i, j, k]] > cuts).all(axis=1) - 0.3,
    ][random.integers(3)]
    return lambda x: a * x[:, i] + 1.4 * b * bend(x[:, j]) + 1.4 * c * interaction(x)


@dataclass(frozen=True)
class Design:
    seed: int
    n_rows: int
    n_arms: int
    outcome: str
    effect: str
    troubles: tuple[str, ...]

    @classmethod
    def drawn(cls, seed, most_rows=100_000):
        random = np.random.default_rng([seed, 0])
        troubles = {*random.choice(TROUBLES, random.choice([0, 1, 1, 2, 2, 3]), replace=False).tolist()}
        n_arms, outcome = (
            int(random.choice([2, 2, 2, 3, 3, 5, 9])),
            str(random.choice(["normal", "binary", "revenue"])),
        )
        if "clusters" in troubles:  # Then the arm is the store's, and nothing about a row can sway it.
            troubles, n_arms = troubles & {"clusters", "outlier"}, min(n_arms, 3)
        n_arms = max(n_arms, 3) if "arm in one region" in troubles else n_arms
        troubles -= {"outlier"} if outcome == "binary" else set()
        n_rows = int(np.exp(random.uniform(np.log(1_500 * n_arms), np.log(most_rows))))
        effect = str(random.choice(["none", "none", "constant", "weak", "strong"]))
        return cls(seed, n_rows, n_arms, outcome, effect, tuple(sorted(troubles)))

    @property
    def roles(self):
        features = [f"x{j}" for j in range(self._fixed(1).integers(3, 13))] + ["region"]
        features += ["store"] * ("many levels" in self.troubles) + ["store_size"] * (
            "clusters" in self.troubles
        )
        roles = {"feature_cols": features, "control": 0}
        roles |= {"adjust_cols": ["day"]} if "ramp-up" in self.troubles else {}
        return roles | ({"id_col": "store"} if "clusters" in self.troubles else {})

    def _fixed(self, purpose):
        return np.random.default_rng([self.seed, purpose])

    def rows(self, n, draw):
        """The table, and `[row, treatment]` the true effects and whether each could be compared."""
        fixed, random, has = self._fixed(2), self._fixed(10 + draw), self.troubles.__contains__
        width = sum(name[0] == "x" for name in self.roles["feature_cols"])
        x = random.normal(size=(n, width)) + 0.5 * random.normal(size=(n, 1))
        north, day = random.random(n) < fixed.uniform(0.15, 0.5), random.integers(0, 28, n)
        n_stores = (
            fixed.integers(12, 60) * self.n_arms if has("clusters") else self.n_rows // fixed.integers(8, 60)
        )
        stores = random if has("clusters") else fixed  # A new experiment randomizes new stores.
        sizes, quality = stores.lognormal(0, 0.6, n_stores), stores.normal(size=n_stores)
        store, driver = random.choice(n_stores, n, p=sizes / sizes.sum()), _smooth(fixed, width)(x)

        shares, pulls = (
            fixed.dirichlet(np.full(self.n_arms, 8)),
            np.append(0, fixed.uniform(0.4, 1.1, self.n_arms - 1)),
        )
        sway = has("confounding") * driver.clip(-2, 2) + has("many levels") * quality[store].clip(-2, 2)
        chances = softmax(np.log(shares) + np.outer(sway + has("ramp-up") * (day - 14) / 8, pulls), axis=1)
        chances[north, 1:] *= not has("untreated region")
        chances[north, -1] *= not has("arm in one region")
        arm = (random.random(n)[:, None] * chances.sum(axis=1, keepdims=True) > chances.cumsum(axis=1)).sum(
            axis=1
        )
        arm = stores.permutation(n_stores)[store] % self.n_arms if has("clusters") else arm

        level = 0.6 * driver + 0.4 * _smooth(fixed, width)(x) + 0.7 * north + has("ramp-up") * (day - 14) / 16
        level = level + 0.4 * (has("clusters") or has("many levels")) * quality[store]
        average, spread = {"none": (0, 0), "constant": (0.3, 0), "weak": (0.2, 0.1), "strong": (0.2, 0.5)}[
            self.effect
        ]
        lifts = np.column_stack(
            [
                average * fixed.normal(1, 0.7) + spread * _smooth(fixed, width)(x)
                for _ in range(self.n_arms - 1)
            ]
        )
        scores, rate = np.column_stack([level, level[:, None] + lifts]), fixed.uniform(-3, -0.5)
        means = scores if self.outcome == "normal" else expit(rate + scores)
        own = means[np.arange(n), arm]
        y = random.normal(own) if self.outcome == "normal" else 1.0 * (random.random(n) < own)
        if self.outcome == "revenue":
            skew = fixed.uniform(0.5, 1.4)
            y, means = y * random.lognormal(3 - skew**2 / 2, skew, n), means * np.exp(3)
        if has("outlier"):
            y[random.integers(n)] = 10 ** fixed.uniform(3, 6) * y.std()

        table = pd.DataFrame(x).add_prefix("x").assign(region=np.where(north, "north", "south"), day=day)
        table = table.assign(
            store=np.char.add("s", store.astype(str)), store_size=sizes[store], treatment=arm, outcome=y
        )
        return table, means[:, 1:] - means[:, :1], chances[:, 1:] > 0


def trial(design, estimators=tuple(ESTIMATORS)):
    """One record for the check, and one for each estimator."""
    (train, truth, possible), (test, new_truth, new_possible) = (
        design.rows(design.n_rows, 0),
        design.rows(TEST_ROWS, 1),
    )
    arms = su.check_experiment(train, **design.roles).arms.iloc[1:]
    averages = np.average(truth, axis=0, weights=possible)
    covered = (arms.effect_lower <= averages) & (averages <= arms.effect_upper)
    variance = np.mean(((arms.effect_upper - arms.effect_lower) / 2 / 1.96) ** 2)
    facts = vars(design) | {"troubles": ", ".join(design.troubles) or "none"}
    yield facts | {
        "by": "check",
        "intervals": len(arms),
        "covered": covered.sum(),
        "finding": bool((arms.finding != "unclear").any()),
    }

    def error(effects):
        return np.mean(np.square(effects - new_truth)[new_possible])

    for name in estimators:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Overlap is poor")
            scored = ESTIMATORS[name](**design.roles).fit(train).transform(test)
        effects = np.array([list(dict(row).values()) for row in scored.arm_uplift])
        chosen = np.column_stack([np.ones(TEST_ROWS, bool), new_possible])[
            np.arange(TEST_ROWS), scored.best_arm.astype(int)
        ]
        record = {"by": name, "error": error(effects), "error_of_average": error(arms.effect.to_numpy())}
        record |= {
            "excess": (record["error"] - record["error_of_average"]) / variance,
            "untried": np.count_nonzero(~chosen),
        }
        if design.effect == "none":
            result = su.evaluate(scored)
            named = result.segments is not None and (result.segments.finding != "unclear").any()
            record["finding"] = bool(result.beats_random or named)
        yield facts | record
