"""The search for a steady grid in a template's peaks, and the evidence for that grid in later blocks."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Float32, Float64
from dronewatch.rf.detectors.weak_fsk.kernels import find_box_peaks, find_local_maxima, fold_times, stack_patches
from dronewatch.rf.detectors.weak_fsk.templates import HopTemplate

MAX_TRACK_BLOCKS = 8
_MAX_BOX_PEAKS = 8192  # in a block, before the local maxima are selected; noise has a few hundred
_MIN_CANDIDATE_PEAKS = 3
# A searched grid is a candidate if its evidence is at most this many nats below that which the search explains. A false
# candidate costs one more block of tests, and delays no search.
_CANDIDATE_MARGIN = 1.0
_PHASE_BINS_PER_TOLERANCE = 3
# A peak's weight rises with its height from the threshold. The limit prevents a few strong bursts from dominating.
_MIN_WEIGHT = 0.4
_MAX_WEIGHT = 2.0
# A peak that is further from a mode's channel grid, as a fraction of the spacing, has no weight.
_MAX_CHANNEL_ERROR = 0.22
_EXPONENTS = np.array([0.25, 0.5, 0.75, 1.0, 1.4, 2.0, 3.0])
# A search covers this many blocks, and a candidate ends when as many have less evidence than this, in nats.
_RECENT_BLOCK_COUNT = 3
_MIN_RECENT_EVIDENCE = 0.5
# The fit of a grid expects the period this many standard deviations inside its range, and peaks likewise inside
# their tolerance.
_PRIOR_DEVIATIONS = 3
_FIT_RADII = (2.0, 1.3)  # in tolerances, for each iteration; the first recovers a grid that has drifted
# A hit above this multiple of the median height is another transmitter's, and would dominate the stack.
_MAX_HEIGHT_RATIO = 1.8


class CellBlock(NamedTuple):
    cells: Float32
    integral: Float32  # from `integrate_excess`
    segment_index: int  # distinguishes capture segments
    first_row: int  # in its capture segment
    lowest_bin_hz: float


class Peaks(NamedTuple):
    rows: Float64  # the first row of each box, in the capture segment
    bins: Float64  # the first bin
    centers_hz: Float64
    heights: Float64  # in standard deviations of noise
    weights: Float64


class SlotGrid(NamedTuple):
    """Slot k is at row `origin + k * period`."""

    origin: float
    period: float

    def get_errors(self, rows: Array) -> Float64:
        """Return the signed distance from each of `rows` to its nearest slot."""
        errors: Float64 = (rows - self.origin + self.period / 2) % self.period - self.period / 2
        return errors

    def get_slot_indices(self, rows: Array) -> Array:
        indices: Array = np.rint((rows - self.origin) / self.period).astype(np.int64)
        return indices


class BlockHits(NamedTuple):
    """One block's peaks, and those of them that are on a track's grid: the hits."""

    segment_index: int  # slot indices are comparable only within a segment
    errors: Float64  # of the peaks from the grid, in rows
    hits: Peaks
    off_channel_count: float  # of the hits that are omitted because of the mode's channel grid, less those of chance
    slot_indices: Array
    log_bounds: Float64  # from `compute_log_bounds`, less the logarithm of the number of grids that were tried
    stack: Float32  # from `stack_patches`


def find_peaks(block: CellBlock, template: HopTemplate, counts: Counter[str]) -> Peaks:
    """Return the local maxima of the template's box filter that exceed its threshold."""
    shape = (template.box_rows, template.box_bins)
    threshold = template.threshold * template.noise_deviation
    peaks = np.empty((_MAX_BOX_PEAKS, 3))
    peaks = peaks[: find_box_peaks(block.integral, shape, template.delay_rows, template.row_step, threshold, peaks)]
    if len(peaks) == _MAX_BOX_PEAKS:
        counts["weak_fsk_blocks_with_too_many_peaks"] += 1
    peaks = peaks[find_local_maxima(peaks, template.box_rows + template.delay_rows, template.box_bins)]
    heights = peaks[:, 2] / template.noise_deviation
    weights = np.minimum(heights - template.threshold + _MIN_WEIGHT, _MAX_WEIGHT)
    centers_hz = block.lowest_bin_hz + (peaks[:, 1] + (template.box_bins - 1) / 2) * template.bin_hz
    if channel_grid := template.variant.mode.channel_grid:
        channels = (centers_hz - channel_grid[0]) / channel_grid[1]
        weights *= np.abs(channels - np.rint(channels)) <= _MAX_CHANNEL_ERROR
    return Peaks(block.first_row + peaks[:, 0], peaks[:, 1], centers_hz, heights, weights)


