"""The hot loops of the LoRa preamble search and measurement."""

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64, Float32, jit_kernel, jit_without_refcounts

LANE_COUNT = 16  # a multiple of every spacing of spectral lines, in bins
SEGMENTS_PER_BAND = 4  # the search steps a channel's centre by one segment
# A bin counts with at most this ratio to the mean, so that a spur does not outrank a preamble's many lines.
_MAX_BIN_RATIO = 8
# The level of a comb's other lags replaces the level of its band if it is higher by this ratio, which is about one
# standard error at SF5. A periodic signal that is not a chirp raises every lag.
_LAG_LEVEL_MARGIN = 1.2
_MIN_POWER = 1e-30


@jit_without_refcounts
def fold_power(spectra: Float32, lanes: Float32) -> None:
    """Sum the power in each segment of each interleaved spectrum, by bin index modulo LANE_COUNT.

    `lanes` has shape (windows, segments, LANE_COUNT).
    """
    segment_length = spectra.shape[1] // lanes.shape[1]
    for window in range(len(spectra)):
        spectrum = spectra[window]
        energy = np.float32(0)
        for i in range(len(spectrum)):
            energy += spectrum[i] * spectrum[i]
        max_power = np.float32(2 * _MAX_BIN_RATIO * energy / len(spectrum))
        for segment in range(lanes.shape[1]):
            out = lanes[window, segment]
            for lane in range(len(out)):
                out[lane] = 0
            for start in range(segment * segment_length, (segment + 1) * segment_length, 2 * LANE_COUNT):
                source = spectrum[start:]
                for lane in range(LANE_COUNT):
                    out[lane] += min(source[2 * lane] ** 2 + source[2 * lane + 1] ** 2, max_power)


@jit_kernel
def select_combs(lanes: Float32, spacing: int, segment_bins: int, first_bins: Array, levels: Float32) -> None:
    """Find the combs of lines, `spacing` bins apart, that have the greatest share of the power in their band.

    Fill `first_bins` and `levels`, shape (windows, combs), with the first line of each and the power of a mean comb.
    """
    powers = np.empty(LANE_COUNT, np.float32)
    shares = np.empty(first_bins.shape[1], np.float32)
    for window in range(len(lanes)):
        for rank in range(len(shares)):
            shares[rank] = -1
        segments = lanes[window]
        for segment in range(len(segments) - SEGMENTS_PER_BAND + 1):
            band_power = np.float32(_MIN_POWER)
            for lane in range(LANE_COUNT):
                total = np.float32(0)
                for step in range(SEGMENTS_PER_BAND):
                    total += segments[np.uint64(segment + step), lane]
                powers[lane] = total
                band_power += total
            for lane in range(LANE_COUNT - 1, spacing - 1, -1):
                powers[np.uint64(lane - spacing)] += powers[np.uint64(lane)]
            for offset in range(np.uint64(spacing)):
                rank = len(shares) - 1
                if powers[offset] <= shares[np.uint64(rank)] * band_power:
                    continue
                share = powers[offset] / band_power
                while rank and shares[rank - 1] < share:
                    shares[rank] = shares[rank - 1]
                    first_bins[window, rank] = first_bins[window, rank - 1]
                    levels[window, rank] = levels[window, rank - 1]
                    rank -= 1
                shares[rank] = share
                first_bins[window, rank] = segment * segment_bins + np.int64(offset)
                levels[window, rank] = band_power / spacing


@jit_without_refcounts
def load_combs(spectra: Complex64, first_bins: Array, spacing: int, chirp: Complex64, out: Complex64) -> None:
    """Fill two rows of `out` for each comb: its lines times `chirp` and times its conjugate, followed by zeros."""
    for window in range(len(first_bins)):
        for rank in range(first_bins.shape[1]):
            lines = spectra[window, first_bins[window, rank] :]
            rising = out[2 * (window * first_bins.shape[1] + rank)]
            falling = out[2 * (window * first_bins.shape[1] + rank) + 1]
            for i in range(len(chirp)):
                line = lines[np.uint64(i * spacing)]
                rising[i] = line * chirp[i]
                falling[i] = line * chirp[i].conjugate()
            for padding in (rising[len(chirp) :], falling[len(chirp) :]):
                for i in range(len(padding)):
                    padding[i] = 0


@jit_without_refcounts
def measure_peaks(correlations: Float32, levels: Float32, min_statistic: float, out: Float32) -> None:
    """Fill each row of `out` with the normalised peak power of an interleaved correlation, and the peak's index.

    A correlation has two values for each lag, and two correlations share an element of `levels`.
    The row is left unchanged if the statistic is below `min_statistic`.
    """
    value_count = correlations.shape[1] // 2
    lag_count = value_count // 2
    for row in range(len(out)):
        values = correlations[row]
        min_power = np.float32(min_statistic * levels[row // 2])
        strong_count = np.int32(0)
        for i in range(value_count):
            strong_count = np.int32(strong_count + (values[2 * i] ** 2 + values[2 * i + 1] ** 2 > min_power))
        if strong_count == 0:
            continue
        total = peak = 0.0
        peak_index = 0
        for i in range(value_count):
            power = values[2 * i] ** 2 + values[2 * i + 1] ** 2
            total += power
            if power > peak:
                peak, peak_index = power, i
        lag_level = (total / 2 - peak) / (lag_count - 1)
        statistic = peak / max(levels[row // 2], lag_level / _LAG_LEVEL_MARGIN)
        if statistic >= min_statistic:
            out[row, 0] = statistic
            out[row, 1] = peak_index


@jit_without_refcounts
def dechirp_symbols(
    samples: Complex64,
    first_center: float,
    symbol_samples: float,
    span_samples: float,
    frequency: float,
    slope: float,
    sums: Complex64,
    energies: Float32,
) -> None:
    """Multiply `samples` by the conjugate of one linear chirp for each row of `sums`, and add up equal parts of each.

    Chirp r passes through `frequency` at sample `first_center + r * symbol_samples`, and lasts `span_samples` around
    it. `frequency` is in cycles a sample, and `slope` is its increase in a sample. `sums` must hold zeros.
    `energies` receives the mean energy of `symbol_samples` samples in each span. Missing samples count as zeros.
    """
    parts_per_sample = sums.shape[1] / span_samples
    step_rotation = _compute_phasor(-slope)
    for row in range(len(sums)):
        center = first_center + row * symbol_samples
        span_start = center - span_samples / 2
        start = max(0, int(np.ceil(span_start)))
        distance = start - center
        phasor = _compute_phasor(-frequency * start - slope * distance * distance / 2)
        step = _compute_phasor(-frequency - slope * (distance + 0.5))
        energy = 0.0
        for i in range(start, min(len(samples), int(np.ceil(span_start + span_samples)))):
            sample = samples[i]
            sums[row, min(int((i - span_start) * parts_per_sample), sums.shape[1] - 1)] += sample * phasor
            energy += sample.real**2 + sample.imag**2
            phasor *= step
            step *= step_rotation
        energies[row] = energy * symbol_samples / span_samples


@jit_without_refcounts
def _compute_phasor(cycles: float) -> complex:
    return complex(np.cos(2 * np.pi * cycles), np.sin(2 * np.pi * cycles))
