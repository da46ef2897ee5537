"""A Viterbi detector of GFSK, with a carrier loop in each survivor.

One step is one data bit, and its branches are the waveforms of that bit's symbols, so the same kernel detects uncoded
and coded packets. A state is the latest data bits, the newest lowest. The accumulated phase of the modulation is not
in the state: each survivor carries it in its carrier phasor, which works for any modulation index.
"""

from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64, Float32, Float64, jit_kernel, jit_without_refcounts
from dronewatch.rf.detectors.ble.channel_filter import SAMPLES_PER_SYMBOL, extract_baseband

# After each block of this many samples, the best survivor corrects the channel filter's timing and frequency.
_BLOCK_SAMPLES = 256
# With this gain the timing lags by 0.05 symbols at a clock error of 100 ppm, and its noise is less at any usable SNR.
_TIMING_GAIN = 0.25
_MAX_TIMING_ERROR = 0.5  # in symbols
_MEAN_SQUARED_SLOPE = 1.8  # of the phase, in radians per symbol
# The gain of the loop's frequency relative to the square of that of its phase: critical damping.
_FREQUENCY_GAIN_RATIO = 0.25
_UNREACHABLE_METRIC = -1e9

_SURVIVOR_DTYPE = np.dtype([("metric", np.float32), ("frequency", np.float32), ("phasor", np.complex64)])


class Branches(NamedTuple):
    """The waveforms of one step. A register is a state followed by one more data bit."""

    waveform_indices: Array  # for each register
    phases: Float32  # shape (waveforms, samples), for a modulation index of 1
    slopes: Float32  # the same shape: the derivative of `phases`, per symbol
    final_phases: Float32  # for each waveform, the phase at which the next one starts


def create_survivors(state_count: int, initial_state: int) -> Array:
    survivors = np.zeros(state_count, _SURVIVOR_DTYPE)
    survivors["phasor"] = 1
    survivors["metric"] = _UNREACHABLE_METRIC
    survivors["metric"][initial_state] = 0
    return survivors


@jit_kernel
def detect_bits(
    iq: Complex64,
    taps: Float32,
    stride: float,
    waveform_indices: Array,
    phases: Float32,
    slopes: Float32,
    final_phases: Float32,
    modulation_index: float,
    amplitude: float,
    max_power: float,
    loop_gain: float,
    carrier: Float64,
    survivors: Array,
    decisions: Array,
    first_step: int,
) -> Array:
    """Run the steps from `first_step` to the end of `decisions`, and return the best path's bits from step 0.

    `carrier` is the position, frequency and phase of `extract_baseband` at `first_step`. It, `survivors` and
    `decisions` are updated, so that a later call continues. A step whose mean power exceeds `max_power` contains
    interference, and its weight is reduced in proportion.
    """
    waveform_count, step_samples = phases.shape
    state_count = len(survivors)
    templates = np.empty(phases.shape, np.complex64)  # conjugated, and scaled so that a match gives 1
    rotations = np.empty(waveform_count, np.complex64)
    for waveform in range(waveform_count):
        rotations[waveform] = np.exp(1j * modulation_index * final_phases[waveform])
        for i in range(step_samples):
            templates[waveform, i] = np.exp(-1j * modulation_index * phases[waveform, i]) / (amplitude * step_samples)
    block_steps = _BLOCK_SAMPLES // step_samples
    history = np.empty((block_steps + 1, state_count), _SURVIVOR_DTYPE)
    correlations = np.empty(waveform_count, np.complex64)

    for block_start in range(first_step, len(decisions), block_steps):
        block_decisions = decisions[block_start : block_start + block_steps]
        step_count = len(block_decisions)
        baseband = extract_baseband(iq, taps, stride, carrier[0], carrier[1], carrier[2], step_count * step_samples)
        steps = baseband.reshape(step_count, step_samples)
        for state in range(state_count):
            history[0, state] = survivors[state]
        _run_steps(
            steps, templates, rotations, waveform_indices, max_power, loop_gain, correlations, history, block_decisions
        )
        for state in range(state_count):
            survivors[state] = history[step_count, state]
        best_state = _find_best_state(survivors)
        timing_error = _measure_timing_error(
            steps, templates, slopes, waveform_indices, history, block_decisions, best_state
        )
        timing_error *= modulation_index / (_MEAN_SQUARED_SLOPE * block_steps)
        timing_step = _TIMING_GAIN * min(max(timing_error, -_MAX_TIMING_ERROR), _MAX_TIMING_ERROR)
        advance = (len(baseband) - timing_step * SAMPLES_PER_SYMBOL) * stride
        frequency_error = survivors[best_state]["frequency"]
        for survivor in survivors:
            survivor["frequency"] -= frequency_error
        # The phasors already include the rotation up to the middle of the next step.
        carrier[0] += advance
        carrier[2] += carrier[1] * advance - frequency_error / 2
        carrier[1] += frequency_error / (step_samples * stride)

    bits = np.empty(len(decisions), np.uint8)
    state = _find_best_state(survivors)
    for step in range(len(decisions) - 1, -1, -1):
        bits[step] = state & 1
        state = (state + state_count * (decisions[step] >> state & 1)) >> 1
    return bits


