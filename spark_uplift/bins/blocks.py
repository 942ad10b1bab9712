"""Binned rows, in blocks that the kernels read."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from spark_uplift.bins.cuts import NO_DOMINANT_BIN
from spark_uplift.bins.layout import BUCKETS_PER_BAG, N_BAGS, N_BUCKETS, N_SHARD_KEYS
from spark_uplift.numerics.hashes import combine, hash_of
from spark_uplift.numerics.jit import kernel
from spark_uplift.tables.snapshot import joined

CHUNK_ROWS = 4096  # A chunk's columns and cells stay in the CPU's cache while many trees visit it.
_BLOCK_ROWS = 1 << 19
_PATTERN_FEATURES = 16
_ROW_ARRAYS = ("arm", "outcome", "weight", "baseline", "bucket", "shard_key")


class Chunks(NamedTuple):
    """Runs of rows from one bag. Chunk c is rows start[c] to start[c + 1]."""

    start: np.ndarray
    bag: np.ndarray


class Minorities(NamedTuple):
    """The rows outside each feature's dominant bin, as offsets in their chunk.

    Those of feature f in chunk c are offset[start[f, c] : start[f, c + 1]].
    """

    offset: np.ndarray
    start: np.ndarray


@kernel
def _take_columns(bins: np.ndarray, rows: np.ndarray, taken: np.ndarray) -> None:
    for feature in range(len(bins)):
        source, target = bins[feature], taken[feature]
        for i in range(len(rows)):
            target[i] = source[rows[i]]


@kernel
def _sort_by_count(keys: np.ndarray, starts: np.ndarray, order: np.ndarray) -> None:
    """A stable argsort. `starts` is zeros, one for each possible key."""
    for key in keys:
        starts[key] += 1
    n = 0
    for value in range(len(starts)):
        starts[value], n = n, n + starts[value]
    for row in range(len(keys)):
        order[starts[keys[row]]] = row
        starts[keys[row]] += 1


@kernel
def _list_minorities(
    bins: np.ndarray, dominant: np.ndarray, chunk_start: np.ndarray, offset: np.ndarray, start: np.ndarray
) -> None:
    n = np.uint64(0)
    for feature in range(len(bins)):
        common = dominant[feature]
        start[feature, 0] = n
        for chunk in range(len(chunk_start) - 1):
            if common != NO_DOMINANT_BIN:
                column = bins[feature, chunk_start[chunk] : chunk_start[chunk + 1]]
                for i in range(len(column)):
                    offset[n] = i
                    n += np.uint64(column[i] != common)
            start[feature, chunk + 1] = n


@kernel
def _hash_rows(bins: np.ndarray, arm: np.ndarray, hashes: np.ndarray) -> None:
    # Each eight features make one word, so that the costly mixing runs once for all of them.
    for first in range(0, len(bins), 8):
        for feature in range(first, min(first + 8, len(bins))):
            column, shift = bins[feature], np.uint64(8 * (feature - first))
            for i in range(len(hashes)):
                hashes[i] ^= np.uint64(column[i]) << shift
        for i in range(len(hashes)):
            hashes[i] = combine(hashes[i], np.uint64(arm[i]) * np.uint64(0x9E3779B97F4A7C15))


@dataclass(frozen=True)
class Block:
    """Rows by column. The kernels need them sorted by bucket: see `repacked`."""

    bins: np.ndarray  # uint8 [feature, row]
    arm: np.ndarray  # uint8
    outcome: np.ndarray  # float64, or uint8 if it is binary
    bucket: np.ndarray  # uint8
    shard_key: np.ndarray  # uint16
    weight: np.ndarray | None = None  # float64
    baseline: np.ndarray | None = None  # float32, less the outcome's centre
    extra: dict[str, np.ndarray] = field(default_factory=dict)  # Any further values of each row.
    # Indexes of `bins` and `bucket`, which `with_values` hands on.
    _derived: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def unlabelled(
        cls, arm: np.ndarray, outcome: np.ndarray, bins: np.ndarray | None = None, **more: Any
    ) -> Self:
        """Rows that still need their buckets and shard keys: see `bags`."""
        bins = np.empty((0, len(arm)), np.uint8) if bins is None else bins
        labels = np.zeros(len(arm), np.uint8), np.zeros(len(arm), np.uint16)
        return cls(bins, arm.astype(np.uint8), outcome, *labels, **more)

    def __len__(self) -> int:
        return len(self.arm)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("bins", *_ROW_ARRAYS, "extra")} | {"_derived": {}}

    def arrays(self) -> dict[str, np.ndarray]:
        """All that each row has but its bins, by name."""
        return {
            name: array for name in _ROW_ARRAYS if (array := getattr(self, name)) is not None
        } | self.extra

    @classmethod
    def _of_arrays(cls, bins: np.ndarray, arrays: dict[str, Any]) -> Self:
        own = {name: arrays.pop(name) for name in _ROW_ARRAYS if name in arrays}
        return cls(bins, **own, extra=arrays)

    @property
    def nbytes(self) -> int:
        return self.bins.nbytes + sum(array.nbytes for array in self.arrays().values())

    @property
    def bag(self) -> np.ndarray:
        return self.bucket // np.uint8(BUCKETS_PER_BAG)

    @classmethod
    def join(cls, blocks: Sequence[Self]) -> Self:
        if len(blocks) == 1:
            return blocks[0]
        parts = [block.arrays() for block in blocks]
        arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return cls._of_arrays(np.concatenate([block.bins for block in blocks], axis=1), arrays)

    def take(self, rows: np.ndarray) -> Self:
        """The rows at these positions."""
        bins = np.empty((len(self.bins), len(rows)), np.uint8)
        _take_columns(self.bins, rows.astype(np.uint32), bins)
        rows = rows.astype(np.intp, copy=False)
        return self._of_arrays(bins, {name: array.take(rows) for name, array in self.arrays().items()})

    def residuals(self, centre: float) -> np.ndarray:
        """The outcomes less `centre` and any baseline."""
        return self.outcome - centre - (0.0 if self.baseline is None else self.baseline)

    def without_shard_keys(self) -> Self:
        return replace(self, shard_key=np.zeros_like(self.shard_key))

    def in_shard_keys(self, first: int, stop: int) -> Self:
        if (first, min(stop, N_SHARD_KEYS)) == (0, N_SHARD_KEYS):
            return self
        return self.take(np.flatnonzero(self.shard_key - np.uint16(first) < np.uint16(stop - first)))

    def with_values(self, **arrays: Any) -> Self:
        """The same rows with another arm, outcome, weight or baseline."""
        return replace(self, **arrays)

    def in_canonical_order(self) -> Self:
        """Packed in an order that the rows alone fix, so that sums of floats over them repeat exactly."""
        labels = self.shard_key.astype(np.uint64) << np.uint64(40) | self.bucket.astype(
            np.uint64
        ) << np.uint64(56)
        return self.take(np.argsort(labels | self.content_hashes() >> np.uint64(24)))

    def fingerprint(self) -> int:
        """Adds up over blocks, and almost surely changes if any row does, since a shard key hashes its row."""
        scrambled = self.shard_key * np.uint16(40503) ^ self.bucket
        return int(self.shard_key.sum(dtype=np.uint64)) + (int(scrambled.sum(dtype=np.uint64)) << 32)

    def content_hashes(self) -> np.ndarray:
        """Equal for rows that no fit can tell apart."""
        hashes = (self.outcome + 0.0).view(np.uint64)
        if self.weight is not None:
            _hash_rows(self.bins[:1], self.arm, hashes)
            hashes ^= (self.weight + 0.0).view(np.uint64)
        _hash_rows(self.bins[:1], self.arm, hashes)
        _hash_rows(self.bins, self.arm, hashes)
        if self.extra or not len(self.bins):
            return hash_of(
                hashes, self.arm, *(values.view(f"u{values.itemsize}") for values in self.extra.values())
            )
        return hashes

    @property
    def chunks(self) -> Chunks:
        if "chunks" not in self._derived:
            first_buckets = np.arange(0, N_BUCKETS, BUCKETS_PER_BAG, dtype=np.uint8)
            bag_start = np.append(np.searchsorted(self.bucket, first_buckets), len(self))
            sizes = np.diff(bag_start)
            pieces = -(-sizes // CHUNK_ROWS)
            bag = np.repeat(np.arange(N_BAGS), pieces)
            position = np.arange(len(bag)) - (np.cumsum(pieces) - pieces)[bag]
            start = bag_start[bag] + sizes[bag] * position // pieces[bag]
            self._derived["chunks"] = Chunks(np.append(start, len(self)), bag.astype(np.uint64))
        return self._derived["chunks"]

    @property
    def bins_by_row(self) -> np.ndarray:
        if "by_row" not in self._derived:
            self._derived["by_row"] = np.ascontiguousarray(self.bins.T)
        return self._derived["by_row"]

    def minorities(self, dominant: np.ndarray) -> Minorities:
        if "minorities" not in self._derived:
            # Room for every row, but the pages that are never written take no memory.
            offset = np.empty(np.count_nonzero(dominant != NO_DOMINANT_BIN) * len(self) + 1, np.uint16)
            start = np.empty((len(self.bins), len(self.chunks.start)), np.int64)
            _list_minorities(self.bins, dominant, self.chunks.start, offset, start)
            self._derived["minorities"] = Minorities(offset, start)
        return self._derived["minorities"]


def _patterns(rows: Block, dominant: np.ndarray) -> np.ndarray:
    """A byte that hashes a row's arm and which of its features are in their dominant bins."""
    patterns = rows.arm.copy()
    for feature in np.flatnonzero(dominant != NO_DOMINANT_BIN)[:_PATTERN_FEATURES]:
        patterns *= np.uint8(37)
        patterns += rows.bins[feature] == np.uint8(dominant[feature])
    return patterns


def repacked(blocks: Iterable[Block], dominant: np.ndarray) -> Iterator[Block]:
    """The same rows in packed blocks of a good size.

    Within a bucket, rows of one pattern lie together. On sparse features that halves the compressed bytes,
    which every pass must move.
    """
    for rows in joined(blocks):
        keys = rows.bucket.astype(np.uint16) << np.uint16(8) | _patterns(rows, dominant)
        _sort_by_count(keys, np.zeros(1 << 16, np.uint32), order := np.empty(len(rows), np.uint32))
        yield from (rows.take(part) for part in np.array_split(order, max(len(rows) // _BLOCK_ROWS, 1)))
