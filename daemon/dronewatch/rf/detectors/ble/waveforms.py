"""The receiver's model of each physical layer: the phase of its sync word, and the branches of its trellis."""

from functools import cache
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Float32, Float64
from dronewatch.protocols import ble_phy
from dronewatch.protocols.ble_phy import Phy
from dronewatch.rf.detectors.ble.channel_filter import SAMPLES_PER_SYMBOL
from dronewatch.rf.detectors.ble.trellis import Branches, create_survivors

# The Gaussian filter rounds each corner of the phase by this fraction of the change in slope: the mean of the positive
# part of its impulse response, in symbols. Half a symbol from the corner, the rounding is negligible.
_CORNER_ROUNDING = np.sqrt(np.log(2)) / (2 * np.pi * ble_phy.BANDWIDTH_TIME_PRODUCT) / np.sqrt(2 * np.pi)
# Two bits let competing paths of 1M diverge before they are compared. Coded needs the encoder's three bits, and one
# more for the symbol before the step.
_STATE_BITS: dict[Phy, int] = {"1M": 2, "Coded S=8": 4, "Coded S=2": 4}


class PhyModel(NamedTuple):
    sync_phases: Float32  # at each baseband sample of the sync word, for a modulation index of 1
    sync_solver: Float64  # see `fit_sequence`
    sync_final_phase: float  # at which the PDU starts
    branches: Branches
    initial_survivors: Array


def _compute_trajectory(symbols: Array) -> tuple[Float64, Float64, float]:
    """Return the phase and its slope at the start and the middle of each symbol after the first, and the final phase.

    They are for a modulation index of 1, and relative to the end of the first symbol without the Gaussian filter.
    """
    levels = np.pi * (2.0 * symbols - 1)
    previous, current = levels[:-1], levels[1:]
    start_phases = np.cumsum(current) - current
    phases = np.column_stack((start_phases + _CORNER_ROUNDING * (current - previous), start_phases + current / 2))
    slopes = np.column_stack(((previous + current) / 2, current))
    return phases.ravel(), slopes.ravel(), float(current.sum())


def _compute_sync_trajectory(phy: Phy) -> tuple[Float64, Float64, float]:
    return _compute_trajectory(np.r_[0.5, ble_phy.encode_sync_word(phy)])  # 0.5 is the unmodulated carrier


@cache
def get_search_weights(phy: Phy, symbol_count: int) -> Float32:
    """Return the weights of `correlate_differentially` for the first `symbol_count` symbols of the sync word."""
    phases = _compute_sync_trajectory(phy)[0][: SAMPLES_PER_SYMBOL * symbol_count] * ble_phy.NOMINAL_MODULATION_INDEX
    changes = phases[SAMPLES_PER_SYMBOL:] - phases[:-SAMPLES_PER_SYMBOL]
    # A constant would correlate with any narrow signal, and the cosines would bias the estimate of the carrier.
    basis = np.column_stack((np.ones(len(changes)), np.cos(changes)))
    weights = np.sin(changes) - basis @ np.linalg.pinv(basis) @ np.sin(changes)
    return np.pad(weights / np.linalg.norm(weights), (0, -len(weights) % 4)).astype(np.float32)


@cache
def get_phy_model(phy: Phy) -> PhyModel:
    phases, slopes, final_phase = _compute_sync_trajectory(phy)
    columns = (np.ones(len(phases)), np.arange(len(phases)), phases, ble_phy.NOMINAL_MODULATION_INDEX * slopes)
    solver = np.ascontiguousarray(np.linalg.pinv(np.column_stack(columns)))
    # The Coded sync word ends by resetting the encoder.
    older_bit, newest_bit = ble_phy.encode_sync_word(phy)[-2:].tolist() if phy == "1M" else (0, 0)
    survivors = create_survivors(1 << _STATE_BITS[phy], 2 * older_bit + newest_bit)
    return PhyModel(phases.astype(np.float32), solver, final_phase, _create_branches(phy), survivors)


def _create_branches(phy: Phy) -> Branches:
    register_bits = _STATE_BITS[phy] + 1
    registers = np.arange(1 << register_bits)[:, None] >> np.arange(register_bits)[::-1] & 1
    symbol_count = ble_phy.SYMBOLS_PER_BIT[phy] + 1
    sequences = np.array([ble_phy.encode_bits(bits, phy)[-symbol_count:] for bits in registers.astype(np.uint8)])
    distinct_sequences, waveform_indices = np.unique(sequences, axis=0, return_inverse=True)
    trajectories = zip(*map(_compute_trajectory, distinct_sequences), strict=True)
    return Branches(waveform_indices.ravel().astype(np.uint8), *(np.array(part, np.float32) for part in trajectories))
