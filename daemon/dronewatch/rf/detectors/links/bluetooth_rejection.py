"""Distinguish Bluetooth from a control link.

Bluetooth transmits on a time grid, and some subset of any such grid fits almost any repetition interval.
"""

import numpy as np

from dronewatch.dsp.arrays import Records, jit_kernel, jit_without_refcounts

SLOT_S = 625e-6
_BAND_HZ = (2.4e9, 2.484e9)
_MAX_PACKET_DURATION_S = 3e-3
_BLE_CHANNEL_SPACING_HZ = 2e6
_BLE_INTERVAL_UNIT_S = 1.25e-3  # every connection interval is a multiple of this
_MAX_CLOCK_ERROR = 1e-4
_MAX_TIMING_ERROR_S = 30e-6
# Half of the highest sample rate. A smaller frequency is an offset from an unknown tuning.
_MAX_OFFSET_HZ = 125e6
# Bursts are on Bluetooth's slots if the mean cosine of their gaps, as phases of a slot, exceeds this.
_MIN_SLOT_COHERENCE = 0.5
# A repetition interval is a whole number of slots if it is within this fraction of a slot of one.
_SLOT_MULTIPLE_TOLERANCE = 0.02
_CHANNEL_TOLERANCE = 0.12  # as a fraction of the channel spacing
_MIN_CHANNEL_COUNT = 3  # fewer channels do not show a grid
# The fraction of a train that must fit a pattern. The train may include a few bursts of other traffic.
_MIN_INLIER_FRACTION = 0.9
# A train is suspect if its fraction with trailing packets exceeds its fraction of the similar bursts, less this.
_TRAILING_FRACTION_MARGIN = 0.35
# This many of the newest bursts are enough to show their phases within _BLE_INTERVAL_UNIT_S.
_PHASE_TEST_BURST_COUNT = 16
# A slow connection's interval spans at least this many of the link's intervals, and occurs at least this often.
_MIN_CONNECTION_SLOTS = 8
_MIN_CONNECTION_REPEATS = 3
# Two phases of the connection interval, one for each device, hold at least this fraction of the bursts.
_MIN_CONNECTION_PHASE_FRACTION = 0.75


@jit_kernel
def has_bluetooth_timing(members: Records) -> bool:
    """Return whether bursts have Bluetooth's band (or an unknown one), its packet durations and its slots."""
    first = members[0]
    is_in_band = _BAND_HZ[0] < first["center_hz"] < _BAND_HZ[1] or abs(first["center_hz"]) < _MAX_OFFSET_HZ
    cosine_sum = 0.0
    gap_count = 0
    # With a lag of 1 alone, consecutive packets at an interval near a multiple of the slot would also be coherent.
    for lag in range(1, 3):
        for i in range(lag, len(members)):
            cosine_sum += np.cos(2 * np.pi * (members[i]["start_s"] - members[i - lag]["start_s"]) / SLOT_S)
            gap_count += 1
    is_on_slots = cosine_sum > _MIN_SLOT_COHERENCE * gap_count
    return bool(is_in_band and first["duration_s"] < _MAX_PACKET_DURATION_S and is_on_slots)


@jit_kernel
def is_bluetooth_subset(members: Records, interval_s: float, channel_count: int, member_fraction: float) -> bool:
    """Return whether a train, which is `member_fraction` of the similar bursts, is better explained by Bluetooth.

    The later packets of a Bluetooth LE connection event are off the slots, but on the channel grid. The smaller
    `member_fraction` is, the fewer members need trailing packets to make the train suspect.
    """
    is_off_slots = abs(interval_s / SLOT_S - np.rint(interval_s / SLOT_S)) > _SLOT_MULTIPLE_TOLERANCE
    if is_off_slots and has_bluetooth_timing(members):
        return True
    if channel_count < _MIN_CHANNEL_COUNT or not is_on_ble_channels(members):
        return False
    with_trailing_count = 0
    for member in members:
        with_trailing_count += member["trailing_count"] > 0
    if with_trailing_count / len(members) > member_fraction - _TRAILING_FRACTION_MARGIN:
        return True
    return bool(is_off_slots and _has_two_phases(members[-_PHASE_TEST_BURST_COUNT:]))


