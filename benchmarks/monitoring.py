"""How often `drift` and the note on codes speak up, on populations drawn at random.

python benchmarks/monitoring.py [POPULATIONS]
"""

import sys
import warnings

import numpy as np
import pandas as pd

from spark_uplift import UpliftBoosting, UpliftForest, UpliftTree


def rows_of(population, n_rows, draw):
    shape, rng = np.random.default_rng(population), np.random.default_rng([population, draw])
    rows = pd.DataFrame(
        {
            "level": rng.normal(size=n_rows),
            "years": rng.integers(shape.integers(10, 200), size=n_rows),
            "visits": rng.negative_binomial(1, shape.uniform(0.02, 0.5), n_rows),
            "spend": rng.lognormal(3, 1, n_rows).round() * (rng.random(n_rows) < shape.uniform(0.02, 1)),
            "town": rng.zipf(shape.uniform(1.1, 2), n_rows).astype(str),
            "gaps": np.where(rng.random(n_rows) < shape.uniform(0, 0.1), np.nan, rng.random(n_rows)),
            "shop": rng.integers(n_shops := shape.integers(10, 100), size=n_rows),
            "treatment": rng.integers(2, size=n_rows),
        }
    )
    baseline = (
        np.sin(rows.years / rows.years.max() * shape.uniform(1, 9)) + np.log1p(rows.visits + rows.spend) / 2
    )
    outcome = rng.normal(
        baseline + shape.normal(0, 0.5, n_shops)[rows.shop] + rows.treatment * (rows.level > 0)
    )
    return rows.assign(outcome=outcome > shape.uniform(1, 4) if population % 2 else outcome)


def study(population):
    n_trained = [400, 3000, 20_000][population // 3 % 3]
    rows = rows_of(population, n_trained, 0)
    estimator = [UpliftTree, UpliftForest, UpliftBoosting][population % 3]
    model = estimator(feature_cols=list(rows)[:7]).fit(rows).local
    codes = "".join(note for note in model.notes if "look like codes" in note)
    for draw, n_rows in enumerate([10, 100, 1000, 10_000] * 3, 1):
        fresh = rows_of(population, n_rows, draw)
        changed = {
            "fresh": fresh,
            "shifted": fresh.assign(level=fresh.level + 0.5),
            "nulls": fresh.assign(level=fresh.level.mask(fresh.index % 10 == 0)),
        }
        yield {"trained": n_trained, "scored": n_rows} | {
            **{name: model.drift(table).drifted.any() for name, table in changed.items()},
            "code noted": "'shop'" in codes,
            "quantity noted": any(name in codes for name in ("years", "visits", "spend")),
        }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    found = pd.DataFrame([row for i in range(int(sys.argv[1]) if sys.argv[1:] else 36) for row in study(i)])
    print(
        found.groupby(["trained", "scored"]).mean().round(2),
        f"{found.fresh.sum()} false alarms in {len(found)}",
    )
