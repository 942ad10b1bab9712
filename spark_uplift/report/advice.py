"""What to do and why, for a reader who has never heard of Qini. `result` is an evaluation.results.Evaluation."""

import math
from typing import Any, NamedTuple

from spark_uplift.report import findings
from spark_uplift.report.findings import Units, label

_MOST_BARS = 4


class Bar(NamedTuple):
    """A gain and its interval, with positions as percents of the picture's width."""

    name: str
    text: str
    finding: str
    zero: float
    value: float
    lower: float
    upper: float


def _is_priced(result: Any) -> bool:
    return "profit" in result.policies


def _gain(result: Any, policy: str) -> tuple[float, ...]:
    """Over treating nobody, with its interval."""
    name = "profit" if _is_priced(result) else "gain"
    return tuple(result.policies.loc[policy, [name, f"{name}_lower", f"{name}_upper"]])


def _blanket(result: Any, arm: str) -> str:
    check = result.experiment
    if arm == check.arms.index[0]:
        return "treating nobody"
    whom = (
        "everyone"
        if result.policies.at[f"everybody: {arm}", "treated"] > 0.995
        else "all who could have had it"
    )
    if len(check.arms) == 2 and label(check, arm) in ("1", "true"):
        return f"treating {whom}"
    return f"giving {whom} “{label(check, arm)}”"


def _difference(result: Any, gain: tuple[float, ...]) -> tuple[str, str]:
    """Such as "$30 more" and "$10 less to $70 more"."""
    check, priced = result.experiment, _is_priced(result)
    units = Units.of(gain, check.binary and not priced, result.currency if priced else "")
    if not (priced or check.higher_is_better):
        gain = -gain[0], -gain[2], -gain[1]
    value, lower, upper = (units.number(abs(own)) for own in gain)
    way, lower_way, upper_way = (
        (("more", "less") if priced else ("higher", "lower"))[int(own < 0)] for own in gain
    )
    near, far = (upper, lower) if gain[2] < 0 else (lower, upper)
    ends = f"{near.partition(' ')[0]} to {far}" if lower_way == upper_way else f"{near} {lower_way} to {far}"
    unit = "" if priced else " points" if check.binary else " a row"
    return f"{value}{unit} {way}", "too few ids to tell" if math.isnan(gain[1]) else f"{ends} {upper_way}"


def _compared(result: Any, subject: str, gain: tuple[float, ...], other: str) -> str:
    check, (amount, ends) = result.experiment, _difference(result, gain)
    verb = "earns" if _is_priced(result) else f"makes {label(check, check.outcome)}"
    return f"{subject} {verb} {amount} than {other} ({check.level * 100:g}% interval: {ends})."


def headline(result: Any) -> str:
    check, recommendation = result.experiment, result.recommendation
    if findings.is_withheld(result):
        return "No verdict can be given."
    if recommendation == "target" and result.from_holdout:
        return "Keep the campaign going."
    if recommendation == "target":
        picker = f"“{result.action_col}”" if result.action_col else "the model"
        treated = result.policies.at["model", "treated"]
        if treated > 0.995 and len(check.arms) > 2:
            return f"Target: give everyone the treatment that {picker} picks for them."
        return f"Target: treat the {findings.percent(treated)} of {label(check, 'rows')} that {picker} picks."
    if recommendation == "treat_all":
        verb, _, rest = _blanket(result, result.best_blanket).partition(" ")
        return f"{'Give' if verb == 'giving' else 'Treat'} {rest}."
    if recommendation == "treat_none":
        return "Stop the campaign." if result.from_holdout else "Treat nobody."
    return "Undecided: gather more data."


def _targeting(result: Any) -> str:
    gain, blanket = (result.gain_over_blanket, *result.gain_interval), _blanket(result, result.best_blanket)
    if result.from_holdout:
        return _compared(result, "The campaign", gain, blanket)
    if result.recommendation == "target":
        return _compared(result, "That", gain, f"the best blanket policy, {blanket}")
    if result.actions[result.best_blanket] > 1 - 1e-9:
        return f"Targeting adds nothing, since it too would mean {blanket}."
    opening = (
        "Targeting does worse: it" if gain[2] < 0 else "Targeting is not shown to do better: in this test it"
    )
    return _compared(result, opening, gain, blanket)


