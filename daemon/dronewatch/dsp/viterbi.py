"""Convolutional codes of rate 1/2: the encoder, and a soft-decision Viterbi decoder.

A code is given by the delays of each output's taps: ((0, 1, 2), (0, 2)) is the code with octal generators 7 and 5.
"""

from collections.abc import Sequence

import numpy as np

from dronewatch.dsp.arrays import Array, Float32, jit_kernel, jit_without_refcounts

CodeTaps = tuple[Sequence[int], Sequence[int]]

_UNREACHABLE_METRIC = -1e30


def encode_convolutional(bits: Array, taps: CodeTaps) -> Array:
    """Return the coded bits, shape (2 n,), of `bits`, shape (n,). The encoder starts at zero and appends no tail."""
    coded_bits = np.zeros((len(bits), 2), np.uint8)
    for output_index, delays in enumerate(taps):
        for delay in delays:
            coded_bits[delay:, output_index] ^= np.asarray(bits[: max(0, len(bits) - delay)], np.uint8)
    return coded_bits.reshape(-1)


def create_trellis(taps: CodeTaps) -> Float32:
    """Return both outputs as -1 or 1, shape (2, states / 2), for an input of 0 in each of the lower states.

    Bit d - 1 of a state is the input at delay d. Both outputs must have taps at delay 0 and at the longest delay, so
    that the four branches of a butterfly share one metric.
    """
    memory = max(map(max, taps))
    if any(0 not in delays or memory not in delays for delays in taps):
        raise ValueError(f"both outputs of taps={taps} must include the delays 0 and {memory}")
    registers = np.arange(1 << (memory - 1)) << 1
    parities = [sum(registers >> delay for delay in delays) & 1 for delays in taps]
    return 2 * np.array(parities, np.float32) - 1


@jit_kernel
def decode_convolutional(soft_bits: Float32, trellis: Float32, is_terminated: bool) -> Array:
    """Return the most likely input, shape (n,), for `soft_bits`, shape (2 n,), of an encoder that starts at zero.

    A soft bit is positive for 1, negative for 0, and zero if it is erased. If `is_terminated`, the input ends with the
    zeros that reset the encoder. Otherwise its last bits, about four constraint lengths, are less reliable.
    """
    step_count = len(soft_bits) // 2
    butterfly_count = trellis.shape[1]
    state_count = 2 * butterfly_count
    # Storing every step's metrics is faster than packing decisions. The traceback recomputes the one that it needs.
    metrics = np.empty((step_count + 1) * state_count, np.float32)
    for state in range(state_count):
        metrics[state] = _UNREACHABLE_METRIC if state else 0
    # With a literal count, LLVM unrolls the butterflies into vector instructions.
    if butterfly_count == 32:
        _accumulate_metrics(soft_bits, trellis, 32, metrics)
    elif butterfly_count == 4:
        _accumulate_metrics(soft_bits, trellis, 4, metrics)
    else:
        _accumulate_metrics(soft_bits, trellis, butterfly_count, metrics)

    state = 0
    if not is_terminated:
        for other_state in range(state_count):
            if metrics[step_count * state_count + other_state] > metrics[step_count * state_count + state]:
                state = other_state
    bits = np.empty(step_count, np.uint8)
    for step in range(step_count - 1, -1, -1):
        bit = state & 1
        bits[step] = bit
        lower_state = np.uint64(state >> 1)
        branch = trellis[0, lower_state] * soft_bits[2 * step] + trellis[1, lower_state] * soft_bits[2 * step + 1]
        index = np.uint64(step * state_count) + lower_state
        upper_margin = metrics[index + np.uint64(butterfly_count)] - metrics[index]
        state = (state >> 1) + butterfly_count * (upper_margin > np.float32(2 - 4 * bit) * branch)
    return bits


@jit_without_refcounts
def _accumulate_metrics(soft_bits: Float32, trellis: Float32, butterfly_count: int, metrics: Float32) -> None:
    """Fill `metrics`, flattened from shape (steps + 1, states), from its first row."""
    for step in range(len(soft_bits) // 2):
        first, second = soft_bits[2 * step], soft_bits[2 * step + 1]
        rows = metrics[2 * butterfly_count * step :]
        for i in range(butterfly_count):
            branch = trellis[0, i] * first + trellis[1, i] * second
            lower, upper = rows[i], rows[butterfly_count + i]
            rows[2 * butterfly_count + 2 * i] = max(lower + branch, upper - branch)
            rows[2 * butterfly_count + 2 * i + 1] = max(lower - branch, upper + branch)
