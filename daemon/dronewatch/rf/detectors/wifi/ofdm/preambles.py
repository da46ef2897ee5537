"""Search for the training fields, by their periods of 0.8 and 3.2 us.

One search serves every channel in the passband, with any carrier error. These are the only kernels of the receiver
that read the source's sample format: `values` is its interleaved I and Q, shape (2 n,).
"""

import math
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64, Float32, Records, jit_kernel, jit_without_refcounts
from dronewatch.rf.detectors.wifi.ofdm import frame

# `start` is a sample index, correct to about 2 us. `phase` is the carrier's advance in `lag` samples. `is_short` means
# that the signal ends sooner than any management frame, as most acknowledgements do.
PREAMBLE_DTYPE = np.dtype(
    [(name, np.int64) for name in ("start", "lag", "channel_index")] + [("phase", np.float64), ("is_short", np.bool_)],
    align=True,
)
ANY_CHANNEL = -1


class _TrainingField(NamedTuple):
    """Lengths are in samples at 20 MS/s."""

    start: int
    period: int
    window_length: int
    # Of the normalised correlation in 20 MHz. It is scaled for other bandwidths, to keep the rate of false peaks.
    min_correlation: float


# Noise exceeds this correlation a few times a second, and a frame at -1 dB, where no receiver decodes, reaches 0.44.
_SHORT_FIELD = _TrainingField(0, frame.SHORT_TRAINING_PERIOD, 128, 0.3)
# For a frame whose short training field is lost, as under the end of a stronger one. It is searched for only after a
# step in power. The cyclic prefixes of data symbols give up to 0.33, with a standard deviation of 0.08.
_LONG_FIELD = _TrainingField(frame.TRAINING_FIELD_LENGTH, frame.FFT_SIZE, 96, 0.65)
_MIN_STEP_RATIO = 3
# A frame at -1 dB raises the power by 1.8 as it starts. The periodic parts of analog video, which is FM, do not.
_MIN_ONSET_RATIO = 1.25
# A management frame lasts at least 36 us. A frame is short if, in this part of it, most of its power has gone. That is
# tested only above the correlation at which noise cannot be the cause.
_SHORT_TEST_START = 640
_SHORT_TEST_LENGTH = 64
_MIN_SHORT_POWER_LOSS = 0.75
_MIN_SHORT_TEST_CORRELATION = 0.75
_BLOCK_SAMPLES = 32
# A training field has no correlation at half of its period, while a narrow signal has more there than at the period.
_MAX_HALF_PERIOD_RATIO = 0.7
_DC_BLOCK_COUNT = 128


