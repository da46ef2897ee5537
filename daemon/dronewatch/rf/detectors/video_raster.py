"""A spectrogram of short frames that is folded at the line rate of analog video."""

from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64, Float32, Float64, jit_without_refcounts
from dronewatch.dsp.fft import get_fast_fft_size, get_fft_plan
from dronewatch.dsp.sample_formats import get_offset_and_scale
from dronewatch.rf.snippet import IqSnippet

PHASE_COUNT = 32  # frames in a line
GROUP_LINES = 4  # consecutive lines that are averaged
# The strongest spectral line near the line rate may be a sideband at the field rate, 60 Hz away. One step moves the
# last line of 26 ms by 1 us, relative to the middle one.
RATE_CORRECTIONS_HZ = np.arange(-70, 71, 1.25)
MAX_SLICE_WIDTH_HZ = 6.5e6  # a wider band has room for the whole signal
BAND_WIDTH_HZ = 12e6  # around any part of the picture, this includes the sync frequency

_FRAME_S = 6.4e-6  # with a Hann window, a frame's energy is within one sync pulse
_DC_SAMPLE_STEP = 31
# A line contains another transmitter's burst if its power exceeds a percentile of all lines by this ratio. In a slice
# the power of a line depends on the picture, so the power of its strongest frame is compared instead.
_MAX_LINE_POWER_RATIO = 1.45
_LINE_POWER_PERCENTILE = 35
_FRAME_POWER_PERCENTILE = 70
_MIN_GROUP_COUNT = 32
# Sync pulses and the edges of blanking dominate these harmonics of the line rate, and the picture the first.
_EDGE_HARMONICS = np.arange(2, 11)
# The harmonics that remain of a line after averaging over about 8 us, and their amplitudes.
_GAP_HARMONICS = np.arange(1, 8)
_GAP_RESPONSE = np.sinc(_GAP_HARMONICS / 8)


class Raster(NamedTuple):
    """The power of each group of lines without interference, at each phase of the line and each frequency."""

    powers: Float32  # shape (groups, PHASE_COUNT, bins)
    times_s: Float64  # of each group, with a mean of 0
    offsets_hz: Array  # of each bin, from the tuning
    bin_hz: float
    line_rate_hz: float