def reasons(result: Any) -> list[str]:
    """What the advice rests on, its own gain first."""
    if result.doubt:
        return [result.doubt[0].upper() + result.doubt[1:]]
    if result.on_training_rows:
        return ["How a model does on its own training rows proves nothing about new ones."]
    check, recommendation = result.experiment, result.recommendation
    best = max(check.arms.index[1:], key=lambda arm: _gain(result, f"everybody: {arm}")[0])
    blanket, gain = _blanket(result, best), _gain(result, f"everybody: {best}")
    if recommendation == "target" or result.from_holdout:
        sentences = [_targeting(result)]
    elif recommendation == "treat_all":
        sentences = [_compared(result, "It pays: it", gain, "treating nobody"), _targeting(result)]
    else:
        subject = f"the best of the treatments, {blanket}," if len(check.arms) > 2 else blanket
        opening = (
            "It does not pay:" if recommendation == "treat_none" else "Nothing was found to be clearly best:"
        )
        sentences = [_compared(result, f"{opening} {subject}", gain, "treating nobody"), _targeting(result)]
    given = {arm: share for arm, share in [*result.actions.items()][1:] if share}
    if recommendation == "target" and len(check.arms) > 2 and not result.from_holdout:
        largest = sorted(given, key=given.__getitem__, reverse=True)[:_MOST_BARS]
        parts = [f"“{label(check, arm)}” to {findings.percent(given[arm])}" for arm in largest]
        sentences.append(f"It gives {' and '.join(parts)}{', among others' * (len(given) > _MOST_BARS)}.")
    if recommendation == "treat_all" and result.beats_random and not result.action_col:
        sentences.append("If you can treat only some, start with the model's favourites.")
    if recommendation == "treat_all" and result.action_col and _is_priced(result):
        sentences.append("No budget was applied to the blanket policy.")
    if recommendation == "undecided":
        if not result.from_holdout and _gain(result, "model")[1] > 0:
            sentences.append("If you must act now, targeting does beat treating nobody.")
        sentences.append(f"Four times as many {label(check, 'rows')} would halve the intervals.")
    return sentences


def scope(result: Any) -> str:
    check = result.experiment
    rows = f"{check.arms['rows'].sum():,} {label(check, 'rows')}"
    if _is_priced(result):
        return f"Amounts are totals over the {rows} that were tested, after the cost of treatment."
    return f"From {rows}. No prices were given, so treatment counts as free."


def verdict(result: Any) -> str:
    if result.doubt:
        return f"No verdict can be given: {result.doubt}"
    return " ".join(filter(None, [headline(result), *reasons(result), findings.ranking_sentence(result)]))


def bars(result: Any) -> list[Bar]:
    """The leading blanket policies over treating nobody, and last what targeting adds, on one scale."""
    arms = [] if result.from_holdout else result.experiment.arms.index[1:]
    arms = sorted(arms, key=lambda arm: -_gain(result, f"everybody: {arm}")[0])[:_MOST_BARS]
    gains = [(_blanket(result, arm), _gain(result, f"everybody: {arm}")) for arm in arms]
    is_control = result.best_blanket == result.experiment.arms.index[0]
    name = (
        "the campaign" if result.from_holdout else "targeting" if is_control else "targeting, on top of that"
    )
    gains.append((name, (result.gain_over_blanket, *result.gain_interval)))
    ends = [0, *(end for _, gain in gains for end in gain if math.isfinite(end))]
    found = []
    for name, gain in gains:
        finding = "helped" if gain[1] > 0 else "harmed" if gain[2] < 0 else "unclear"
        places = [own if math.isfinite(own) else gain[0] for own in (0, *gain)]
        places = [round(100 * (own - min(ends)) / (max(ends) - min(ends) or 1), 1) for own in places]
        text = _difference(result, gain)[0] if gain[0] else "the same"
        found.append(Bar(name[0].upper() + name[1:], text, finding, *places))
    return found


def best_blanket(result: Any) -> str:
    return _blanket(result, result.best_blanket)


def evaluation_text(result: Any) -> str:
    advice = [verdict(result)] if result.doubt else [headline(result), *reasons(result), scope(result)]
    tables = [findings.policies_table(result), findings.segments_table(result)]
    analysis, metrics = "\n".join(findings.supporting_sentences(result)), findings.metrics_table(result)
    return findings.as_text(["\n".join(advice), *tables, analysis, metrics, "\n".join(result.notes)])
