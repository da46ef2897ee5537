"""Extraction of one channel at two samples per symbol, from any sample rate and at any timing."""

import math
from functools import lru_cache

import numpy as np

from dronewatch.dsp.arrays import Complex64, Float32, jit_kernel, jit_without_refcounts

SAMPLES_PER_SYMBOL = 2
# The filter is flat to 0.3 MHz, which passes a packet with 200 kHz of carrier error, and 55 dB down from 0.95 MHz.
_CUTOFF_HZ = 0.6e6
_FILTER_DURATION_S = 4.75e-6
_KAISER_BETA = 5.0
_TAP_MULTIPLE = 8  # a whole number of SIMD vectors
_MIN_PHASE_RATE = 64e6  # the filter's timing is resolved to 1/64 of a symbol
_PHASOR_TABLE_SIZE = 128


@lru_cache(maxsize=8)
def get_filter_taps(sample_rate: float) -> Float32:
    """Return the low-pass filter, shape (phases + 1, taps), for each fraction of an input sample from 0 to 1."""
    tap_count = _TAP_MULTIPLE * math.ceil(_FILTER_DURATION_S * sample_rate / _TAP_MULTIPLE)
    fractions = np.linspace(0, 1, math.ceil(_MIN_PHASE_RATE / sample_rate) + 1)
    delays = np.arange(tap_count) - tap_count // 2 + 1 - fractions[:, None]
    window = np.i0(_KAISER_BETA * np.sqrt(1 - (2 * delays / tap_count) ** 2))
    taps = np.sinc(2 * _CUTOFF_HZ / sample_rate * delays) * window
    return np.asarray(taps / taps.sum(axis=1, keepdims=True), np.float32)


@jit_kernel
def extract_baseband(
    iq: Complex64, taps: Float32, stride: float, position: float, frequency: float, phase: float, count: int
) -> Complex64:
    """Return `count` samples of a channel, `stride` input samples apart from `position`. `iq` is extended with zeros.

    The channel's carrier has `frequency`, in radians per input sample, and `phase` at `position`.
    """
    tap_count = taps.shape[1]
    fraction = position - np.floor(position)
    first = int(np.floor(position)) - tap_count // 2 + 1
    real = np.zeros(int(fraction + count * stride) + tap_count, np.float32)
    imag = np.zeros(len(real), np.float32)
    start = max(first, 0)
    stop = min(first + len(real), len(iq))
    if start < stop:
        values = iq[start:stop].view(np.float32)
        _mix_samples(
            values, frequency, phase + frequency * (start - position), real[start - first :], imag[start - first :]
        )
    baseband = np.empty(count, np.complex64)
    _filter_samples(real, imag, taps, fraction, stride, baseband)
    return baseband


@jit_kernel
def _mix_samples(values: Float32, frequency: float, phase: float, real: Float32, imag: Float32) -> None:
    """Remove a carrier from the interleaved I and Q `values`, and write the two components separately."""
    table_real = np.empty(_PHASOR_TABLE_SIZE, np.float32)
    table_imag = np.empty(_PHASOR_TABLE_SIZE, np.float32)
    sample_rotation = np.exp(-1j * frequency)
    chunk_rotation = 1 + 0j
    for i in range(_PHASOR_TABLE_SIZE):
        table_real[i] = chunk_rotation.real
        table_imag[i] = chunk_rotation.imag
        chunk_rotation *= sample_rotation
    phasor = np.exp(-1j * phase)
    for first in range(0, len(values) // 2, _PHASOR_TABLE_SIZE):
        chunk_real = np.float32(phasor.real)
        chunk_imag = np.float32(phasor.imag)
        offset = np.uint64(first)
        for i in range(np.uint64(min(_PHASOR_TABLE_SIZE, len(values) // 2 - first))):
            cosine = table_real[i] * chunk_real - table_imag[i] * chunk_imag
            sine = table_real[i] * chunk_imag + table_imag[i] * chunk_real
            index = offset + np.uint64(i)
            in_phase = values[index + index]
            quadrature = values[index + index + np.uint64(1)]
            real[index] = in_phase * cosine - quadrature * sine
            imag[index] = in_phase * sine + quadrature * cosine
        phasor *= chunk_rotation


@jit_without_refcounts
def _filter_samples(real: Float32, imag: Float32, taps: Float32, first: float, stride: float, out: Complex64) -> None:
    for i in range(len(out)):
        position = first + i * stride
        start = np.uint64(int(position))  # a signed conversion is one instruction
        phase_index = np.uint64(int((position - int(position)) * (len(taps) - 1) + 0.5))
        real_sum = imag_sum = np.float32(0)
        for tap in range(np.uint64(taps.shape[1])):
            real_sum += taps[phase_index, tap] * real[start + np.uint64(tap)]
            imag_sum += taps[phase_index, tap] * imag[start + np.uint64(tap)]
        out[i] = complex(real_sum, imag_sum)