@jit_without_refcounts
def is_on_ble_channels(members: Records) -> bool:
    """Return whether nearly all bursts are short and on one grid with Bluetooth LE's channel spacing."""
    for reference in members[:2]:  # either may be an outlier
        inlier_count = 0
        for member in members:
            channel = (member["center_hz"] - reference["center_hz"]) / _BLE_CHANNEL_SPACING_HZ
            is_on_grid = abs(channel - np.rint(channel)) <= _CHANNEL_TOLERANCE
            inlier_count += is_on_grid and member["duration_s"] <= _MAX_PACKET_DURATION_S
        if inlier_count >= _MIN_INLIER_FRACTION * len(members):
            return True
    return False


@jit_kernel
def _has_two_phases(members: Records) -> bool:
    """Return whether, at some clock error, nearly all bursts start at one of two phases of _BLE_INTERVAL_UNIT_S."""
    span_s = members[-1]["start_s"] - members[0]["start_s"]
    max_drift = int(_MAX_CLOCK_ERROR * span_s / _MAX_TIMING_ERROR_S)  # over the span, in timing errors
    is_unassigned = np.empty(len(members), np.bool_)
    for drift in range(-max_drift, max_drift + 1):
        period_s = _BLE_INTERVAL_UNIT_S * (1 + drift * _MAX_TIMING_ERROR_S / span_s)
        is_unassigned[:] = True
        for _ in range(2):
            best_index = 0
            best_count = 0
            for i in range(len(members)):
                in_phase_count = 0
                for j in range(len(members)):
                    in_phase_count += is_unassigned[j] and _is_in_phase(members, i, j, period_s)
                if in_phase_count > best_count:
                    best_index = i
                    best_count = in_phase_count
            for j in range(len(members)):
                is_unassigned[j] &= not _is_in_phase(members, best_index, j, period_s)
        if len(members) - is_unassigned.sum() >= _MIN_INLIER_FRACTION * len(members):
            return True
    return False


@jit_without_refcounts
def _is_in_phase(members: Records, i: int, j: int, period_s: float) -> bool:
    gap_s = members[j]["start_s"] - members[i]["start_s"]
    return bool(abs(gap_s - np.rint(gap_s / period_s) * period_s) < 2 * _MAX_TIMING_ERROR_S)


def is_slow_connection(members: Records, interval_s: float, cycle_intervals: int) -> bool:
    """Return whether a train repeats at a valid Bluetooth LE connection interval that no hop cycle explains."""
    first = members[0]
    if not (_BAND_HZ[0] < first["center_hz"] < _BAND_HZ[1] and first["duration_s"] < _MAX_PACKET_DURATION_S):
        return False
    starts_s = members["start_s"] - first["start_s"]
    gaps_s = np.concatenate([starts_s[lag:] - starts_s[:-lag] for lag in (1, 2)])
    gap_units = np.rint(gaps_s / _BLE_INTERVAL_UNIT_S)
    is_valid = np.abs(gaps_s - gap_units * _BLE_INTERVAL_UNIT_S) < 2 * _MAX_TIMING_ERROR_S + _MAX_CLOCK_ERROR * gaps_s
    for unit_count, repeat_count in zip(*np.unique(gap_units[is_valid], return_counts=True), strict=True):
        slot_count = round(unit_count * _BLE_INTERVAL_UNIT_S / interval_s)
        if repeat_count < _MIN_CONNECTION_REPEATS or slot_count < _MIN_CONNECTION_SLOTS:
            continue
        if cycle_intervals > 2 and (slot_count % cycle_intervals == 0 or cycle_intervals % slot_count == 0):
            continue
        phase_counts = np.bincount(np.rint(starts_s / interval_s).astype(int) % slot_count)
        if np.sort(phase_counts)[-2:].sum() >= _MIN_CONNECTION_PHASE_FRACTION * len(members):
            return True
    return False
