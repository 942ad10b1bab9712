"""Spark's `xxhash64` for Arrow arrays, so that both engines sample, bag and split the same rows.

It is XXH64 of each value's little-endian bytes. The hash so far is the seed, and a null leaves it alone.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_uplift.numerics.jit import inline, kernel

SEED = 42
_P1, _P2, _P3 = np.uint64(0x9E3779B185EBCA87), np.uint64(0xC2B2AE3D27D4EB4F), np.uint64(0x165667B19E3779F9)
_P4, _P5 = np.uint64(0x85EBCA77C2B2AE63), np.uint64(0x27D4EB2F165667C5)


@inline
def _rotated(bits: Any, by: int) -> Any:
    return bits << np.uint64(by) | bits >> np.uint64(64 - by)


@inline
def _round(lane: Any, word: Any) -> Any:
    return _rotated(lane + word * _P2, 31) * _P1


@inline
def _with_word(state: Any, word: Any) -> Any:
    return _rotated(state ^ _round(np.uint64(0), word), 27) * _P1 + _P4


@inline
def _avalanche(state: Any) -> Any:
    state = (state ^ state >> np.uint64(33)) * _P2
    state = (state ^ state >> np.uint64(29)) * _P3
    return state ^ state >> np.uint64(32)


@inline
def _word(data: np.ndarray, at: int, n_bytes: int) -> Any:
    word = np.uint64(0)
    for i in range(n_bytes):
        word |= np.uint64(data[np.uint64(at + i)]) << np.uint64(8 * i)
    return word


@kernel
def _hash_words(words: np.ndarray, seeds: np.ndarray, hashes: np.ndarray) -> None:
    for i in range(len(words)):
        hashes[i] = _avalanche(_with_word(seeds[i] + _P5 + np.uint64(8), words[i]))


@kernel
def _hash_bytes(data: np.ndarray, starts: Any, ends: Any, seeds: np.ndarray, hashes: np.ndarray) -> None:
    for i in range(len(seeds)):
        at, end, seed = starts[i], ends[i], seeds[i]
        state = seed + _P5
        if end - at >= 32:
            a, b, c, d = seed + _P1 + _P2, seed + _P2, seed, seed - _P1
            while end - at >= 32:
                a, b = _round(a, _word(data, at, 8)), _round(b, _word(data, at + 8, 8))
                c, d = _round(c, _word(data, at + 16, 8)), _round(d, _word(data, at + 24, 8))
                at += 32
            state = _rotated(a, 1) + _rotated(b, 7) + _rotated(c, 12) + _rotated(d, 18)
            for lane in (a, b, c, d):
                state = (state ^ _round(np.uint64(0), lane)) * _P1 + _P4
        state += np.uint64(end - starts[i])
        while end - at >= 8:
            state, at = _with_word(state, _word(data, at, 8)), at + 8
        if end - at >= 4:
            state, at = _rotated(state ^ _word(data, at, 4) * _P1, 23) * _P2 + _P3, at + 4
        for rest in range(at, end):
            state = _rotated(state ^ np.uint64(data[rest]) * _P5, 11) * _P1
        hashes[i] = _avalanche(state)


def _fixed(values: pa.Array) -> np.ndarray:
    """As the 4 or 8 bytes in which Spark holds each value."""
    kind = values.type
    if pa.types.is_floating(kind):
        numbers = values.to_numpy(zero_copy_only=False)
        numbers = numbers.astype(np.float64 if kind.bit_width == 64 else np.float32, copy=False)
        return np.where(numbers == numbers, numbers + 0, np.nan)  # One zero and one NaN.
    if pa.types.is_timestamp(kind):
        values = values.cast(pa.timestamp("us", kind.tz), safe=False)
    wide = pa.types.is_timestamp(kind) or kind in (pa.int64(), pa.uint32())
    values = values.cast(pa.date32()) if pa.types.is_date(kind) else values
    values = values.cast(pa.int64() if wide else pa.int32())
    return (values.fill_null(0) if values.null_count else values).to_numpy()


def offsets_and_bytes(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Of text or binary values. The bytes are not copied."""
    values = values.cast(pa.large_binary())
    offsets = np.frombuffer(values.buffers()[1], np.int64, len(values) + 1, 8 * values.offset).copy()
    return offsets, np.frombuffer(values.buffers()[2] or b"", np.uint8)


