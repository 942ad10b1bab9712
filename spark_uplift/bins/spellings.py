"""Texts that look the same are one level, however their accents and spaces are encoded."""

import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

NO_BREAK_SPACES = "\u00a0\u2007\u202f"


def normal_spelling(text: str) -> str:
    """Unicode's composed form, NFC, with plain spaces."""
    for space in NO_BREAK_SPACES:
        text = text.replace(space, " ")
    return unicodedata.normalize("NFC", text)


def level_keys(levels: Sequence[str]) -> tuple[str, ...]:
    """The text that finds each level: its normal spelling, unless another level has the better claim to that.

    Only a model from version 0.1 can have two spellings of one level. Each then keeps its own rows.
    """
    keys, taken = [], set(levels)
    for level in levels:
        normal = normal_spelling(level)
        keys.append(level if normal in taken else normal)
        taken.add(normal)
    return tuple(keys)


def find_levels(texts: pa.Array, keys: pa.Array) -> np.ndarray:
    """Where each text, or else its normal spelling, stands among `keys`. It is -1 where neither does."""
    positions = pc.index_in(texts, value_set=keys)
    found = positions.fill_null(-1).to_numpy()
    if positions.null_count == texts.null_count:
        return found
    # ASCII is normal already, and the other texts are normalised once each.
    retried = pc.and_(positions.is_null(), pc.invert(pc.string_is_ascii(texts))).fill_null(False)
    encoded, found = texts.filter(retried).dictionary_encode(), found.copy()
    normal = pa.array(map(normal_spelling, encoded.dictionary.to_numpy(zero_copy_only=False)), pa.string())
    positions = pc.index_in(normal, value_set=keys).fill_null(-1).take(encoded.indices)
    found[retried.to_numpy(zero_copy_only=False)] = positions.to_numpy()
    return found


def counted_levels(texts: pa.Array, copies: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each level's commonest spelling and its rows in all spellings, in the order of the normal ones."""
    encoded = texts.dictionary_encode()
    spellings, counts = encoded.dictionary, np.bincount(encoded.indices.to_numpy(), copies)
    foreign = pc.invert(pc.string_is_ascii(spellings))
    changed = pa.array(map(normal_spelling, spellings.filter(foreign).to_pylist()), pa.string())
    table = pa.table(
        {"normal": pc.replace_with_mask(spellings, foreign, changed), "rarity": -counts, "own": spellings}
    )
    table = table.sort_by([(name, "ascending") for name in table.column_names])
    level = table["normal"].combine_chunks().dictionary_encode().indices.to_numpy()
    firsts = np.flatnonzero(np.diff(level, prepend=-1))
    return table["own"].take(firsts).to_numpy(), -np.bincount(level, table["rarity"].to_numpy())
