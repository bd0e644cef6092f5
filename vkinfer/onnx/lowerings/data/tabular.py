"""The operators of `ai.onnx.ml` that ONNX's own tests cover: labels, features and tree ensembles."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vkinfer import ops
from vkinfer.core.dtypes import BOOL, FLOAT32, INT32, INT64, STRING, Array, DType, extremes, is_float
from vkinfer.core.errors import ModelError, ShapeError, UnsupportedError
from vkinfer.onnx.ir.registry import lowering
from vkinfer.ops import Value

_DOMAIN = "ai.onnx.ml"
_LABEL_KINDS: dict[str, tuple[DType, Any]] = {
    "float": (FLOAT32, -0.0),
    "int64": (INT64, -1),
    "string": (STRING, "_Unused"),
}
_MEMBER = 6
"""The mode BRANCH_MEMBER of a tree's node, which tests whether the feature is in a set."""


@lowering("Binarizer", domain=_DOMAIN)
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    return ops.cast(x > (threshold if is_float(x.dtype) else int(np.floor(threshold))), x.dtype)


@lowering("ArrayFeatureExtractor", domain=_DOMAIN)
def array_feature_extractor(x: Value, indices: Value) -> Value:
    return ops.take(ops.unsqueeze(x, [0]) if x.rank == 1 else x, ops.reshape(indices, [-1]), -1, checked=True)


@lowering("LabelEncoder", domain=_DOMAIN, since=2)
def label_encoder(x: Value, **attributes: Any) -> Value:
    keys, values = _labels("keys", attributes), _labels("values", attributes)
    if keys.dtype != x.dtype or keys.size != values.size:
        raise ShapeError(f"{keys.size} keys of {keys.dtype} and {values.size} values do not fit an input of {x.dtype}")
    kind = "string" if values.dtype == STRING else "float" if is_float(values.dtype) else "int64"
    default = attributes.get(f"default_{kind}", _LABEL_KINDS[kind][1])
    if "default_tensor" in attributes:
        default = attributes["default_tensor"].numpy()
    table = np.append(values, np.array(default, values.dtype))
    entries = _entries_of(x, keys)
    return ops.constant(table[entries.numpy()], STRING) if kind == "string" else ops.take(ops.constant(table), entries)


def _labels(prefix: str, attributes: dict[str, Any]) -> Array:
    if f"{prefix}_tensor" in attributes:
        return np.ravel(attributes[f"{prefix}_tensor"].numpy())
    for kind, (dtype, _) in _LABEL_KINDS.items():
        if f"{prefix}_{kind}s" in attributes:
            return np.array(attributes[f"{prefix}_{kind}s"], dtype)
    raise ModelError(f"it has no {prefix}")


def _entries_of(x: Value, keys: Array) -> Value:
    """Return the position of the last key that equals each element, or -1."""
    if x.dtype == STRING:
        position = {key: index for index, key in enumerate(keys)}
        return ops.constant(np.array([position.get(text, -1) for text in x.numpy().flat], INT32).reshape(x.shape))
    column, row = ops.unsqueeze(x, [-1]), ops.constant(keys)
    same = ops.equal(column, row)
    if is_float(x.dtype):
        same = same | (ops.elementwise("isnan", column) & ops.elementwise("isnan", row))
    return ops.maximum(ops.reduce("maximum", ops.where(same, ops.positions(same.shape, -1), -1), [-1]), -1)


