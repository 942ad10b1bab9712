"""Every training parameter, declared once for the Estimators, the config file and the flags."""

import math
import re
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

from spark_uplift.errors import InputError, listing, suggestion

CRITERIA = ("causal", "kl", "ed", "chi2", "cts", "ddp", "iddp", "it", "cit")

USUAL_LEVEL = 0.95  # Of the intervals that are shown without being asked for.

_MEASURES = ("outcome_col", "weight_col", "propensity_col")
MAX_FEATURES = 5_000
MAX_ARMS = 100
MAX_DEPTH = 64
MAX_TREES = 10_000
MAX_NODES = 20_000_000


def parameter(
    default: Any,
    kind: Any,
    doc: str,
    *,
    choices: tuple[str, ...] = (),
    within: tuple[float, float] | None = None,
) -> Any:
    """A dataclass field that describes itself.

    `kind` is str, bool, int, float, list (of column names), `Real` (an int or a float, which mean
    different things) or object (an arm: text, integer or boolean). `within` includes both ends.
    """
    return field(default=default, metadata={"kind": kind, "doc": doc, "choices": choices, "within": within})


def checked_value(name: str, value: Any, kind: type, choices: tuple[str, ...], within: Any) -> Any:
    """The value as a plain Python type, so that it can be saved as JSON."""
    if kind is list:
        if isinstance(value, str) or not hasattr(value, "__iter__"):
            raise InputError(f"{name} must be a list of column names, such as [{value!r}].")
        return [checked_value(f"Each of {name}", item, str, (), None) for item in value]
    value = value.item() if hasattr(value, "item") else value
    accepted: Any = {int: Integral, float: Real, object: (str, Real)}.get(kind, kind)
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind not in (bool, object)):
        words = {str: "text", bool: "true or false", int: "a whole number", object: "an arm's name"}
        raise InputError(f"{name} must be {words.get(kind, 'a number')}, not {value!r}.")
    if choices and value not in choices:
        raise InputError(f"{name} cannot be {value!r}. {suggestion(value, choices)}")
    if within and not within[0] <= value <= within[1]:
        raise InputError(f"{name} must be from {within[0]:,} to {within[1]:,}, not {value!r}.")
    return value


def _checked_field(spec: Field[Any], value: Any) -> Any:
    kind, choices, within = (spec.metadata[key] for key in ("kind", "choices", "within"))
    value = value if kind is Any else checked_value(spec.name, value, kind, choices, within)
    if spec.name == "prefix" and not re.fullmatch(
        r"([a-zA-Z]\w*)?", value, re.ASCII
    ):  # SQL takes it unquoted.
        raise InputError(f"prefix must be a letter and then letters, digits or underscores, not {value!r}.")
    return value


def checked_number(name: str, value: Any) -> float:
    """A finite number that is not negative."""
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        raise InputError(f"{name} must be a number, not {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be finite and not negative, not {value!r}.")
    return float(value)


@dataclass(frozen=True, kw_only=True)
class Roles:
    """Which column of an experiment is which."""

    feature_cols: list[str] = parameter(None, list, "Raw feature columns. Nulls are allowed.")
    adjust_cols: list[str] | None = parameter(
        None, list, "Columns to correct for but never target on, such as day or store. Scoring needs none."
    )
    categorical_cols: list[str] | None = parameter(
        None, list, "Numeric features to treat as categories. Strings always are."
    )
    treatment_col: str = parameter("treatment", str, "The arm that each row received.")
    outcome_col: str = parameter("outcome", str, "A binary or continuous outcome.")
    higher_is_better: bool = parameter(
        True, bool, "False for an outcome such as churn or cost. uplift stays the change in the outcome."
    )
    control: Any = parameter(None, object, "The control arm. Inferred only for 0/1 and false/true.")
    id_col: str | None = parameter(None, str, "The unit that was randomized. Its rows stay together.")
    weight_col: str | None = parameter(None, str, "Row weights, finite and not negative.")
    propensity_col: str | None = parameter(
        None, str, "The known probability of the arm that the row received."
    )
    randomized: bool = parameter(
        False,
        bool,
        "Chance alone, within adjust_cols, set the arms. A feature that predicts the arm is an error.",
    )

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if value is not None or spec.default is not None:
                object.__setattr__(self, spec.name, _checked_field(spec, value))
        features = [name.casefold() for name in self.feature_cols or ()]
        if len(set(features)) < len(features):
            repeated = {name for name in self.feature_cols if features.count(name.casefold()) > 1}
            raise InputError(f"feature_cols lists {listing(sorted(repeated))} more than once.")
        for role in ("treatment_col", "outcome_col", "id_col", "propensity_col"):
            name = getattr(self, role)
            if name is not None and name.casefold() in features:
                raise InputError(
                    f"{name!r} is the {role}, so it cannot be a feature. Take it out of feature_cols."
                )
        if self.treatment_col.casefold() == self.outcome_col.casefold():
            raise InputError(f"{self.outcome_col!r} is both treatment_col and outcome_col. Change one.")
        adjusting = [name.casefold() for name in self.adjust_cols or ()]
        for role in ("treatment_col", "outcome_col", "id_col"):
            if (name := getattr(self, role)) is not None and name.casefold() in adjusting:
                raise InputError(f"{name!r} is the {role}, so it cannot be in adjust_cols.")
        for name in self.categorical_cols or ():
            if features and name.casefold() not in features + adjusting:
                hint = suggestion(name, self.feature_cols or ())
                raise InputError(f"categorical_cols has {name!r}, which is not in feature_cols. {hint}")

    @property
    def column_roles(self) -> dict[str, str]:
        return column_roles(vars(self))


