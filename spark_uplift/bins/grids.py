"""Binning a number by way of a grid, which Spark's JVM can round it to before it crosses to Python.

Binning needs to know only between which cuts a number lies. If a feature's cuts are all multiples of one
power of ten, the number's step on that grid takes few bits, and a lookup gives each step its bin.
"""

from decimal import Decimal
from itertools import islice

import numpy as np
import pyarrow as pa

from spark_uplift.bins.features import Binner, Feature
from spark_uplift.tables.expressions import Grid, Plain

_MOST_STEPS = (1 << 21) - 2
_LARGEST_STEP = 10**7  # See Grid.NUDGE.


def _grid_of(feature: Feature, sample: pa.ChunkedArray) -> Grid | None:
    cuts, column = feature.cuts, Plain(feature.column)
    if feature.categorical or feature.kind == "array" or not cuts or max(map(abs, cuts)) > 2**62:
        return None
    if feature.kind != "number":
        return Grid(column, cuts[0], cuts[-1])
    digits = max(-int(Decimal(repr(cut)).normalize().as_tuple().exponent) for cut in cuts)
    if abs(digits) > 20 or max(map(abs, cuts)) * (scale := 10.0**digits) > _LARGEST_STEP:
        return None
    # Computed values such as 0.1 + 0.2 can lie above a cut by less than the nudge.
    values = np.sort(sample.to_numpy())
    above = values[np.minimum(np.searchsorted(values, cuts, "right"), len(values) - 1)] - cuts
    if ((above > 0) & (above * scale < 2 * Grid.NUDGE)).any():
        return None
    return Grid(column, round(cuts[0] * scale), round(cuts[-1] * scale), scale)


def choose_grids(binner: Binner, sample: pa.Table, n_arms: int) -> dict[int, tuple[Grid, Feature]]:
    """By the column's position. Both engines use the same ones, and so put every value in the same bin.

    Spark generates one Java method for the whole projection, and the JVM does not compile a method of over
    8,000 bytes. The budget is in the bytes that an arm, a column and a grid were measured to add, rounded up.
    """
    affordable = max((7000 - 90 * n_arms - 110 * len(binner.columns)) // 450, 0)
    by_column = {feature.column: feature for feature in binner.features}
    features = enumerate(by_column[column.name] for column in binner.columns)
    found = ((i, (_grid_of(feature, sample[i]), feature)) for i, feature in features)
    return dict(islice(((i, (g, f)) for i, (g, f) in found if g and g.top <= _MOST_STEPS), affordable))


def bins_by_code(grid: Grid, feature: Feature) -> np.ndarray:
    codes = np.arange(grid.top + 1)
    values = codes + (grid.first - 1) if grid.scale is None else (codes + grid.first - 1.5) / grid.scale
    bins = np.empty(len(codes), np.uint8)
    feature.write_bins(pa.array(values, mask=codes == 0), bins)
    return bins