@jit_without_refcounts
def estimate_dc_offset(values: Array) -> complex:
    """Return the mean of evenly spaced blocks, each weighted by its inverse variance so that strong frames add none."""
    block_count = len(values) // (2 * _BLOCK_SAMPLES)
    weighted_sum = 0j
    total_weight = 0.0
    for block_index in range(0, block_count, block_count // _DC_BLOCK_COUNT + 1):
        block = values[2 * _BLOCK_SAMPLES * block_index :]
        real_sum = imag_sum = energy = 0.0
        for i in range(_BLOCK_SAMPLES):
            real, imag = np.float64(block[2 * i]), np.float64(block[2 * i + 1])
            real_sum += real
            imag_sum += imag
            energy += real * real + imag * imag
        weight = 1 / max(energy - (real_sum**2 + imag_sum**2) / _BLOCK_SAMPLES, 1e-30)
        weighted_sum += weight / _BLOCK_SAMPLES * complex(real_sum, imag_sum)
        total_weight += weight
    return weighted_sum / total_weight if block_count else 0j


@jit_kernel
def find_preambles(
    values: Array, ranges: Array, start_limits: tuple[float, float], dc_offset: complex, sample_rate: float
) -> Records:
    """Return the preambles, PREAMBLE_DTYPE, in `ranges` of samples, shape (n, 2), which must not overlap.

    A preamble is omitted unless it starts within `start_limits`.
    """
    rate_ratio = sample_rate / frame.SAMPLE_RATE
    sample_count = len(values) // 2
    field_samples = round(frame.TRAINING_FIELD_LENGTH * rate_ratio)
    preambles = np.empty(sample_count // _BLOCK_SAMPLES + 1, PREAMBLE_DTYPE)  # peaks are several blocks apart
    count = 0
    for range_index in range(len(ranges)):
        start, stop = max(ranges[range_index, 0], 0), min(ranges[range_index, 1], sample_count)
        first_index = count
        found_count, energies = _search_field(
            values, start, stop, _SHORT_FIELD, dc_offset, rate_ratio, preambles[count:]
        )
        count += found_count
        next_block = 0
        for block in range(len(energies) - 4):
            before, after = energies[block] + energies[block + 1], energies[block + 3] + energies[block + 4]
            is_first = start + block == 0  # a recording may start inside a frame
            if (is_first or max(before, after) > _MIN_STEP_RATIO * min(before, after)) and block >= next_block:
                step = start + block * _BLOCK_SAMPLES
                next_block = block + field_samples // _BLOCK_SAMPLES
                if not _has_preamble(preambles[first_index:count], step, field_samples):
                    step_stop = min(step + 2 * field_samples + 2 * _BLOCK_SAMPLES, sample_count)
                    count += _search_field(
                        values, step, step_stop, _LONG_FIELD, dc_offset, rate_ratio, preambles[count:]
                    )[0]
    return _select_preambles(preambles[:count], start_limits, field_samples // 2)


@jit_kernel
def _search_field(
    values: Array, start: int, stop: int, field: _TrainingField, dc_offset: complex, rate_ratio: float, out: Records
) -> tuple[int, Float32]:
    """Fill `out` with the preambles whose `field` is in a range. Return their count, and each block's energy."""
    lag = round(field.period * rate_ratio)
    window_blocks = max(2, round(field.window_length * rate_ratio / _BLOCK_SAMPLES))
    # From the start of the frame to that of a window in the middle of the field.
    delay = round(
        (field.start + frame.TRAINING_FIELD_LENGTH / 2) * rate_ratio - (window_blocks * _BLOCK_SAMPLES + lag) / 2
    )
    block_count = max(0, (stop - lag - start) // _BLOCK_SAMPLES)
    products, energies = np.empty(block_count, np.complex64), np.empty(block_count, np.float32)
    _correlate_blocks(values[2 * start :], lag, dc_offset, products, energies)
    other_products, other_energies = np.empty(window_blocks, np.complex64), np.empty(window_blocks, np.float32)
    min_square = field.min_correlation**2 / rate_ratio
    count = 0
    for block in _find_peaks(products, energies, window_blocks, min_square):
        product, energy = _sum_blocks(products[block:], energies[block:], window_blocks)
        if field.start == 0 and not _has_onset(energies, block, window_blocks, energy / window_blocks):
            continue
        window = values[2 * (start + block * _BLOCK_SAMPLES) :]
        _correlate_blocks(window, lag // 2, dc_offset, other_products, other_energies)
        if abs(_sum_blocks(other_products, other_energies, window_blocks)[0]) > _MAX_HALF_PERIOD_RATIO * abs(product):
            continue
        _correlate_blocks(window, int(np.int64(1)), dc_offset, other_products, other_energies)
        adjacent_correlation = abs(_sum_blocks(other_products, other_energies, window_blocks)[0]) / energy
        correlation = abs(product) / energy
        if correlation**2 > min_square * _estimate_oversampling(adjacent_correlation, rate_ratio) and count < len(out):
            preamble = out[count]
            preamble["start"] = start + block * _BLOCK_SAMPLES - delay
            preamble["lag"] = lag
            preamble["channel_index"] = ANY_CHANNEL
            preamble["phase"] = math.atan2(product.imag, product.real)
            late_energies = energies[block + round((_SHORT_TEST_START * rate_ratio - delay) / _BLOCK_SAMPLES) :]
            preamble["is_short"] = _has_ended(late_energies, energy / window_blocks, correlation, rate_ratio)
            count += 1
    return count, energies


@jit_without_refcounts
def _has_onset(energies: Float32, block: int, lead_blocks: int, field_energy: float) -> bool:
    """Return whether any of the `lead_blocks` before `block` is well below `field_energy`, or is unknown."""
    index = block - lead_blocks
    while 0 <= index < block and _MIN_ONSET_RATIO * energies[index] >= field_energy:
        index += 1
    return index < block


@jit_without_refcounts
def _has_ended(energies: Float32, field_energy: float, correlation: float, rate_ratio: float) -> bool:
    """Return whether the first of `energies` lack the frame that is the share `correlation` of `field_energy`."""
    block_count = max(1, round(_SHORT_TEST_LENGTH * rate_ratio / _BLOCK_SAMPLES))
    if correlation < _MIN_SHORT_TEST_CORRELATION or len(energies) < block_count:
        return False
    energy = 0.0
    for i in range(block_count):
        energy += energies[i]
    return energy / block_count < field_energy * (1 - _MIN_SHORT_POWER_LOSS * correlation)


@jit_kernel
def _select_preambles(preambles: Records, start_limits: tuple[float, float], tolerance: int) -> Records:
    """Return the `preambles` within `start_limits`, except any that repeats the previous one within `tolerance`."""
    count = 0
    for index in range(len(preambles)):
        start = preambles[index]["start"]
        is_repeat = _has_preamble(preambles[max(0, count - 1) : count], start, tolerance)
        if start_limits[0] <= start < start_limits[1] and not is_repeat:
            preambles[count] = preambles[index]
            count += 1
    return preambles[:count]


@jit_kernel
def _find_peaks(products: Complex64, energies: Float32, window_blocks: int, min_square: float) -> Array:
    """Return the first block of each window whose squared correlation exceeds `min_square` and is a local maximum."""
    window_count = max(0, len(products) - window_blocks + 1)
    sums = np.zeros(window_count, np.complex64)
    energy_sums = np.zeros(window_count, np.float32)
    for offset in range(window_blocks):
        shifted_products, shifted_energies = products[offset:], energies[offset:]
        for i in range(window_count):
            sums[i] += shifted_products[i]
            energy_sums[i] += shifted_energies[i]
    peaks = np.empty(window_count, np.int64)
    peak_count = 0
    peak_power = 0.0
    for i in range(window_count):
        power = np.float64(sums[i].real) ** 2 + np.float64(sums[i].imag) ** 2
        if power > min_square * np.float64(energy_sums[i]) ** 2:
            if peak_count == 0 or i > peaks[peak_count - 1] + window_blocks:
                peak_count += 1
            elif power <= peak_power:
                continue
            peaks[peak_count - 1] = i
            peak_power = power
    return peaks[:peak_count]


@jit_without_refcounts
def _has_preamble(preambles: Records, start: int, tolerance: int) -> bool:
    for index in range(len(preambles)):  # noqa: SIM110 (numba has no generator expressions)
        if abs(preambles[index]["start"] - start) < tolerance:
            return True
    return False


@jit_without_refcounts
def _estimate_oversampling(adjacent_correlation: float, rate_ratio: float) -> float:
    """Return the ratio by which a correlation's variance exceeds that of white noise, because samples are dependent.

    It is `rate_ratio` if one channel has all of the power, whose share follows from `adjacent_correlation`, at lag 1.
    """
    if rate_ratio <= 1:
        return 1.0
    angle = np.pi * len(frame.CARRIERS) / frame.FFT_SIZE / rate_ratio
    channel_share = min(1.0, adjacent_correlation * angle / math.sin(angle))
    return 1 + channel_share**2 * (rate_ratio - 1)


@jit_without_refcounts
def _sum_blocks(products: Complex64, energies: Float32, block_count: int) -> tuple[complex, float]:
    product = 0j
    energy = 0.0
    for i in range(block_count):
        product += products[i]
        energy += energies[i]
    return product, energy


@jit_without_refcounts
def _correlate_blocks(values: Array, lag: int, dc_offset: complex, products: Complex64, energies: Float32) -> None:
    """Fill `products` with each block's inner product with the samples `lag` later, and `energies` with their mean."""
    dc_real, dc_imag = np.float32(dc_offset.real), np.float32(dc_offset.imag)
    for block in range(len(products)):
        early = values[2 * _BLOCK_SAMPLES * block :]
        late = early[2 * lag :]
        real = imag = energy = np.float32(0)
        for i in range(_BLOCK_SAMPLES):
            early_real, early_imag = np.float32(early[2 * i]) - dc_real, np.float32(early[2 * i + 1]) - dc_imag
            late_real, late_imag = np.float32(late[2 * i]) - dc_real, np.float32(late[2 * i + 1]) - dc_imag
            real += late_real * early_real + late_imag * early_imag
            imag += late_imag * early_real - late_real * early_imag
            energy += early_real * early_real + early_imag * early_imag + late_real * late_real + late_imag * late_imag
        products[block] = complex(real, imag)
        energies[block] = energy / 2


@jit_kernel
def copy_snippets(values: Array, starts: Array, sample_count: int, dc_offset: complex) -> Complex64:
    """Return `sample_count` samples from each of `starts`, shape (starts, sample_count), without DC and zero-padded."""
    dc_real, dc_imag = np.float32(dc_offset.real), np.float32(dc_offset.imag)
    snippets = np.zeros((len(starts), sample_count), np.complex64)
    for index in range(len(starts)):
        source = values[2 * max(starts[index], 0) :]
        target = snippets[index, max(-starts[index], 0) :]
        for i in range(min(len(source) // 2, len(target))):
            target[i] = complex(np.float32(source[2 * i]) - dc_real, np.float32(source[2 * i + 1]) - dc_imag)
    return snippets