def require_adjusting(roles: Roles, adjust: bool) -> None:
    if roles.adjust_cols and not adjust:
        raise InputError("adjust_cols would have no effect with adjust set to false. Leave one of them out.")


def column_roles(given: Mapping[str, Any]) -> dict[str, str]:
    """What each column that these parameters name is for, which gives it its type where a file has none."""
    roles = dict.fromkeys([*(given.get("feature_cols") or ()), *(given.get("adjust_cols") or ())], "feature")
    roles |= dict.fromkeys(given.get("categorical_cols") or (), "label")
    single = {"id_col": "label", "treatment_col": "arm"} | dict.fromkeys(_MEASURES, "measure")
    names = {name: given.get(name) or getattr(Roles, name) for name in single}
    return roles | {column: single[name] for name, column in names.items() if column}


@dataclass(frozen=True, kw_only=True)
class Settings(Roles):
    """What all three estimators take. A size left at None is chosen from the data."""

    adjust: bool = parameter(True, bool, "Remove the baseline outcome's noise, and correct for confounding.")
    calibrate: bool | None = parameter(
        None, bool, "Shrink away what is noise, across rows and across arms. Unset, it follows adjust."
    )
    interval: float | None = parameter(
        None, float, "A level, such as 0.95: adds uplift_lower and uplift_upper.", within=(0.5, 0.9999)
    )
    prefix: str = parameter(
        "", str, "Before each scored column's name, so that two models can score one table."
    )
    max_depth: int | None = parameter(None, int, "The most levels of splits.", within=(0, MAX_DEPTH))
    min_samples_leaf: int | None = parameter(
        None, int, "The fewest rows in a leaf, of those that choose the splits.", within=(1, 2**40)
    )
    min_samples_arm: int | None = parameter(
        None, int, "The fewest such rows of each arm in a leaf.", within=(1, 2**40)
    )
    max_bins: int = parameter(255, int, "The most bins or levels for a feature.", within=(2, 255))
    seed: int = parameter(0, int, "With the data, it fixes the model.", within=(-(2**63), 2**63 - 1))
    execution: str = parameter(
        "auto",
        str,
        "Where the binned rows live. The model is the same.",
        choices=("auto", "cluster", "driver"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.feature_cols:
            raise InputError("feature_cols is required: list the columns known before the treatment.")
        require_adjusting(self, self.adjust)

    @property
    def calibrates(self) -> bool:
        return self.adjust if self.calibrate is None else self.calibrate


@dataclass(frozen=True, kw_only=True)
class CriterionSettings(Settings):
    """What the tree and the forest share."""

    criterion: str = parameter("causal", str, "What a split maximises.", choices=CRITERIA)
    honest: bool = parameter(True, bool, "Estimate leaves on rows that did not choose the splits.")
    normalize: bool = parameter(True, bool, "kl, ed, chi2, iddp: divide a split's gain by its normaliser.")
    control_emphasis: float = parameter(
        1.0,
        float,
        "kl, ed, chi2: the weight of treatment against control; the rest goes to treatment against treatment.",
        within=(0, 1),
    )
    n_reg: float = parameter(3.0, float, "cts: the parent's weight in an estimate, in rows.", within=(0, 1e9))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.criterion == "cts" and not self.higher_is_better:
            raise InputError(
                "criterion='cts' seeks the highest outcome, so it needs higher_is_better. Use another "
                "criterion, or turn the outcome round."
            )


@dataclass(frozen=True, kw_only=True)
class EnsembleSettings(Settings):
    """What the forest and boosting share."""

    num_trees: int | None = parameter(
        None, int, "The number of trees; for boosting, the cap on early stopping.", within=(1, MAX_TREES)
    )
    subsample: float = parameter(0.5, float, "The share of rows that a tree draws.", within=(0.03, 1))
    max_features: float | None = parameter(
        None,
        Real,
        "Features tried at a node: a count, or a share if it is a float.",
        within=(1e-4, MAX_FEATURES),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.max_features, float) and self.max_features > 1:
            raise InputError(
                f"max_features={self.max_features} is a share above 1. Give a count as an integer."
            )

    def features_per_node(self, n_features: int, default: int) -> int:
        wanted = default if self.max_features is None else self.max_features
        count = round(wanted * n_features) if isinstance(wanted, float) else wanted
        return max(1, min(count, n_features))


@dataclass(frozen=True, kw_only=True)
class TreeSettings(CriterionSettings):
    prune: bool = parameter(True, bool, "Cut the tree back to what held-out rows support.")


@dataclass(frozen=True, kw_only=True)
class ForestSettings(CriterionSettings, EnsembleSettings):
    pass


@dataclass(frozen=True, kw_only=True)
class BoostingSettings(EnsembleSettings):
    learning_rate: float = parameter(0.1, float, "The share of each tree's step to take.", within=(1e-3, 1))


PARAMETERS = {
    spec.name: spec
    for settings in (TreeSettings, ForestSettings, BoostingSettings)
    for spec in fields(settings)
}


def checked_setting(name: str, value: Any) -> Any:
    """One parameter's value, wherever it was given, held to that parameter's declaration."""
    return _checked_field(PARAMETERS[name], value)