def compute_raster(snippet: IqSnippet, line_rate_hz: float) -> Raster | None:
    """Return the snippet's band folded at `line_rate_hz`, or None if too few lines are usable."""
    frame_samples = _get_frame_samples(snippet.sample_rate)
    bin_hz = snippet.sample_rate / frame_samples
    offsets_hz = (np.arange(frame_samples) - frame_samples // 2) * bin_hz
    bins = np.flatnonzero(np.abs(offsets_hz - snippet.offset_hz) <= snippet.width_hz / 2)
    lines = _compute_line_powers(snippet, line_rate_hz, int(bins[0]), len(bins))
    if len(lines) < _MIN_GROUP_COUNT:
        return None

    frame_powers = lines.reshape(-1, GROUP_LINES, PHASE_COUNT, len(bins)) @ np.ones(len(bins), np.float32)
    if snippet.sample_rate <= MAX_SLICE_WIDTH_HZ:
        line_powers, percentile = frame_powers.max(axis=2), _FRAME_POWER_PERCENTILE
    else:
        line_powers, percentile = frame_powers.sum(axis=2), _LINE_POWER_PERCENTILE
    is_quiet = (line_powers > 0) & (line_powers <= _MAX_LINE_POWER_RATIO * np.percentile(line_powers, percentile))
    line_counts = is_quiet.sum(axis=1)
    group_indices = np.flatnonzero(2 * line_counts >= GROUP_LINES)
    if len(group_indices) < _MIN_GROUP_COUNT:
        return None
    weights = (is_quiet / np.maximum(line_counts, 1)[:, None]).astype(np.float32)
    groups = (weights[:, None] @ lines)[group_indices].reshape(len(group_indices), PHASE_COUNT, -1)
    groups /= groups.mean()
    times_s = (group_indices - group_indices.mean()) * GROUP_LINES / line_rate_hz
    return Raster(groups, times_s, offsets_hz[bins], bin_hz, line_rate_hz)


def align_edges(raster: Raster) -> Raster:
    """Return `raster` at the nearby line rate at which the edges in all of its lines coincide best."""
    # Relative to each bin's level, so that a carrier's noise does not dominate.
    gains = 1 / (raster.powers.mean(axis=(0, 1)) + np.float32(1e-12))
    harmonics = _sum_harmonics(raster.powers, raster.times_s, _EDGE_HARMONICS) * gains
    scores = _EDGE_HARMONICS @ np.square(harmonics.view(np.float32)).sum(axis=2)
    return _correct_line_rate(raster, float(RATE_CORRECTIONS_HZ[np.argmax(scores)]))


def align_gaps(raster: Raster) -> Raster:
    """Return `raster` at the nearby line rate at which its total power has the deepest gap."""
    gains = 1 / (raster.powers.mean(axis=(0, 1)) + np.float32(1e-12))
    harmonics = _sum_harmonics(raster.powers @ gains[:, None], raster.times_s, _GAP_HARMONICS)[:, :, 0]
    lines = (harmonics.T * _GAP_RESPONSE @ _create_phasors(_GAP_HARMONICS).conj()).real
    return _correct_line_rate(raster, float(RATE_CORRECTIONS_HZ[np.argmin(lines.min(axis=1))]))


def warm_up_raster(sample_rate: float, dtype: np.dtype) -> None:
    """Compile the kernels for samples of `dtype`, and plan the transform."""
    _compute_line_powers(IqSnippet(np.zeros((int(sample_rate / 1e3), 2), dtype), sample_rate, 0, 0), 16e3, 0, 1)
    groups = np.zeros((1, PHASE_COUNT, 1), np.float32)
    _shift_phases(groups, np.zeros(1), groups.copy())


def _get_frame_samples(sample_rate: float) -> int:
    return 2 * get_fast_fft_size(round(_FRAME_S * sample_rate / 2))


def _compute_line_powers(snippet: IqSnippet, line_rate_hz: float, first_bin: int, bin_count: int) -> Float32:
    """Return the power of `bin_count` bins from `first_bin`, shape (groups, GROUP_LINES, PHASE_COUNT * bin_count)."""
    frame_samples = _get_frame_samples(snippet.sample_rate)
    samples = snippet.samples
    dc_offsets = [samples[::_DC_SAMPLE_STEP, part].mean(dtype=float) for part in range(2)]
    interleaved_dc = np.tile(dc_offsets, frame_samples).astype(np.float32)
    window = np.hanning(frame_samples + 1)[:-1] * get_offset_and_scale(samples.dtype)[1]
    window[1::2] *= -1  # equivalent to fftshift: the lowest frequency is in the first bin
    interleaved_window = np.repeat(window, 2).astype(np.float32)

    group_samples = GROUP_LINES * snippet.sample_rate / line_rate_hz
    group_count = max(0, int((len(samples) - frame_samples) / group_samples))
    plan = get_fft_plan("forward", GROUP_LINES * PHASE_COUNT, frame_samples)
    values, frames = samples.reshape(-1), plan.input_buffer.view(np.float32)
    powers = np.empty((group_count, len(frames), bin_count), np.float32)
    hop_samples = group_samples / len(frames)
    for group in range(group_count):
        _load_frames(values, group * group_samples, hop_samples, interleaved_dc, interleaved_window, frames)
        _store_powers(plan.run(), first_bin, powers[group])
    return powers.reshape(group_count, GROUP_LINES, PHASE_COUNT * bin_count)


def _create_phasors(harmonics: Array) -> Complex64:
    """Return the kernel of the Fourier transform over a line, shape (harmonics, phases)."""
    phasors: Array = np.exp(-2j * np.pi / PHASE_COUNT * np.outer(harmonics, np.arange(PHASE_COUNT)))
    return phasors.astype(np.complex64)


def _sum_harmonics(powers: Float32, times_s: Float64, harmonics: Array) -> Complex64:
    """Return consecutive `harmonics` of each corrected line rate in `powers`, shape (harmonics, corrections, bins)."""
    phasors = _create_phasors(harmonics)
    parts = np.concatenate((phasors.real, phasors.imag)) @ powers
    coefficients = parts[:, : len(harmonics)] + 1j * parts[:, len(harmonics) :]
    angles = (2 * np.pi * np.outer(RATE_CORRECTIONS_HZ, times_s)).astype(np.float32)
    step_rotations = np.cos(angles) - 1j * np.sin(angles)
    rotations = np.ones_like(step_rotations)
    sums = []
    for harmonic in range(1, harmonics[-1] + 1):
        rotations *= step_rotations
        if harmonic >= harmonics[0]:
            sums.append(rotations @ coefficients[:, harmonic - harmonics[0]])
    return np.array(sums)


def _correct_line_rate(raster: Raster, correction_hz: float) -> Raster:
    powers = np.empty_like(raster.powers)
    _shift_phases(raster.powers, -correction_hz * raster.times_s % 1 * PHASE_COUNT, powers)
    return raster._replace(powers=powers, line_rate_hz=raster.line_rate_hz + correction_hz)


@jit_without_refcounts
def _load_frames(
    values: Array, first_sample: float, hop_samples: float, dc: Float32, window: Float32, out: Float32
) -> None:
    """Fill each row of `out` with a windowed frame of the interleaved `values`."""
    for row in range(len(out)):
        source = values[2 * int(first_sample + row * hop_samples + 0.5) :]
        target = out[row]
        for i in range(len(window)):
            target[i] = (np.float32(source[i]) - dc[i]) * window[i]


@jit_without_refcounts
def _store_powers(spectra: Complex64, first_bin: int, out: Float32) -> None:
    for row in range(len(out)):
        source = spectra[row, first_bin:]
        target = out[row]
        for i in range(len(target)):
            target[i] = source[i].real * source[i].real + source[i].imag * source[i].imag


@jit_without_refcounts
def _shift_phases(groups: Float32, shifts: Float64, out: Float32) -> None:
    """Advance each group circularly by its non-negative shift in phases, with linear interpolation."""
    for group in range(len(groups)):
        whole_shift = int(shifts[group])
        fraction = np.float32(shifts[group] - whole_shift)
        for phase in range(PHASE_COUNT):
            early = groups[group, (phase + whole_shift) % PHASE_COUNT]
            late = groups[group, (phase + whole_shift + 1) % PHASE_COUNT]
            target = out[group, phase]
            for i in range(len(target)):
                target[i] = early[i] + fraction * (late[i] - early[i])
