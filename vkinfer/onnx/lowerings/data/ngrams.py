"""TfIdfVectorizer: counting the n-grams of a text, which is a dictionary look-up on the host."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, STRING
from vkinfer.core.errors import ModelError, ShapeError
from vkinfer.core.shapes import check_size
from vkinfer.onnx.ir.registry import Host, lowering
from vkinfer.ops import Value

_Gram = tuple[Any, ...]


@lowering("TfIdfVectorizer", host=True)
def tf_idf_vectorizer(
    x: Host,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Value:
    if mode not in ("TF", "IDF", "TFIDF"):
        raise ModelError(f"mode must be TF, IDF or TFIDF, not {mode!r}")
    if x.ndim not in (1, 2):
        raise ShapeError(f"the input must have rank 1 or 2, not shape {list(x.shape)}")
    grams = list(_pooled_grams(pool_strings if x.dtype == STRING else pool_int64s, ngram_counts))
    if len(grams) != len(ngram_indexes) or len(weights) not in (0, len(grams)) or min(ngram_indexes) < 0:
        raise ModelError(f"ngram_indexes and weights do not describe the {len(grams)} n-grams of the pool")
    column = dict(zip(grams, ngram_indexes, strict=True))

    rows = np.atleast_2d(x).tolist()
    lengths = range(max(min_gram_length, 1), min(max_gram_length, len(ngram_counts)) + 1)
    shape = len(rows), max(ngram_indexes) + 1
    check_size(shape)
    counts = np.zeros(shape, FLOAT32)
    for tally, row in zip(counts, rows, strict=True):
        for gram in _grams_of(row, lengths, max_skip_count):
            if gram in column:
                tally[column[gram]] += 1
    if mode == "IDF":
        counts = np.minimum(counts, 1)
    if mode != "TF" and weights:
        counts[:, ngram_indexes] *= np.array(weights, FLOAT32)
    return ops.constant(counts if x.ndim == 2 else counts[0])


def _pooled_grams(pool: Sequence[Any], starts: Sequence[int]) -> Iterator[_Gram]:
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=True), 1):
        for first in range(start, min(end, len(pool)), length):
            yield tuple(pool[first : first + length])


def _grams_of(row: Sequence[Any], lengths: range, max_skipped: int) -> Iterator[_Gram]:
    for length in lengths:
        for step in range(1, min(max_skipped, len(row)) + 2) if length > 1 else [1]:
            reach = (length - 1) * step
            for first in range(len(row) - reach):
                yield tuple(row[first : first + reach + 1 : step])