def _spans(values: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Bytes, and where each value's start and end."""
    kind, n = values.type, len(values)
    if pa.types.is_decimal(kind):
        values = values.cast(pa.decimal128(kind.precision, kind.scale))
        digits = np.frombuffer(values.buffers()[1], np.int8, 16 * n, 16 * values.offset).reshape(n, 16)
        ends = 16 * np.arange(1, n + 1)
        if kind.precision <= 18:
            return digits.reshape(-1), ends - 16, ends - 8
        digits = digits[:, ::-1]  # Java's BigInteger: the fewest bytes that keep the sign, greatest first.
        idle = np.logical_and.accumulate(digits[:, :-1] == digits[:, 1:] >> 7, axis=1).sum(axis=1)
        return digits.reshape(-1), ends - 16 + idle, ends
    offsets, data = offsets_and_bytes(values if "binary" in str(kind) else values.cast(pa.large_string()))
    return data, offsets[:-1], offsets[1:]


def _fold_lists(hashes: np.ndarray, lengths: np.ndarray, flat: pa.Array, skip_nan: bool) -> np.ndarray:
    hashes, starts = hashes.copy(), np.cumsum(lengths) - lengths
    for position in range(lengths.max(initial=0)):
        rows = np.flatnonzero(lengths > position)
        hashes[rows] = fold(hashes[rows], flat.take(starts[rows] + position), skip_nan)
    return hashes


def fold(hashes: np.ndarray, values: pa.Array, skip_nan: bool = False) -> np.ndarray:
    """The uint64 hashes after one more column."""
    kind, types = values.type, pa.types
    if values.null_count == len(values):
        return hashes
    if isinstance(kind, pa.BaseExtensionType):
        return fold(hashes, values.storage, skip_nan)
    if types.is_dictionary(kind) or kind == pa.uint64():
        plain = kind.value_type if types.is_dictionary(kind) else pa.decimal128(20)
        return fold(hashes, values.cast(plain), skip_nan)
    if types.is_struct(kind):
        for part in values.flatten():
            hashes = fold(hashes, part, skip_nan)
        return hashes
    if types.is_nested(kind):
        if types.is_map(kind):
            values = values.view(pa.list_(pa.struct([kind.key_field, kind.item_field])))
        lengths, flat = pc.list_value_length(values).fill_null(0).to_numpy(), values.flatten()
        for part in flat.flatten() if types.is_map(kind) else [flat]:
            hashes = _fold_lists(hashes, lengths, part, skip_nan)
        return hashes
    folded = np.empty_like(hashes)
    if types.is_primitive(kind) and not types.is_time(kind) and not types.is_duration(kind):
        fixed = np.ascontiguousarray(_fixed(values))
        if fixed.itemsize == 8:
            _hash_words(_frozen(fixed.view(np.uint64)), hashes, folded)
        else:
            starts = 4 * np.arange(len(fixed))
            _hash_bytes(_frozen(fixed.view(np.uint8)), starts, starts + 4, hashes, folded)
    else:
        data, starts, ends = _spans(values)
        _hash_bytes(_frozen(data.view(np.uint8)), starts, ends, hashes, folded)
    if not values.null_count and not (skip_nan and types.is_floating(kind)):
        return folded
    return np.where(values.is_null(nan_is_null=skip_nan).to_numpy(zero_copy_only=False), hashes, folded)


def _frozen(view: np.ndarray) -> np.ndarray:
    """Arrow's buffers are read-only, and numba would compile a kernel again for those that are not."""
    view.flags.writeable = False
    return view
