"""Other libraries, each as a function that fits and returns a predictor of the effect.

All are in the `benchmarks` extra, except grf, which needs R. `x` is a float matrix, `w` is 0 or 1.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

CORES = len(os.sched_getaffinity(0))
DEPTH, LEAF, FEATURES_PER_NODE = 8, 100, 4


def transformed(w, y):
    """An outcome whose expectation is the effect, for plain regressors."""
    share = w.mean()
    return y * (w - share) / (share * (1 - share))


def _utboost(x, w, y, **options):
    import utboost

    binary = np.isin(y, (0, 1)).all()
    model = (utboost.UTBClassifier if binary else utboost.UTBRegressor)(n_threads=CORES, **options)
    model.fit(X=x, ti=w, y=y)
    return lambda x: np.diff(model.predict(x), axis=1)[:, 0]


def utboost_forest(x, w, y, n_trees=100):
    shape = {"max_depth": DEPTH, "num_leaves": 2**DEPTH, "min_data_leaf": LEAF, "max_bin": 255}
    sampling = {"subsample": 0.5, "subsample_freq": 1, "colsample": FEATURES_PER_NODE / x.shape[1]}
    return _utboost(x, w, y, ensemble_type="bagging", criterion="ed", iterations=n_trees, **shape, **sampling)


def utboost_boosting(x, w, y):
    return _utboost(x, w, y)


def lightgbm_forest(x, w, y, n_trees=100):
    import lightgbm

    shape = {"max_depth": DEPTH, "num_leaves": 2**DEPTH, "min_data_in_leaf": LEAF, "max_bin": 255}
    sampling = {
        "bagging_fraction": 0.5,
        "bagging_freq": 1,
        "feature_fraction_bynode": FEATURES_PER_NODE / x.shape[1],
    }
    options = {"objective": "l2", "boosting": "rf", "verbose": -1, "num_threads": CORES, **shape, **sampling}
    return lightgbm.train(options, lightgbm.Dataset(x, transformed(w, y)), n_trees).predict


def lightgbm_r_learner(x, w, y):
    """Cross-fitted nuisances, then boosting on the R-loss, all with early stopping."""
    import lightgbm

    fold = np.random.default_rng(0).integers(5, size=len(y))

    def fit(target, weight, objective, held_out):
        options = {"objective": objective, "learning_rate": 0.05, "num_leaves": 15, "verbose": -1}
        train, valid = (
            lightgbm.Dataset(x[rows], target[rows], weight=weight[rows]) for rows in (~held_out, held_out)
        )
        return lightgbm.train(
            options, train, 1000, [valid], callbacks=[lightgbm.early_stopping(20, verbose=False)]
        )

    def residuals(target):
        objective, fitted = "binary" if np.isin(target, (0, 1)).all() else "l2", np.empty(len(y))
        for k in range(5):
            fitted[fold == k] = fit(target, np.ones(len(y)), objective, fold == k).predict(x[fold == k])
        return target - fitted

    outcome, arm = residuals(y), residuals(w)
    models = [fit(outcome / arm, arm**2, "l2", fold == k) for k in range(5)]
    return lambda x: np.mean([model.predict(x) for model in models], axis=0)


def causalml_forest(x, w, y, n_trees=100):
    from causalml.inference.tree import CausalRandomForestRegressor, UpliftRandomForestClassifier

    shape = {"n_estimators": n_trees, "max_depth": DEPTH, "min_samples_leaf": LEAF, "n_jobs": CORES}
    shape["max_features"] = min(FEATURES_PER_NODE, x.shape[1])
    if not np.isin(y, (0, 1)).all():
        return CausalRandomForestRegressor(**shape).fit(X=x, treatment=w, y=y).predict
    model = UpliftRandomForestClassifier(control_name="0", **shape)
    model.fit(X=x, treatment=w.astype(str), y=y)
    return lambda x: model.predict(x)[:, 0]


def causalml_x_learner(x, w, y):
    from causalml.inference.meta import BaseXRegressor
    from lightgbm import LGBMRegressor
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    assignment = make_pipeline(StandardScaler(), LogisticRegression()).fit(x, w)

    def propensity(x):
        return assignment.predict_proba(x)[:, 1].clip(0.001, 0.999)

    model = BaseXRegressor(LGBMRegressor(verbose=-1))
    model.fit(X=x, treatment=w, y=y, p=propensity(x))
    return lambda x: model.predict(x, p=propensity(x))[:, 0]


def econml_forest(x, w, y, n_trees=100):
    from econml.grf import CausalForest

    shape = {
        "max_depth": DEPTH,
        "min_samples_leaf": LEAF,
        "max_features": FEATURES_PER_NODE,
        "max_samples": 0.5,
    }
    model = CausalForest(n_trees, honest=False, inference=False, n_jobs=CORES, **shape).fit(x, w, y)
    return lambda x: model.predict(x)[:, 0]


def econml_dml(x, w, y):
    from econml.dml import CausalForestDML
    from lightgbm import LGBMClassifier, LGBMRegressor

    nuisance = {"learning_rate": 0.08, "num_leaves": 15, "verbose": -1}
    models = {"model_y": LGBMRegressor(**nuisance), "model_t": LGBMClassifier(**nuisance)}
    return CausalForestDML(discrete_treatment=True, random_state=0, **models).fit(y, w, X=x).effect


def ydf_forest(x, w, y, n_trees=100):
    import ydf

    def table(x):
        return {f"x{i}": np.ascontiguousarray(column) for i, column in enumerate(x.T)}

    ydf.verbose(0)
    learner = ydf.RandomForestLearner(
        label="y",
        uplift_treatment="w",
        task=ydf.Task.CATEGORICAL_UPLIFT,
        num_trees=n_trees,
        max_depth=DEPTH + 1,  # It counts the root.
        min_examples=LEAF,
        num_candidate_attributes=FEATURES_PER_NODE,
        bootstrap_size_ratio=0.5,
        sampling_with_replacement=False,
        compute_oob_performances=False,
        num_threads=CORES,
    )
    model = learner.train(table(x) | {"y": y.astype(int), "w": w.astype(int)})
    # YDF picks for itself which arm is the control, so its sign is set from the average effect.
    sign = np.sign(model.predict(table(x[:10_000])).mean() * (y[w == 1].mean() - y[w == 0].mean()))
    return lambda x: sign * model.predict(table(x))


def grf(x, w, y):
    """R fits and predicts in one call, so the work happens in the predictor."""

    def predict(test):
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, name) for name in ("train.csv", "test.csv", "effects.txt")]
            pd.DataFrame(x).add_prefix("x").assign(treatment=w, outcome=y).to_csv(paths[0], index=False)
            pd.DataFrame(test).add_prefix("x").to_csv(paths[1], index=False)
            subprocess.run(["Rscript", Path(__file__).with_name("grf.R"), *paths], check=True)
            return np.loadtxt(paths[2])

    return predict