@lowering("TreeEnsemble", domain=_DOMAIN)
def tree_ensemble(
    x: Value,
    *,
    tree_roots: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: Value,
    nodes_splits: Value,
    nodes_truenodeids: Sequence[int],
    nodes_trueleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_falseleafs: Sequence[int],
    leaf_targetids: Sequence[int],
    leaf_weights: Value,
    n_targets: int = 1,
    aggregate_function: int = 1,
    post_transform: int = 0,
    membership_values: Value | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_hitrates: Value | None = None,
) -> Value:
    """All rows descend all trees at once, a level at a time. Leaf `i` is encoded as the node number `-1 - i`."""
    if x.rank != 2 or not all(0 <= feature < x.shape[1] for feature in nodes_featureids):
        raise ShapeError(f"an input of shape {list(x.shape)} lacks feature {max(nodes_featureids)}")
    on_true, on_false = (
        np.where(leafs, -1 - np.array(ids), ids).astype(INT32)
        for ids, leafs in ((nodes_truenodeids, nodes_trueleafs), (nodes_falsenodeids, nodes_falseleafs))
    )
    modes = nodes_modes.numpy()
    row_starts = ops.positions(x.shape, 0) * x.shape[1]
    current = ops.broadcast_to(ops.constant(tree_roots, INT32), (x.shape[0], len(tree_roots)))
    for _ in range(_depth(tree_roots, on_true, on_false)):
        node = ops.maximum(current, 0)
        feature = ops.take(ops.reshape(x, [-1]), row_starts + _look_up(nodes_featureids, node))
        condition = _branch_condition(feature, node, modes, nodes_splits, membership_values)
        missing = _look_up(nodes_missing_value_tracks_true or [0] * modes.size, node, BOOL)
        condition = ops.where(ops.elementwise("isnan", feature), missing, condition)
        current = ops.where(
            current < 0, current, ops.where(condition, _look_up(on_true, node), _look_up(on_false, node))
        )
    leaves = ops.unsqueeze(-1 - current, [-1])
    is_target = ops.equal(_look_up(leaf_targetids, leaves), ops.positions([n_targets], 0))
    return _transform(_aggregate(ops.take(leaf_weights, leaves), is_target, aggregate_function), post_transform)


def _look_up(table: Sequence[int] | Array, indices: Value, dtype: DType = INT32) -> Value:
    return ops.take(ops.constant(table, dtype), indices)


def _depth(roots: Sequence[int], on_true: Array, on_false: Array) -> int:
    level = np.array(roots)
    for depth in range(on_true.size + 1):
        if level.size == 0:
            return depth
        children = np.union1d(on_true[level], on_false[level])
        level = children[children >= 0]
    raise ModelError("a tree has a cycle")


def _branch_condition(feature: Value, node: Value, modes: Array, splits: Value, members: Value | None) -> Value:
    split, mode = ops.take(splits, node), _look_up(modes, node)
    equal = ops.equal(feature, split)
    tests = [feature <= split, feature < split, feature >= split, feature > split, equal, ~equal]
    if members is not None and _MEMBER in modes:
        listed = members.numpy()
        sets = np.split(listed, np.flatnonzero(np.isnan(listed)) + 1)
        table = np.full((modes.size, max(map(len, sets))), np.nan, listed.dtype)
        for index, entries in zip(np.flatnonzero(modes == _MEMBER), sets, strict=False):
            table[index, : len(entries)] = entries
        found = ops.equal(ops.take(ops.constant(table), node), ops.unsqueeze(feature, [-1]))
        tests.append(ops.reduce("maximum", found, [-1]))
    first, *others = np.unique(modes).tolist()
    condition: Value = tests[first]
    for other in others:
        condition = ops.where(ops.equal(mode, other), tests[other], condition)
    return condition


def _aggregate(weights: Value, is_target: Value, function: int) -> Value:
    """Combine the weights [rows, trees, 1] of the leaves that belong to each target. A target with none gets zero."""
    if function in (0, 1):
        total = ops.reduce("add", ops.where(is_target, weights, 0), [1])
        return total if function else total / weights.shape[1]
    least, greatest = extremes(weights.dtype)
    if function == 2:
        best = ops.reduce("minimum", ops.where(is_target, weights, greatest), [1])
    elif function == 3:
        best = ops.reduce("maximum", ops.where(is_target, weights, least), [1])
    else:
        raise ModelError(f"aggregate_function must be 0 to 3, not {function}")
    return ops.where(ops.reduce("maximum", is_target, [1]), best, 0)


def _transform(scores: Value, transform: int) -> Value:
    if transform == 0:
        return scores
    if transform == 1:
        return ops.softmax(scores)
    if transform == 2:
        return ops.sigmoid(scores)
    if transform == 3:
        zero = ops.equal(scores, 0)
        return ops.where(zero, 0, ops.softmax(ops.where(zero, -np.inf, scores)))
    raise UnsupportedError(f"post_transform {transform} is not supported; 0 to 3 are")
