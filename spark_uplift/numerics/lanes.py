"""Vector instructions that LLVM does not find alone, for use in kernels. None of them checks bounds.

A value of `load` is LANES bytes in the CPU's registers. With another such value or an integer, it takes `+`, `-`,
`&`, `|`, `^` and `>>`, which wrap round as bytes do, and `==` and `>`, which give 255 for true and 0 for false.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 64
TABLE = 16  # The bytes that one instruction can look up in.
_BYTE, _INDEX = ir.IntType(8), ir.IntType(32)
_VECTOR = ir.VectorType(_BYTE, LANES)


class _Bytes(types.Type):
    pass


_BYTES = _Bytes("bytes in lanes")
register_model(_Bytes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _arranged(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    """The listed lanes of two vectors, counted through both."""
    return builder.shuffle_vector(first, second, ir.VectorType(_INDEX, len(lanes))(list(lanes)))


def _define(function: Any, instruction: str) -> None:
    @type_callable(function)
    def _type(context: Any) -> Any:
        return lambda left, right: _BYTES if left == _BYTES else None

    @lower_builtin(function, _Bytes, _Bytes)
    @lower_builtin(function, _Bytes, types.Integer)
    def _lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, right = arguments
        if signature.args[1] != _BYTES:
            byte = context.cast(builder, right, signature.args[1], types.uint8)
            right = _arranged(builder, builder.insert_element(left, byte, _INDEX(0)), left, [0] * LANES)
        if instruction in ("==", ">"):
            return builder.sext(builder.icmp_unsigned(instruction, left, right), _VECTOR)
        return getattr(builder, instruction)(left, right)


for _name, _instruction in {
    **{"add": "add", "sub": "sub", "and_": "and_", "or_": "or_", "ior": "or_", "xor": "xor"},
    **{"rshift": "lshr", "eq": "==", "gt": ">"},
}.items():
    _define(getattr(operator, _name), _instruction)


def _address(context: Any, builder: Any, kinds: Any, values: Any, of: Any, step: int = 1) -> Any:
    """Of a value of the type `of`. `values` begin with a contiguous array and a position in it, in steps."""
    data = context.make_array(kinds[0])(context, builder, values[0]).data
    at = context.cast(builder, values[1], kinds[1], types.intp)
    return builder.bitcast(builder.gep(data, [builder.mul(at, at.type(step))]), of.as_pointer())


@intrinsic
def zeros(typing_context: Any) -> Any:
    return _BYTES(), lambda *_: _VECTOR(None)


@intrinsic
def load(typing_context: Any, array: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature.args, arguments, _VECTOR), align=1)

    return _BYTES(array, at), generate


@intrinsic
def store(typing_context: Any, array: Any, at: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(context, builder, signature.args, arguments, _VECTOR), align=1)

    return types.void(array, at, lanes), generate


def _shuffled(builder: Any, table: Any, index: Any) -> Any:
    """`table[index]`. LLVM makes one instruction of the loop where the CPU has one, but not AVX2's wider one."""
    if index.type.count > TABLE:
        signature = ir.FunctionType(index.type, [index.type] * 2)
        twice = _arranged(builder, table, table, range(2 * TABLE))
        return builder.call(
            builder.module.declare_intrinsic("llvm.x86.avx2.pshuf.b", (), signature), [twice, index]
        )
    found = table
    for lane in map(_INDEX, range(TABLE)):
        value = builder.extract_element(table, builder.extract_element(index, lane))
        found = builder.insert_element(found, value, lane)
    return found


@intrinsic
def look_up(typing_context: Any, array: Any, at: Any, index: Any) -> Any:
    """`array[at + index % TABLE]` in each lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature.args, arguments, ir.VectorType(_BYTE, TABLE))
        table, index = builder.load(address, align=1), builder.and_(arguments[2], _VECTOR(TABLE - 1))
        width = 2 * TABLE if "+avx2" in context.codegen().magic_tuple()[2] else TABLE
        parts = [
            _shuffled(builder, table, _arranged(builder, index, index, range(first, first + width)))
            for first in range(0, LANES, width)
        ]
        while len(parts) > 1:
            width *= 2
            parts = [
                _arranged(builder, parts[i], parts[i + 1], range(width)) for i in range(0, len(parts), 2)
            ]
        return parts[0]

    return _BYTES(array, at, index), generate


@intrinsic
def add_row(typing_context: Any, targets: Any, target: Any, sources: Any, source: Any, like: Any) -> Any:
    """`targets[target] += sources[source]` as one instruction.

    A row has as many values as the tuple `like` has items. Arrays of one dimension have a row at every value.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        of, size = context.get_data_type(sources.dtype), sources.dtype.bitwidth // 8
        of, step = ir.VectorType(of, len(like)) if len(like) > 1 else of, len(like) if sources.ndim > 1 else 1
        add = builder.fadd if isinstance(sources.dtype, types.Float) else builder.add
        place = _address(context, builder, (targets, target), arguments, of, step)
        row = _address(context, builder, (sources, source), arguments[2:], of, step)
        builder.store(add(builder.load(place, align=size), builder.load(row, align=size)), place, align=size)

    return types.void(targets, target, sources, source, like), generate
