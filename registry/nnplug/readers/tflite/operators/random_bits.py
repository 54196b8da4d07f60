"""StableHLO's counter-based random bits, in integer layers, so every backend gives LiteRT's bits.

Both generators are from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (SC 2011).
"""

import functools
from typing import Final

from nnplug.readers.tflite.operation import Operation
from nnplug.readers.tflite.table import reads
from nnplug_spec import BinaryOperation, Concat, DataType, Tensor

_THREEFRY: Final = 2
"""The schema's `RngAlgorithm`. Its other members, DEFAULT and PHILOX, both mean Philox."""

_WORD: Final = 2**32
_THREEFRY_PARITY: Final = 0x1BD11BDA
_THREEFRY_ROTATIONS: Final = ((13, 15, 26, 6), (17, 29, 16, 24))
_PHILOX_MULTIPLIERS: Final = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS: Final = (0x9E3779B9, 0xBB67AE85)


@reads("STABLEHLO_RNG_BIT_GENERATOR", note="Philox and Threefry, as integer arithmetic")
def random_bits(op: Operation) -> tuple[Tensor, Tensor]:
    state, output = op.input(), op.outputs[1].info
    is_threefry, words_each = op.option("algorithm") == _THREEFRY, output.dtype.numpy.itemsize // 4
    op.require(
        state.dtype is DataType.UNSIGNED64 and state.shape in [(2,), (2 if is_threefry else 3,)],
        f"its state is {state.info}, not two UNSIGNED64 numbers, or three for Philox",
    )
    op.require(output.dtype.is_integer and words_each, "it gives only 32-bit and 64-bit integers")
    key, counter, *rest = (op.take(state, 0, slice(i, i + 1)) for i in range(state.shape[0]))
    words, words_per_block = output.size * words_each, 2 if is_threefry else 4
    blocks = -(-words // words_per_block)
    steps = op.positions(blocks, 0, 2, DataType.UNSIGNED64)
    counters = _halves(op, op.add(counter, steps))
    if is_threefry:
        columns = _threefry(op, _halves(op, key), counters)
    else:
        columns = _philox(op, _halves(op, key), counters + _halves(op, rest[0] if rest else key))
    bits = op.reshape(op.main(Concat(1), *columns), [blocks * words_per_block])
    bits = op.take(bits, 0, slice(words))
    if words_each == 2:
        wide = op.cast(bits, DataType.UNSIGNED64)
        low, high = (op.take(wide, 0, slice(first, None, 2)) for first in (0, 1))
        bits = op.add(low, op.mul(high, _WORD))
    state = op.concat([key, op.add(counter, blocks), *rest], 0)
    return state, op.reshape(bits, output.shape)


def _halves(op: Operation, x: Tensor) -> list[Tensor]:
    """Split 64-bit numbers into their low and high words."""
    parts = x, op.div(x, _WORD)
    return [op.cast(part, DataType.UNSIGNED32) for part in parts]


def _threefry(op: Operation, key: list[Tensor], counter: list[Tensor]) -> list[Tensor]:
    xor = functools.partial(op.binary, BinaryOperation.XOR)
    keys = [*key, xor(xor(*key), _THREEFRY_PARITY)]
    a, b = map(op.add, counter, key)
    for group in range(1, 6):
        for bits in _THREEFRY_ROTATIONS[(group - 1) % 2]:
            a = op.add(a, b)
            b = xor(a, op.add(op.mul(b, 2**bits), op.div(b, _WORD >> bits)))  # b, rotated left.
        a, b = op.add(a, keys[group % 3]), op.add(b, op.add(keys[(group + 1) % 3], group))
    return [a, b]


def _philox(op: Operation, key: list[Tensor], counter: list[Tensor]) -> list[Tensor]:
    xor = functools.partial(op.binary, BinaryOperation.XOR)
    for _ in range(10):
        (low_0, high_0), (low_1, high_1) = (
            _halves(op, op.mul(op.cast(word, DataType.UNSIGNED64), factor))
            for word, factor in zip(counter[::2], _PHILOX_MULTIPLIERS, strict=True)
        )
        counter = [
            xor(xor(high_1, counter[1]), key[0]),
            low_1,
            xor(xor(high_0, counter[3]), key[1]),
            low_0,
        ]
        key = [op.add(*pair) for pair in zip(key, _PHILOX_KEY_STEPS, strict=True)]
    return counter
