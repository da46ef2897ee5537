"""A frame's channel, timing, carrier error and frequency response, from its long training field."""

import math
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Complex64, Float32, Record, jit_kernel, jit_without_refcounts
from dronewatch.rf.detectors.wifi.ofdm import frame
from dronewatch.rf.detectors.wifi.ofdm.filter_bank import (
    CENTER_INDEX,
    OUTPUT_COUNT,
    FilterBank,
    apply_filters,
    create_tuner,
    extract_carriers,
    fill_phase_ramp,
)
from dronewatch.rf.detectors.wifi.ofdm.preambles import ANY_CHANNEL

NO_CHANNEL = -2
# Lengths are in samples at 20 MS/s. A snippet starts this long before the preamble's estimated start.
LEAD_LENGTH = 16
# Windows start this long before the strongest path, and leave the rest of the cyclic prefix to its echoes.
WINDOW_ADVANCE = 4
# A window from here lies in the long training field, although the preamble's start is only approximate.
_PROBE_START = 216
# The share of the delay profile in its best run of _PEAK_TAPS: about 0.18 for noise, and 0.55 for a frame at 0 dB.
_PEAK_TAPS = 4
_MIN_PEAK_FRACTION = 0.22
# No other channel is tried above this share, which a frame on an overlapping channel does not reach.
_CERTAIN_PEAK_FRACTION = 0.55
_SMOOTHING_RADII = (1, 2, 4, 9, 26)  # in carriers: from long echoes to a flat channel
_SLOPE_LAG = 3  # in carriers; it measures delays of up to 10 samples
# In the noise estimate, a carrier counts as at most this multiple of the mean, so that a narrow signal adds little.
_MAX_NOISE_RATIO = 4
_NOISE_ITERATIONS = 4
_MAX_SNR = 1e4  # bounds the weights of a noise-free signal


class Synchronisation(NamedTuple):
    channel_index: int  # NO_CHANNEL if there is no long training field, in which case the rest is undefined
    position: float  # of the window for the first long training symbol, in samples of the snippet
    frequency_error_hz: float
    response: Complex64  # shape (OUTPUT_COUNT,)
    noise_power: float  # of one carrier
    snr: float  # linear, over the noise in 20 MHz


@jit_kernel
def synchronise_frame(iq: Complex64, preamble: Record, bank: FilterBank, likely_channel_index: int) -> Synchronisation:
    """Synchronise to the frame of `preamble`, a record of PREAMBLE_DTYPE, which starts LEAD_LENGTH into `iq`."""
    rate_ratio = bank.sample_rate / frame.SAMPLE_RATE
    probe_position = float(round((LEAD_LENGTH + _PROBE_START) * rate_ratio))
    lag_s = preamble["lag"] / bank.sample_rate
    channel_index = NO_CHANNEL
    max_power = error_hz = delay = 0.0
    first, second = np.empty(OUTPUT_COUNT, np.complex64), np.empty(OUTPUT_COUNT, np.complex64)
    channel_count = len(bank.offsets_hz)
    for step in range(channel_count):
        index = (likely_channel_index + step) % channel_count
        if preamble["channel_index"] == ANY_CHANNEL or preamble["channel_index"] == index:
            cycles = preamble["phase"] / (2 * np.pi) - bank.offsets_hz[index] * lag_s
            channel_error_hz = (cycles - round(cycles)) / lag_s
            tuner = create_tuner(bank, index, channel_error_hz)
            extract_carriers(iq, probe_position, tuner, first)
            _multiply_carriers(first, bank.training[index])
            apply_filters(first, bank.delay_filters, tuner.sums, second)
            power, fraction, channel_delay = _find_delay_peak(second, tuner.sums)
            if power > max_power and fraction > _MIN_PEAK_FRACTION:
                channel_index, max_power, error_hz, delay = index, power, channel_error_hz, channel_delay
                if fraction > _CERTAIN_PEAK_FRACTION:
                    break
    if channel_index == NO_CHANNEL:
        return Synchronisation(NO_CHANNEL, 0.0, 0.0, first, 0.0, 0.0)

    # The window at this position holds either of the two long training symbols.
    position = float(round(probe_position + (delay - WINDOW_ADVANCE) * rate_ratio))
    period = frame.FFT_SIZE * rate_ratio
    tuner = create_tuner(bank, channel_index, error_hz)
    extract_carriers(iq, position - period, tuner, first)
    extract_carriers(iq, position, tuner, second)
    early_product = _correlate_carriers(first, second)
    extract_carriers(iq, position + period, tuner, first)
    product = _correlate_carriers(second, first)
    if abs(early_product) > abs(product):
        position, product = position - period, early_product
    error_hz += math.atan2(product.imag, product.real) / (2 * np.pi) * frame.CARRIER_SPACING_HZ

    tuner = create_tuner(bank, channel_index, error_hz)
    extract_carriers(iq, position, tuner, first)
    extract_carriers(iq, position + period, tuner, second)
    response, noise_power, snr = _estimate_response(first, second, bank.training[channel_index])
    return Synchronisation(channel_index, position, error_hz, response, noise_power, snr)


@jit_without_refcounts
def compute_power(value: complex) -> float:
    return value.real * value.real + value.imag * value.imag


