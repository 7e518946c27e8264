"""A function of one sample as a function of a chunk, where that is sure to give the same results.

`tf.vectorized_map` does the work. It is trusted only with the ops that are listed here: they have
no state, and no value can make them fail. An error would otherwise cost a chunk in place of one
sample, or come from a sample that a filter has dropped.
"""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from rwrl_data.pipelines.tfdata.graph import traced

_SAFE_OPS = frozenset(
    """
    Placeholder Const NoOp Identity IdentityN StopGradient Snapshot PartitionedCall StatelessIf
    Shape ShapeN Size Rank Range Fill ZerosLike OnesLike EnsureShape BroadcastTo
    Reshape Squeeze ExpandDims Transpose ConcatV2 Pack Unpack Split SplitV Slice StridedSlice
    GatherV2 Tile Pad PadV2 ReverseV2 Roll Cast OneHot
    Add AddV2 AddN BiasAdd Sub Mul RealDiv DivNoNan MulNoNan SquaredDifference Maximum Minimum
    ClipByValue Neg Abs Sign Square Sqrt Rsqrt Reciprocal Exp Expm1 Log Log1p Xlogy Erf
    Sin Cos Tan Asin Acos Atan Atan2 Sinh Cosh Tanh Asinh Acosh Atanh Floor Ceil Round Rint
    Sigmoid Softplus Softsign Relu Relu6 LeakyRelu Elu Selu Softmax LogSoftmax
    IsNan IsInf IsFinite Equal NotEqual Less LessEqual Greater GreaterEqual
    LogicalAnd LogicalOr LogicalNot BitwiseAnd BitwiseOr BitwiseXor Select SelectV2
    Sum Mean Prod Max Min All Any ArgMax ArgMin Cumsum Cumprod MatMul BatchMatMulV2 Einsum
    """.split()  # noqa: SIM905
)
_DIVISIONS = frozenset({"Div", "FloorDiv", "FloorMod", "Mod", "Pow"})
# The inputs that say where to look. They must be constants, since data could be out of range.
_PARAMETERS = dict.fromkeys(
    "GatherV2 OneHot Pad PadV2 Roll Slice StridedSlice Tile Transpose".split(),  # noqa: SIM905
    slice(1, None),
)
# Vectorised, these mistake a negative axis for the chunk's axis. The axis is their last input.
_NO_NEGATIVE_AXES = frozenset({"Roll", "Transpose"})
# Within a nested function, inputs can't be looked at.
_UNSAFE_IF_NESTED = _NO_NEGATIVE_AXES | {"GatherV2", "Slice"}
_BRANCHING = "StatelessIf"
# A branch gets only the rows that take it. With none or one, these ops infer the wrong shape.
_UNSAFE_IN_BRANCHES = frozenset({"Reshape", "Squeeze", "Size", "MatMul", "BatchMatMulV2", "Einsum"})


def vectorise(function: Any, chunk_spec: Any, most_bytes: int) -> Callable[[Any], Any] | None:
    """`function` for chunks of one size, at least two. None if it isn't safe, or too large.

    Tracing the result raises where TensorFlow has no rule to vectorise an op's use.
    """
    size = tf.nest.flatten(chunk_spec)[0].shape[0]
    spec = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape[1:], x.dtype), chunk_spec)
    arguments = spec if type(spec) is tuple else (spec,)  # tf.data unpacks only a plain tuple.

    def on_a_copy(*sample: Any) -> Any:  # tf.function forbids changing an argument's dicts.
        return function(*tf.nest.map_structure(lambda leaf: leaf, sample))

    single = tf.function(on_a_copy).get_concrete_function(*arguments)
    result = single.structured_outputs
    result = tuple(result) if type(result) is list else result
    if not (_is_dense(result) and _has_safe_ops(single.graph, most_bytes // size)):
        return None

    @traced
    def of_row(leaves: Any) -> Any:
        return tf.nest.flatten(single(*tf.nest.pack_sequence_as(arguments, leaves)))

    def of_chunk(chunk: Any) -> Any:
        found = tf.vectorized_map(of_row, tf.nest.flatten(chunk), fallback_to_while_loop=False)
        for values, leaf in zip(found, tf.nest.flatten(result), strict=True):
            values.set_shape([size, *leaf.shape])
        return tf.nest.pack_sequence_as(result, found)

    return of_chunk


def _is_dense(result: Any) -> bool:
    """Whether these are tensors of fixed shape, in containers that tf.data keeps as they are."""
    if type(result) in (dict, collections.OrderedDict):
        return all(map(_is_dense, result.values()))
    if isinstance(result, tuple):
        return all(map(_is_dense, result))
    return isinstance(result, tf.Tensor) and result.shape.is_fully_defined()


def _has_safe_ops(graph: tf.Graph, most_bytes: int) -> bool:
    definition = graph.as_graph_def()
    nodes = [node for function in definition.library.function for node in function.node_def]
    if any(map(_is_narrowing_cast, [*definition.node, *nodes])):
        return False
    nested = {node.op for node in nodes}
    operations = graph.get_operations()
    has_branches = _BRANCHING in nested or any(op.type == _BRANCHING for op in operations)
    if not nested <= _SAFE_OPS - _UNSAFE_IF_NESTED or (
        has_branches and nested & _UNSAFE_IN_BRANCHES
    ):
        return False
    if not all(_is_safe(op) for op in operations):
        return False
    varying = (x for op in operations if op.type != "Const" for x in op.outputs)
    return all(x.shape.num_elements() * x.dtype.size <= most_bytes for x in varying)


def _is_safe(op: tf.Operation) -> bool:
    if not all(output.shape.is_fully_defined() for output in op.outputs):
        return False
    if op.type in _DIVISIONS:  # Integers fail on a divisor of 0, and on an exponent below it.
        second = tf.get_static_value(op.inputs[1])
        return op.inputs[1].dtype.is_floating or (second is not None and bool(np.all(second > 0)))
    given = [tf.get_static_value(x) for x in op.inputs[_PARAMETERS.get(op.type, slice(0))]]
    if any(value is None for value in given):
        return False
    return op.type in _SAFE_OPS and not (op.type in _NO_NEGATIVE_AXES and np.any(given[-1] < 0))


def _is_narrowing_cast(node: Any) -> bool:
    """A float that a small integer can't hold wraps around alone, but saturates among many."""
    if node.op != "Cast":
        return False
    source, target = (tf.as_dtype(node.attr[name].type) for name in ("SrcT", "DstT"))
    return bool(source.is_floating and target.is_integer and target not in (tf.int32, tf.int64))