@jit_without_refcounts
def _run_steps(
    steps: Complex64,
    templates: Complex64,
    rotations: Complex64,
    waveform_indices: Array,
    max_power: float,
    loop_gain: float,
    correlations: Complex64,
    history: Array,
    decisions: Array,
) -> None:
    """Fill `history` from its first row, and `decisions` with a bit for each state: the bit that left the state."""
    state_count = history.shape[1]
    step_samples = steps.shape[1]
    phase_gain = np.float32(loop_gain)
    frequency_gain = np.float32(_FREQUENCY_GAIN_RATIO * loop_gain * loop_gain)
    max_energy = np.float32(max_power * step_samples)
    one = np.float32(1)
    for step in range(len(steps)):
        energy = np.float32(0)
        for i in range(step_samples):
            energy += steps[step, i].real * steps[step, i].real + steps[step, i].imag * steps[step, i].imag
        weight = max_energy / max(energy, max_energy)
        for waveform in range(len(templates)):
            total = np.complex64(0)
            for i in range(step_samples):
                total += steps[step, i] * templates[waveform, i]
            correlations[waveform] = complex(total.real * weight, total.imag * weight)
        decision = 0
        for state in range(state_count):
            lower = history[step, np.uint64(state >> 1)]
            upper = history[step, np.uint64((state + state_count) >> 1)]
            lower_match = correlations[waveform_indices[state]] * lower["phasor"].conjugate()
            upper_match = correlations[waveform_indices[np.uint64(state + state_count)]] * upper["phasor"].conjugate()
            is_upper = upper["metric"] + upper_match.real > lower["metric"] + lower_match.real
            decision |= is_upper << state
            # Indexing is faster than branching on an unpredictable decision.
            register = np.uint64(state + state_count * is_upper)
            old = history[step, register >> np.uint64(1)]
            match = correlations[waveform_indices[register]] * old["phasor"].conjugate()
            phase_error = min(max(match.imag, -one), one)
            new = history[step + 1, state]
            new["metric"] = old["metric"] + match.real
            new["frequency"] = old["frequency"] + frequency_gain * phase_error
            angle = new["frequency"] + phase_gain * phase_error
            # A rational approximation of exp(j angle), whose magnitude is exactly 1.
            quarter_square = np.float32(0.25) * angle * angle
            scale = one / (one + quarter_square)
            correction = np.complex64(complex((one - quarter_square) * scale, angle * scale))
            new["phasor"] = old["phasor"] * rotations[waveform_indices[register]] * correction
        decisions[step] = decision


@jit_without_refcounts
def _find_best_state(survivors: Array) -> int:
    best_state = 0
    for state in range(len(survivors)):
        if survivors[state]["metric"] > survivors[best_state]["metric"]:
            best_state = state
    return best_state


@jit_without_refcounts
def _measure_timing_error(
    steps: Complex64,
    templates: Complex64,
    slopes: Float32,
    waveform_indices: Array,
    history: Array,
    decisions: Array,
    state: int,
) -> float:
    """Return the correlation of the phase error with the phase's slope on the path to `state`: positive if late."""
    total = 0.0
    for step in range(len(steps) - 1, -1, -1):
        register = state + history.shape[1] * (decisions[step] >> state & 1)
        waveform = waveform_indices[register]
        state = register >> 1
        reference = history[step, state]["phasor"].conjugate()
        for i in range(steps.shape[1]):
            total += (steps[step, i] * templates[waveform, i] * reference).imag * slopes[waveform, i]
    return total