@jit_without_refcounts
def _multiply_carriers(carriers: Complex64, factors: Float32) -> None:
    for i in range(OUTPUT_COUNT):
        carriers[i] = complex(carriers[i].real * factors[i], carriers[i].imag * factors[i])


@jit_without_refcounts
def _find_delay_peak(profile: Complex64, powers: Float32) -> tuple[float, float, float]:
    """Return the power of the circular `profile`'s peak, its share of the total, and the strongest tap's delay.

    `powers` is a scratch buffer of twice the profile's length.
    """
    total_power = max_power = np.float32(0)
    for tap in range(OUTPUT_COUNT):
        powers[tap] = powers[OUTPUT_COUNT + tap] = compute_power(profile[tap])
        total_power += powers[tap]
    first_tap = 0
    for tap in range(OUTPUT_COUNT):
        power = np.float32(0)
        for i in range(_PEAK_TAPS):
            power += powers[np.uint64(tap + i)]
        if power > max_power:
            max_power, first_tap = power, tap
    peak_tap = first_tap
    for tap in range(first_tap, first_tap + _PEAK_TAPS):
        if powers[tap] > powers[peak_tap]:
            peak_tap = tap
    fraction = max_power / total_power if total_power > 0 else 0.0
    return np.float64(max_power), np.float64(fraction), CENTER_INDEX - 0.5 - peak_tap % OUTPUT_COUNT


@jit_without_refcounts
def _correlate_carriers(early: Complex64, late: Complex64) -> complex:
    product = np.complex64(0)
    for i in range(min(len(early), len(late))):
        product += late[i] * early[i].conjugate()
    return complex(product)


@jit_kernel
def _estimate_response(first: Complex64, second: Complex64, training: Float32) -> tuple[Complex64, float, float]:
    """Return the smoothed response, a carrier's noise power and the SNR, from the two long training symbols."""
    response = np.empty(OUTPUT_COUNT, np.complex64)
    noise_powers = np.empty(OUTPUT_COUNT, np.float32)
    carrier_count = signal_power = np.float32(0)
    for i in range(OUTPUT_COUNT):
        response[i] = (first[i] + second[i]) * (training[i] * np.float32(0.5))
        noise_powers[i] = compute_power(first[i] - second[i]) * np.float32(0.5)
        carrier_count += abs(training[i])
        signal_power += compute_power(response[i])
    signal_power /= carrier_count
    noise_power = signal_power
    for _ in range(_NOISE_ITERATIONS):
        limit = np.float32(_MAX_NOISE_RATIO) * noise_power
        noise_power = np.float32(0)
        for i in range(OUTPUT_COUNT):
            noise_power += min(noise_powers[i], limit)
        noise_power /= carrier_count
    noise_power = max(noise_power, signal_power / np.float32(_MAX_SNR))
    _smooth_response(response, training, float(noise_power / 2))
    snr = (signal_power / noise_power - 0.5) * (len(frame.CARRIERS) - 1) / frame.FFT_SIZE
    return response, np.float64(noise_power), np.float64(snr)


@jit_kernel
def _smooth_response(response: Complex64, training: Float32, error_power: float) -> None:
    """Replace `response` with the moving average that has the lowest estimated error, if any lowers it.

    The error is Stein's unbiased risk estimate. Each value of `response` has independent noise of `error_power`.
    """
    product = _correlate_carriers(response, response[_SLOPE_LAG:])
    slope = math.atan2(product.imag, product.real) / _SLOPE_LAG
    ramp = np.empty(OUTPUT_COUNT, np.complex64)
    fill_phase_ramp(slope, ramp)
    for i in range(OUTPUT_COUNT):
        response[i] *= ramp[i].conjugate()
    # Cumulative sums, extended on both sides by the largest radius.
    padding = _SMOOTHING_RADII[-1]
    sums = np.zeros(OUTPUT_COUNT + 2 * padding + 1, np.complex64)
    counts = np.zeros(len(sums), np.float32)
    total = np.complex64(0)
    count = np.float32(0)
    for i in range(OUTPUT_COUNT + padding):
        if i < OUTPUT_COUNT:
            total += response[i]
            count += abs(training[i])
        sums[padding + i + 1] = total
        counts[padding + i + 1] = count

    penalty = np.float32(2 * error_power)
    min_risk = penalty * count
    best = response.copy()
    smoothed = np.empty(OUTPUT_COUNT, np.complex64)
    for radius in _SMOOTHING_RADII:
        low_sums, high_sums = sums[padding - radius :], sums[padding + radius + 1 :]
        low_counts, high_counts = counts[padding - radius :], counts[padding + radius + 1 :]
        risk = np.float32(0)
        for i in range(OUTPUT_COUNT):
            weight = abs(training[i]) / max(high_counts[i] - low_counts[i], np.float32(1))
            difference = high_sums[i] - low_sums[i]
            smoothed[i] = complex(weight * difference.real, weight * difference.imag)
            risk += compute_power(smoothed[i] - response[i]) + penalty * weight
        if risk < min_risk:
            min_risk = risk
            best, smoothed = smoothed, best
    for i in range(OUTPUT_COUNT):
        response[i] = best[i] * ramp[i]
