"""How often PolicyTree, group_effects, compare and plan_test are right, on experiments drawn at random.

python benchmarks/decision_coverage.py rules groups compare plans [--runs 200] [--first-seed 0]
"""

import argparse
import warnings

import numpy as np
import pandas as pd

import spark_uplift as su

FEATURES = ["x0", "x1", "x2", "x3", "level"]
EFFECTS = {
    "none": lambda x: 0 * x.x0,
    "constant": lambda x: 0 * x.x0 + 1,
    "one cut": lambda x: np.sign(x.x0 - 0.3),
    "and": lambda x: 2 * ((x.x0 > -0.3) & (x.x2 < 3)) - 1,
    "exclusive or": lambda x: np.sign(x.x0 * x.x1),
    "slope": lambda x: x.x0 + x.x1 / 2,
}


def people(random, n_rows, n_levels):
    return pd.DataFrame(
        {
            "x0": random.normal(size=n_rows),
            "x1": random.normal(size=n_rows),
            "x2": random.integers(6, size=n_rows),
            "x3": np.where(random.random(n_rows) < 0.2, np.nan, random.exponential(size=n_rows)),
            "level": random.integers(n_levels, size=n_rows).astype(str),
        }
    )


def drawn(seed, shape, n_rows=4000, size=0.25, designs=("plain", "ids", "known", "confounded")):
    """An experiment with `true_uplift`, its roles, and the effect as a function. `size` is in units of the noise."""
    random = np.random.default_rng(seed)
    frame, roles = people(random, n_rows, random.choice([3, 8, 30])), {}
    design, kind = random.choice(designs), random.choice(["normal", "binary", "skewed"])
    share, shock = random.choice([0.5, 0.5, 0.3, 0.85]), 0
    chance, draws = np.full(n_rows, share), random.random(n_rows)
    if design == "ids":
        frame["id"], roles["id_col"] = random.integers(n_ids := random.choice([60, 600]), size=n_rows), "id"
        draws, shock = random.random(n_ids)[frame.id], random.uniform(-1, 1, n_ids)[frame.id]
    elif design != "plain":
        chance = 1 / (1 + (1 / share - 1) * np.exp(-0.7 * frame.x1.clip(-2, 2)))
    frame["treatment"] = (draws < chance) * 1
    if design == "known":
        frame["chance"], roles["propensity_col"] = np.where(frame.treatment, chance, 1 - chance), "chance"
    scale = size * (0.45 if kind == "binary" else 1)

    def effect(rows):
        return scale * EFFECTS[shape](rows).clip(-1.5, 1.5)

    frame["true_uplift"] = effect(frame)
    level, gained = np.tanh(frame.x1) + shock, frame.treatment * frame.true_uplift
    if kind == "binary":
        frame["outcome"] = (random.random(n_rows) < 0.35 + 0.08 * level + gained) * 1
    else:
        noise = random.normal(size=n_rows) if kind == "normal" else random.lognormal(size=n_rows) / 2.16
        frame["outcome"] = 3 + 0.5 * level + gained + noise
    return frame, roles, effect, design


def report(records, by):
    groups = pd.DataFrame(records).groupby(by, sort=False)
    print(groups.mean(numeric_only=True).round(3).assign(runs=groups.size()).to_string(), "\n", flush=True)


def within(value, lower, upper):
    return (lower <= value) & (value <= upper)


