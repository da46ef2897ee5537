"""Selection of the windows of the stream that the matched filter's budget is spent on.

A burst at -11 dB is not visible, but it raises the energy of its channel by four standard deviations. A window
without any such excess is not filtered.
"""

import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dronewatch.rf.detectors.droneid.stream_kernels import STEP_ROWS, compute_window_scores
from dronewatch.rf.detectors.droneid.stream_search import WINDOW_FRAMES, SearchBand, Window
from dronewatch.rf.epoch import IqEpoch
from dronewatch.rf.segmentation.tiles import compute_tile_means

# The extent of a burst around the middle of its chirp. The lead is between those of eight and of nine symbols.
_LEAD_S = 220e-6
_TRAIL_S = 390e-6
# Scores are in standard deviations. One window of noise in four exceeds the first, and none the second.
_MIN_SCORE = 1.5
# All windows above this score have equal priority, so that a stronger signal cannot always displace a burst.
_PROBABLE_SCORE = 5.0


class Schedule(NamedTuple):
    windows: list[Window]
    skipped_count: int  # of the windows above _PROBABLE_SCORE


def select_windows(epoch: IqEpoch, bands: Sequence[SearchBand], max_count: int, rng: random.Random) -> Schedule:
    """Return at most `max_count` windows of the epoch, those with the most excess energy. `rng` breaks ties."""
    geometry = epoch.geometry
    starts = range(epoch.channeliser.start, epoch.channeliser.stop, WINDOW_FRAMES * geometry.bin_count)
    if epoch.noise_floor is None or not starts or not len(epoch.power):
        return Schedule([], 0)
    step_rate = geometry.sample_rate / (STEP_ROWS * geometry.row_samples)
    scores = compute_window_scores(
        compute_tile_means(epoch.power, np.reciprocal(epoch.noise_floor.bin_powers)),
        np.array([band.tile_range for band in bands], np.int64),
        np.array([(start - epoch.origin_sample) // geometry.row_samples for start in starts], np.int64),
        round(_LEAD_S * step_rate),
        round(_TRAIL_S * step_rate),
    )
    ranked = sorted(
        (
            (score if score < _PROBABLE_SCORE else _PROBABLE_SCORE + rng.random(), Window(band, start))
            for band, band_scores in zip(bands, scores.tolist(), strict=True)
            for start, score in zip(starts, band_scores, strict=True)
            if score > _MIN_SCORE
        ),
        reverse=True,
    )
    skipped_count = sum(priority >= _PROBABLE_SCORE for priority, _ in ranked[max_count:])
    return Schedule([window for _, window in ranked[:max_count]], skipped_count)
