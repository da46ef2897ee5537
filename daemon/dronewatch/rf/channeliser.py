"""An overlap-save channeliser: one forward FFT of the samples, from which every detector extracts its channels.

A block of `CELL_BINS` spectrogram frames (about 0.2 ms) has a tapered guard of one frame at each end, and yields the
frames between them. Blocks are transformed on first use, so an epoch that nobody reads costs nothing.
"""

import math
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64, Float32
from dronewatch.dsp.fft import get_fft_plan
from dronewatch.dsp.sample_formats import get_offset_and_scale
from dronewatch.dsp.stft import StftGeometry
from dronewatch.rf.channeliser_kernels import CELL_BINS, gather_bins, load_blocks, store_blocks, weight_bursts
from dronewatch.rf.sample_history import SampleHistory
from dronewatch.rf.segmentation.noise_floor import NoiseFloor

_HOP_FRAMES = CELL_BINS - 2
_RETAINED_EPOCH_COUNT = 4  # including the current one: enough to look back by the longest packet interval of a hop
# A batch of blocks stays in the CPU cache. Its rows are limited so that a short extraction transforms few in vain.
_BATCH_SAMPLES = 1 << 14
_MAX_BATCH_ROWS = 8
# The filter falls to zero over this many bins outside the channel, which confines its response to about the guard.
_TRANSITION_BINS = 12
_GROUP_SAMPLES = 16  # the samples that share one weight, times the oversampling ratio to the nearest whole number
_FFTW_RADICES = (2, 3, 5, 7, 11, 13)


class Channel(NamedTuple):
    """A band and an output rate that the channeliser can produce. Create it with `plan_channel`."""

    offset_hz: float  # from the tuning: the exact frequency that is moved to 0 Hz
    width_hz: float  # of the flat part of the filter
    sample_rate: float  # exact
    center_bin: int
    fft_size: int


class Baseband(NamedTuple):
    """Continuous samples of one channel, in which noise has a power of 1."""

    samples: Complex64
    sample_rate: float
    start: int  # the index, in the segment, of the input sample that is simultaneous with `samples[0]`
    weights: Float32  # already applied, one for each `group_samples` samples: 1, or the reciprocal of a burst's power
    group_samples: int


def is_fast_fft_size(size: int) -> bool:
    """Return whether FFTW has a specialised routine for every prime factor of `size`, which must be positive."""
    for radix in _FFTW_RADICES:
        while size % radix == 0:
            size //= radix
    return size == 1


def plan_channel(geometry: StftGeometry, *, offset_hz: float, width_hz: float, min_sample_rate: float = 0.0) -> Channel:
    """Return the channel nearest to `offset_hz`, at the lowest fast rate that has room for `width_hz`.

    Rates are multiples of `geometry.bin_hz`, and may exceed the input's. What lies outside the passband reads as zero.
    """
    if not abs(offset_hz) <= geometry.sample_rate / 2 or not width_hz > 0:
        raise ValueError(f"no channel of width_hz={width_hz} at offset_hz={offset_hz} at {geometry.sample_rate} S/s")
    frame_samples = math.ceil(max(min_sample_rate, width_hz) / geometry.bin_hz - 1e-9)
    while not is_fast_fft_size(frame_samples):
        frame_samples += 1
    block_bin_hz = geometry.bin_hz / CELL_BINS
    center_bin = round(offset_hz / block_bin_hz)
    sample_rate = frame_samples * geometry.bin_hz
    return Channel(center_bin * block_bin_hz, width_hz, sample_rate, center_bin, frame_samples * CELL_BINS)