def _concatenate_peaks(groups: Iterable[Peaks]) -> Peaks:
    return Peaks(*(np.concatenate(arrays) for arrays in zip(*groups, strict=True)))


def compute_log_bounds(weights: Float64, is_hit: Array, hit_probability: float) -> Float64:
    """Return the Chernoff bounds, as -log(p) for each of _EXPONENTS, on the sum of the `weights` of the hits.

    They hold if each peak is a hit with `hit_probability`, whatever the number and the heights of the peaks, so they
    do not depend on the noise level. The bounds of several blocks add.
    """
    cumulants = np.log1p(hit_probability * np.expm1(_EXPONENTS[:, None] * weights)).sum(axis=1)
    bounds: Float64 = _EXPONENTS * weights[is_hit].sum() - cumulants
    return bounds


def compute_evidence(blocks: Sequence[BlockHits]) -> float:
    """Return x such that peaks that are independent of the grids fit `blocks` as well with a probability of exp(-x)."""
    return float(np.sum([block.log_bounds for block in blocks], axis=0).max()) if blocks else 0.0


class HopTrack:
    """A candidate link of one mode at one tuning. The blocks in which it is found are not part of its evidence."""

    def __init__(self, template: HopTemplate) -> None:
        self.template = template
        self.grid: SlotGrid | None = None  # None without a candidate
        self.blocks: deque[BlockHits] = deque(maxlen=MAX_TRACK_BLOCKS)
        self._segment_index = -1
        self._segment_peaks: deque[Peaks] = deque(maxlen=MAX_TRACK_BLOCKS)  # of the segment's latest blocks

    def clear_candidate(self) -> None:
        self.grid = None
        self.blocks.clear()
        self._segment_peaks.clear()

    def add_block(self, block: CellBlock, peaks: Peaks) -> None:
        """Test the candidate on `peaks`, or search them and those of the previous blocks for a new one."""
        is_new_segment = block.segment_index != self._segment_index
        self._segment_index = block.segment_index
        if is_new_segment:
            self._segment_peaks.clear()
        self._segment_peaks.append(peaks)
        if self.grid is not None:
            # The phase is lost in a retuning, so the grid is then searched again.
            grid, log_hypothesis_count = self._search_grid(peaks) if is_new_segment else (self.grid, 0.0)
            self.grid = self._fit_grid(grid, _concatenate_peaks(self._segment_peaks))
            self.blocks.append(self._test_grid(block, peaks, grid, self.grid, log_hypothesis_count))
            if compute_evidence(list(self.blocks)[-_RECENT_BLOCK_COUNT:]) >= _MIN_RECENT_EVIDENCE:
                return
            self.grid = None
            self.blocks.clear()
        recent_peaks = _concatenate_peaks(list(self._segment_peaks)[-_RECENT_BLOCK_COUNT:])
        if len(recent_peaks.rows) >= _MIN_CANDIDATE_PEAKS:
            grid, log_hypothesis_count = self._search_grid(recent_peaks)
            tolerance_rows = self.template.tolerance_rows
            is_hit = np.abs(grid.get_errors(recent_peaks.rows)) <= tolerance_rows
            evidence = compute_log_bounds(recent_peaks.weights, is_hit, 2 * tolerance_rows / grid.period).max()
            if evidence > log_hypothesis_count - _CANDIDATE_MARGIN:
                self.grid = self._fit_grid(grid, recent_peaks)

    def _test_grid(
        self, block: CellBlock, peaks: Peaks, grid: SlotGrid, fitted_grid: SlotGrid, log_hypothesis_count: float
    ) -> BlockHits:
        """Return the hits of `grid`. `fitted_grid` depends on `peaks`, so it is used only to align them."""
        template = self.template
        errors = grid.get_errors(peaks.rows)
        is_hit = np.abs(errors) <= template.tolerance_rows
        is_on_channel = peaks.weights > 0
        hits = Peaks(*(values[is_hit & is_on_channel] for values in peaks))
        # Counted on the rows that were tested, because a period can be a whole number of steps.
        tested_rows = block.first_row + np.arange(0, len(block.cells), template.row_step)
        hit_probability = float(np.mean(np.abs(grid.get_errors(tested_rows)) <= template.tolerance_rows))
        log_bounds = compute_log_bounds(peaks.weights, is_hit, hit_probability) - log_hypothesis_count
        stack = self._stack_hits(block, hits, fitted_grid)
        off_channel_count = float((is_hit[~is_on_channel] - hit_probability).sum()) / (1 - hit_probability)
        slot_indices = grid.get_slot_indices(hits.rows)
        return BlockHits(
            block.segment_index, errors[is_on_channel], hits, off_channel_count, slot_indices, log_bounds, stack
        )

    def _search_grid(self, peaks: Peaks) -> tuple[SlotGrid, float]:
        """Return the grid that fits `peaks` best, and the logarithm of the number of grids that were tried."""
        tolerance_rows = self.template.tolerance_rows
        min_period, max_period = self.template.period_range
        first_row, last_row = peaks.rows[[0, -1]].tolist() if len(peaks.rows) else (0.0, 0.0)
        # At the first and the last peak, the grids of adjacent periods differ by at most the tolerance.
        period_count = math.ceil((max_period / min_period - 1) * (last_row - first_row) / 2 / tolerance_rows) | 1
        periods = min_period + (max_period - min_period) * (np.arange(period_count) + 0.5) / period_count
        phase_count = round(_PHASE_BINS_PER_TOLERANCE * min_period / tolerance_rows)
        middle_row = (first_row + last_row) / 2
        period, phase = fold_times(
            peaks.rows - middle_row, peaks.weights, periods, phase_count, _PHASE_BINS_PER_TOLERANCE + 1
        )
        return SlotGrid(middle_row + phase * period, period), math.log(period_count * phase_count)

    def _fit_grid(self, grid: SlotGrid, peaks: Peaks) -> SlotGrid:
        """Return `grid` refined by least squares on the `peaks` near it. Few peaks give a period near the nominal."""
        min_period, max_period = self.template.period_range
        tolerance_rows = self.template.tolerance_rows
        prior_weight = (_PRIOR_DEVIATIONS * tolerance_rows / (max_period - min_period)) ** 2
        for radius in _FIT_RADII:
            weights = peaks.weights * (np.abs(grid.get_errors(peaks.rows)) <= radius * tolerance_rows)
            total_weight = weights.sum()
            if not total_weight:
                break
            indices = grid.get_slot_indices(peaks.rows)
            mean_index, mean_row = weights @ indices / total_weight, weights @ peaks.rows / total_weight
            offsets = indices - mean_index
            covariance = (weights * offsets) @ (peaks.rows - mean_row) + prior_weight * (min_period + max_period) / 2
            period = min(max(float(covariance / (weights @ offsets**2 + prior_weight)), min_period), max_period)
            grid = SlotGrid(float(mean_row - mean_index * period), period)
        return grid

    def _stack_hits(self, block: CellBlock, hits: Peaks, grid: SlotGrid) -> Float32:
        """Return the sum of the patches around the hits, aligned to their slots in time and to their own frequency."""
        template = self.template
        margin_rows, margin_bins = template.patch_margins
        stack = np.zeros((2, template.box_rows + 2 * margin_rows, template.box_bins + 2 * margin_bins), np.float32)
        if len(hits.rows):
            is_typical = hits.heights <= _MAX_HEIGHT_RATIO * np.sort(hits.heights)[(len(hits.rows) - 1) // 2]
            slot_rows = np.rint(hits.rows - grid.get_errors(hits.rows))[is_typical].astype(np.int64)
            first_bins = hits.bins[is_typical].astype(np.int64) - margin_bins
            stack_patches(block.cells, slot_rows - block.first_row - margin_rows, first_bins, stack)
        return stack
