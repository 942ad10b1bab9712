"""The learners that the yardstick holds ours against, each set up as a careful user would.

The three R-learners share cross-fitted nuisances, which are a blend of LightGBM and a linear model.
"""

from functools import cached_property

import numpy as np
import pandas as pd
import peers
from scipy import sparse
from scipy.optimize import nnls

PENALTIES = np.logspace(-1, 7, 33)


def _ridge(x, y, weights=None):
    """With the penalty chosen by generalised cross-validation. `x` may be sparse, and is large if it is."""
    weights = np.ones(len(y)) if weights is None else weights
    means, mean = x.T @ weights / weights.sum(), np.average(y, weights=weights)
    gram = x.T @ (sparse.diags(weights) @ x)
    gram = (gram.toarray() if sparse.issparse(gram) else gram) - weights.sum() * np.outer(means, means)
    values, vectors = np.linalg.eigh(gram)
    along, inverse = (x.T @ (weights * (y - mean))) @ vectors, 1 / (values + PENALTIES[:, None])
    left = weights @ (y - mean) ** 2 - (2 - values * inverse) * inverse @ along**2
    slopes = vectors @ (along * inverse[np.argmin(left / (len(y) - 1 - inverse @ values) ** 2)])
    return lambda x: x @ slopes + mean - means @ slopes


class Rivals:
    """Each method returns its effects on the test rows."""

    def __init__(self, train, test):
        features = [name for name in train if name.startswith("x")]
        self.n, both = len(train), pd.concat([train[features], test[features]], ignore_index=True)
        self.frame = both.astype({name: "category" for name in features if both[name].dtype == object})
        self.w, self.y = train.treatment.to_numpy(float), train.outcome.to_numpy(float)
        self.fold = np.random.default_rng(0).integers(4 if self.n < 500_000 else 2, size=self.n)

    @cached_property
    def scaled(self):
        """Standardised numbers, and a flag for each level."""
        numbers, texts = self.frame.select_dtypes("number"), self.frame.select_dtypes("category")
        numbers = ((numbers - numbers.mean()) / (numbers.std() + 1e-12)).clip(-6, 6).to_numpy(float)
        flags = [
            sparse.eye(len(c.cat.categories), format="csr")[c.cat.codes.values] for _, c in texts.items()
        ]
        matrix = sparse.hstack([numbers, *flags], format="csr") if flags else numbers
        return matrix.toarray() if flags and matrix.shape[1] < 300 else matrix

    @cached_property
    def plain(self):
        """Flags for a few levels. Many are replaced by their mean outcome."""
        frame = self.frame.copy()
        for name, column in frame.select_dtypes("category").items():
            if len(column.cat.categories) > 40:
                means = pd.Series(self.y).groupby(column[: self.n].astype(str)).mean()
                frame[name] = column.astype(str).map(means).fillna(self.y.mean())
        return pd.get_dummies(frame).to_numpy(float)

    def _boosted(self, target, weights, rate):
        """For each fold, the model that stopped on it."""
        import lightgbm

        options = {
            "objective": "binary" if np.isin(target, (0, 1)).all() else "l2",
            "learning_rate": rate,
            "num_leaves": 8 if self.n < 10_000 else 15 if self.n < 500_000 else 63,
            "min_data_in_leaf": max(20, int(self.n**0.5 / 3)),
            "feature_fraction": 0.7,
            "force_col_wise": True,
            "bagging_fraction": 0.7,
            "bagging_freq": 1,
            "verbose": -1,
        }
        whole = lightgbm.Dataset(self.frame[: self.n], target, weight=weights, params=options)
        for k in range(self.fold.max() + 1):
            held = self.fold == k
            train, valid = (whole.subset(np.flatnonzero(rows)) for rows in (~held, held))
            stop = lightgbm.early_stopping(20, verbose=False)
            yield (
                np.flatnonzero(held),
                lightgbm.train(options, train, 2000, [valid], callbacks=[stop], keep_training_booster=True),
            )

    def _residuals(self, target):
        fitted = np.full((self.n, 3), target.mean())
        for held, model in self._boosted(target, None, 0.1):
            fitted[held, 1] = model.predict(self.frame.iloc[held])
            others = np.setdiff1d(np.arange(self.n), held, assume_unique=True)[:300_000]
            fitted[held, 2] = _ridge(self.scaled[others], target[others])(self.scaled[held])
        weights = nnls(fitted[:, 1:] - fitted[:, :1], target - fitted[:, 0])[0]
        fitted = fitted[:, 0] + (fitted[:, 1:] - fitted[:, :1]) @ weights
        return target - (fitted.clip(0.02, 0.98) if target is self.w else fitted)

    @cached_property
    def r_problem(self):
        """The target and the weights whose least squares is the R-loss."""
        outcome, arm = self._residuals(self.y), self._residuals(self.w)
        return outcome / arm, arm**2 / np.mean(arm**2)

    def r_lightgbm(self):
        models = self._boosted(*self.r_problem, 0.05)
        return np.mean([model.predict(self.frame[self.n :]) for _, model in models], axis=0)

    def r_ridge(self):
        return _ridge(self.scaled[: self.n], *self.r_problem)(self.scaled[self.n :])

    def r_network(self):
        """The mean of three, each stopped early on its own fifth of the rows."""
        from sklearn.neural_network import MLPRegressor

        (target, weights), effects = self.r_problem, []
        mean = np.average(target, weights=weights)
        unit, x = np.average((target - mean) ** 2, weights=weights) ** 0.5, self.scaled.astype(np.float32)
        for seed in range(3):
            batch = int(np.clip(self.n / 50, 32, 512))
            model = MLPRegressor(
                hidden_layer_sizes=32, alpha=0.05, batch_size=batch, learning_rate_init=0.003
            )
            model.set_params(
                early_stopping=True, validation_fraction=0.2, n_iter_no_change=6, random_state=seed
            )
            model.fit(x[: self.n], ((target - mean) / unit).astype(np.float32), weights)
            effects.append(mean + unit * model.predict(x[self.n :]))
        return np.mean(effects, axis=0)

    def t_ridge(self):
        arms = [np.flatnonzero(self.w == arm) for arm in (0, 1)]
        control, treated = (_ridge(self.scaled[rows], self.y[rows])(self.scaled[self.n :]) for rows in arms)
        return treated - control

    def grf(self):
        return peers.grf(self.plain[: self.n], self.w, self.y)(self.plain[self.n :])

    def bart(self):
        """Hahn, Murray and Carvalho's causal BART, given our cross-fitted propensities' linear part."""
        from stochtree import BCFModel

        x, model = self.plain, BCFModel()
        propensity = _ridge(self.scaled[: self.n], self.w)(self.scaled).clip(0.02, 0.98)
        model.sample(
            x[: self.n], self.w, self.y, propensity[: self.n], num_gfr=10, num_mcmc=200,
            general_params={"random_seed": 0},
        )  # fmt: skip
        test = x[self.n :]
        return model.predict(test, np.ones(len(test)), propensity[self.n :], type="mean", terms="cate")


# Each with the most rows that it is given.
RIVALS = {
    "LightGBM R": (Rivals.r_lightgbm, np.inf),
    "Ridge R": (Rivals.r_ridge, 1_000_000),
    "Network R": (Rivals.r_network, 1_000_000),
    "Ridge T": (Rivals.t_ridge, 1_000_000),
    "grf": (Rivals.grf, 10_000),
    "BART": (Rivals.bart, 5_000),
}