class _EpochBlocks:
    """The blocks that end in one epoch. Block b starts at sample b * hop of the segment."""

    def __init__(self, frame_samples: int, history: SampleHistory, first_block: int) -> None:
        self._size = frame_samples * CELL_BINS
        self._hop = frame_samples * _HOP_FRAMES
        self.first_block = first_block
        self.stop_block = max(first_block, (history.stop - self._size) // self._hop + 1)
        # Only the first two blocks can start in the previous epoch, so the rest is a view of this one.
        self._batch_rows = max(2, _get_batch_rows(self._size))
        start = first_block * self._hop
        self._first_batch = history.get_samples(start, start + (self._batch_rows - 1) * self._hop + self._size)
        self._later_batches = history.get_samples(start + self._batch_rows * self._hop, history.stop)
        self._lock = threading.Lock()
        self._spectra = np.empty((0, 0), np.float32)
        self._transformed_batches: set[int] = set()

    def get_spectra(self, first_block: int, stop_block: int) -> Float32:
        """Return the interleaved spectra of some blocks, lowest frequency first, between two cells of zeros."""
        first_row, stop_row = first_block - self.first_block, stop_block - self.first_block
        with self._lock:
            if not self._transformed_batches:
                shape = (self.stop_block - self.first_block, 2 * (self._size + 2 * CELL_BINS))
                self._spectra = np.empty(shape, np.float32)
                self._spectra[:, : 2 * CELL_BINS] = self._spectra[:, -2 * CELL_BINS :] = 0
            for batch in range(first_row // self._batch_rows, (stop_row - 1) // self._batch_rows + 1):
                if batch not in self._transformed_batches:
                    self._transform_batch(batch)
                    self._transformed_batches.add(batch)
        return self._spectra[first_row:stop_row]

    def _transform_batch(self, batch: int) -> None:
        rows = self._spectra[batch * self._batch_rows : (batch + 1) * self._batch_rows, 2 * CELL_BINS : -2 * CELL_BINS]
        samples = self._later_batches[(batch - 1) * self._batch_rows * self._hop :] if batch else self._first_batch
        values = samples[: (len(rows) - 1) * self._hop + self._size].reshape(-1)
        plan = get_fft_plan("forward", self._batch_rows, self._size)
        window = _create_block_window(self._size)
        load_blocks(values, *get_offset_and_scale(values.dtype), self._hop, window, plan.input_buffer.view(np.float32))
        rows[:] = plan.run().view(np.float32)[: len(rows)]


class Channeliser:
    """The channels of one epoch and of the three before it. Any thread may use it, also after the epoch has ended.

    Its ranges are indices of input samples in the segment. From `start` to `stop` are the samples that are new in
    this epoch, which lag `history` by at most one block. Those from `history_start` can be extracted too.
    """

    def __init__(
        self,
        geometry: StftGeometry,
        history: SampleHistory,
        noise_floor: NoiseFloor | None,
        previous: "Channeliser | None" = None,
    ) -> None:
        """`previous` is the channeliser of the same segment's previous epoch."""
        self.geometry = geometry
        self._noise_floor = noise_floor
        self._hop = geometry.bin_count * _HOP_FRAMES
        earlier: Sequence[_EpochBlocks] = previous._epochs[1 - _RETAINED_EPOCH_COUNT :] if previous else ()
        blocks = _EpochBlocks(geometry.bin_count, history, earlier[-1].stop_block if earlier else 0)
        self._epochs: Sequence[_EpochBlocks] = (*earlier, blocks)
        self._whitening_gains: Float32 | None = None
        self.history_start = self._epochs[0].first_block * self._hop + geometry.bin_count
        self.start = blocks.first_block * self._hop + geometry.bin_count
        self.stop = blocks.stop_block * self._hop + geometry.bin_count

    def extract_channel(
        self,
        channel: Channel,
        start: int | None = None,
        stop: int | None = None,
        *,
        is_whitened: bool = True,
        is_excised: bool = True,
        is_weighted: bool = True,
    ) -> Baseband:
        """Return the whole blocks of `channel` that cover `start` to `stop`, where available; by default the epoch.

        The samples of consecutive epochs are continuous in time and phase.
        `is_whitened` divides each bin by the noise floor, which includes spurs and continuous wide signals, and not by
        its reference power. `is_excised` attenuates a signal that fills under half of the channel to the level of the
        rest. `is_weighted` divides the samples by their power while it is well above the noise's, which is the
        optimal weight for a matched filter.
        """
        guard = self.geometry.bin_count
        first_block = (max(self.start if start is None else start, self.history_start) - guard) // self._hop
        stop_block = -((guard - min(self.stop if stop is None else stop, self.stop)) // self._hop)
        block_samples = channel.fft_size // CELL_BINS * _HOP_FRAMES
        blocks = np.empty((max(0, stop_block - first_block), 2 * block_samples), np.float32)
        first_bin, gains = self._compute_gains(channel, is_whitened=is_whitened)
        # The gathered bins start at bin 0 of the inverse transform, and the mixer moves the centre there instead.
        center_index = guard * CELL_BINS // 2 + channel.center_bin - first_bin
        mixer = _create_mixer(channel.fft_size, center_index, channel.width_hz / channel.sample_rate)
        phase_step = -2 * math.pi * (channel.center_bin * _HOP_FRAMES % CELL_BINS) / CELL_BINS
        batch_rows = _get_batch_rows(channel.fft_size)
        plan = get_fft_plan("inverse", batch_rows, channel.fft_size)
        fft_input, fft_output = plan.input_buffer.view(np.float32), plan.output_buffer.view(np.float32)
        for epoch in self._epochs:
            low, high = max(first_block, epoch.first_block), min(stop_block, epoch.stop_block)
            if low >= high:
                continue
            spectra = epoch.get_spectra(low, high)
            out = blocks[low - first_block : high - first_block]
            for row in range(0, high - low, batch_rows):
                gather_bins(spectra[row : row + batch_rows], first_bin + CELL_BINS, gains, is_excised, fft_input)
                plan.run()
                phase = phase_step * ((low + row) % CELL_BINS)
                store_blocks(fft_output, mixer, phase, phase_step, out[row : row + batch_rows])

        values = blocks.reshape(-1)
        group_samples = _GROUP_SAMPLES * round(channel.sample_rate / channel.width_hz)
        weights = np.ones(math.ceil(len(values) / (2 * group_samples)), np.float32)
        if is_weighted:
            weight_bursts(values, group_samples, weights)
        first_sample = first_block * self._hop + guard
        return Baseband(values.view(np.complex64), channel.sample_rate, first_sample, weights, group_samples)

    def _compute_gains(self, channel: Channel, *, is_whitened: bool) -> tuple[int, Float32]:
        """Return the first bin of the channel's cells that are in the passband, and their interleaved gains."""
        size = self.geometry.bin_count * CELL_BINS
        response = _create_response(channel.fft_size, channel.width_hz / channel.sample_rate)
        first_bin = size // 2 + channel.center_bin - len(response) // 4
        first_cell = max(0, -first_bin // CELL_BINS)
        stop_cell = -((first_bin - size) // CELL_BINS)
        response = response[2 * CELL_BINS * first_cell : 2 * CELL_BINS * stop_cell]
        first_bin += first_cell * CELL_BINS
        floor = self._noise_floor
        if floor is None:
            return first_bin, np.zeros_like(response)
        if not is_whitened:
            return first_bin, response / np.float32(math.sqrt(floor.reference_power))
        if self._whitening_gains is None:  # threads that race here store equal arrays
            # The first bin of the spectrogram is centred on the edge of the passband, so it is at both ends.
            powers = np.concatenate((floor.bin_powers[:1], floor.bin_powers, floor.bin_powers[[0, 0]]))
            self._whitening_gains = np.repeat(powers**-0.5, 2 * CELL_BINS)[CELL_BINS:]
        return first_bin, response * self._whitening_gains[2 * (first_bin + CELL_BINS) :][: len(response)]


def warm_up_channeliser(geometry: StftGeometry, dtype: np.dtype) -> None:
    """Compile the kernels for samples of `dtype`, and plan the forward transform."""
    history = SampleHistory(1)
    history.append_samples(np.zeros((geometry.bin_count * CELL_BINS, 2), dtype))
    channel = plan_channel(geometry, offset_hz=0.0, width_hz=geometry.sample_rate / 4)
    Channeliser(geometry, history, None).extract_channel(channel)


def _get_batch_rows(fft_size: int) -> int:
    return max(1, min(_MAX_BATCH_ROWS, _BATCH_SAMPLES // fft_size))


@lru_cache(8)
def _create_block_window(size: int) -> Float32:
    """Return the interleaved window that tapers the guards, and gives white noise of power p a power of p in a bin."""
    guard = size // CELL_BINS
    window = np.ones(size)
    window[:guard] = np.sin(np.pi / 2 * (np.arange(guard) + 0.5) / guard) ** 2
    window[-guard:] = window[guard - 1 :: -1]
    window /= np.sqrt(np.sum(window**2))
    window[1::2] *= -1  # equivalent to fftshift: the lowest frequency is in the first bin
    return np.repeat(window, 2).astype(np.float32)


@lru_cache(64)
def _create_response(fft_size: int, width_fraction: float) -> Float32:
    """Return the filter's interleaved amplitudes over whole cells, with the channel's centre in the middle."""
    edge = min(width_fraction * fft_size / 2 + _TRANSITION_BINS, fft_size / 2)
    bin_count = math.ceil(2 * edge / CELL_BINS) * CELL_BINS
    distances = np.abs(np.arange(bin_count) - bin_count // 2)
    response = np.sin(np.pi / 2 * np.clip((edge - distances) / _TRANSITION_BINS, 0, 1)) ** 2
    return np.repeat(response, 2).astype(np.float32)


@lru_cache(128)
def _create_mixer(fft_size: int, center_index: int, width_fraction: float) -> Float32:
    """Return the interleaved factors that move bin `center_index` of a block to 0 Hz, and give noise a power of 1."""
    guard = fft_size // CELL_BINS
    window_power = 1 - 2 * (5 / 8) / CELL_BINS  # a taper keeps 3/8 of its guard's energy
    scale = math.sqrt(window_power / (np.sum(_create_response(fft_size, width_fraction) ** 2) / 2))
    mixer: Array = scale * np.exp(-2j * np.pi * center_index / fft_size * np.arange(guard, fft_size - guard))
    return mixer.astype(np.complex64).view(np.float32)