def rules(seeds):
    """With no cost, so that under `none` every rule is as good as any other: the hardest case for pruning."""
    records = []
    for shape in EFFECTS:
        for seed in seeds if shape == "none" else seeds[: len(seeds) // 5]:
            frame, roles, effect, design = drawn([seed, list(EFFECTS).index(shape)], shape)
            model = su.PolicyTree(FEATURES, **roles).fit(frame)
            fresh = people(np.random.default_rng(seed), 20_000, frame.level.nunique())
            truth, treated = effect(fresh), model.transform(fresh).action == "1"
            earned, blanket = (truth * treated).mean(), max(truth.mean(), 0)
            possible = truth.clip(0).mean() - blanket
            records.append(
                {
                    "effect": shape,
                    "design": design,
                    "has rules": len(model.rules()) > 1,
                    "rules": len(model.rules()),
                    "share of possible gain": (earned - blanket) / possible if possible else np.nan,
                    "net gain covered": within(earned, *model.net_gain_interval) * 1.0
                    if treated.any()
                    else np.nan,
                }
            )
    report(records, "effect")
    report([record for record in records if record["effect"] == "none"], "design")


def groups(seeds):
    records = []
    for seed in seeds:
        for shape in ("none", "slope"):
            frame, roles, _, design = drawn([seed, 10], shape)
            frame["band"] = frame.x0 > 0
            by = ["band", "x2"] if seed % 2 else ["level"]
            features = FEATURES if design == "confounded" or seed % 4 == 0 else None
            found = su.group_effects(frame, by, feature_cols=features, **roles)
            truth = frame.groupby(by).true_uplift.mean().to_numpy()
            record = {"case": f"{shape}, {design}", "any finding": (found.finding != "unclear").any()}
            record["effect covered"] = within(truth, found.effect_lower, found.effect_upper).mean()
            if seed % 2:  # The control's mean is then the same in every group.
                control = (
                    0.35 if frame.outcome.nunique() == 2 else 3.0 if frame.outcome.min() < 1.2 else 3.763
                )
                record["lift covered"] = within(truth / control, found.lift_lower, found.lift_upper).mean()
            records.append(record)
    report(sorted(records, key=lambda record: record["case"]), "case")


def compare(seeds):
    """A tree against a stump, by profit. The truth is what their out-of-fold actions earn on these rows."""
    records = []
    for seed in seeds:
        for shape in ("none", "slope"):
            frame, roles, _, _ = drawn([seed, 11], shape, 3000, designs=("plain", "ids", "known"))
            if "id" in frame and frame.groupby("treatment").id.nunique().min() < 15:
                continue  # Too few for a tree in every fold.
            # Uncalibrated, so that they act on noise and differ even where there is no effect.
            shared = {"feature_cols": FEATURES[:3], "adjust": False, "max_depth": 2, **roles}
            estimators = {
                "tree": su.UpliftTree(prune=False, **shared),
                "stump": su.UpliftTree(prune=False, **shared | {"max_depth": 1}),
            }
            truth = {}
            for name, estimator in estimators.items():
                truth[name] = frame.true_uplift[su.cross_predict(estimator, frame, 3).uplift > 0].sum()
            table = su.compare(estimators, frame, 3, value=1).table
            truth, second = pd.Series(truth)[table.index], table.iloc[1]
            gap = truth.diff().iloc[1]
            records.append(
                {
                    "effect": shape,
                    "finding": second.finding == "worse",
                    "value covered": within(truth, table.lower, table.upper).mean(),
                    "difference covered": within(gap, second.difference_lower, second.difference_upper),
                    "finding by qini": np.nan
                    if shape != "none"
                    else 1.0 * (su.compare(estimators, frame, 3).table.finding == "worse").any(),
                }
            )
    report(records, "effect")


def plans(seeds):
    """The share of the planned tests in which group_effects finds the effect, for a power of 0.8."""
    random, records = np.random.default_rng(seeds[0]), []

    def customers(n_rows, effect, per_id=1):
        ids = np.arange(n_rows) // per_id
        before, shock = random.normal(size=n_rows), random.normal(size=n_rows)[ids] * (per_id > 1) / 2
        return pd.DataFrame(
            {"id": ids, "before": before, "outcome": random.normal(5 + before + shock + effect)}
        )

    def rates(baseline):
        return lambda n_rows, effect: pd.DataFrame({"outcome": random.random(n_rows) < baseline + effect})

    features, ids = {"feature_cols": ["before"]}, {"id_col": "id"}
    cases = {
        "rate 5%, lift 30%": (su.plan_test(0.05, lift=0.3), rates(0.05), {}),
        "rate 30%, a fall, control 10%": (su.plan_test(0.3, -0.05, control_share=0.1), rates(0.3), {}),
        "rate 10%, 3 treatments, 2,000 rows": (su.plan_test(0.1, rows=2000, treatments=3), rates(0.1), {}),
        "amount, 40 rows": (su.plan_test(5, rows=40, std=2**0.5), customers, {}),
        "past table, features": (su.plan_test(customers(50_000, 0), 0.1, **features), customers, features),
        "past table, ids of 10 rows": (
            su.plan_test(customers(50_000, 0, 10), 0.15, **ids),
            lambda n_rows, effect: customers(n_rows, effect, 10),
            ids,
        ),
    }
    for name, (plan, make, roles) in cases.items():
        for _ in seeds:
            arms = [
                make(plan.control_rows, 0),
                *(make(plan.rows, plan.effect) for _ in range(plan.treatments)),
            ]
            frame = pd.concat(arms, keys=range(len(arms)), names=["treatment"]).reset_index(level=0)
            frame["id"] = frame.get("id", 0) * len(arms) + frame.treatment
            found = su.group_effects(frame, None, control=0, **roles).finding != "unclear"
            records.append({"plan": name, "rows": plan.rows, "power": found.mean()})
    report(records, "plan")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=("rules", "groups", "compare", "plans"))
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    given = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    for task in given.tasks:
        globals()[task](range(given.first_seed, given.first_seed + given.runs))
