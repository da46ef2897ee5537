"""Scheduled transmitters, and the source that renders them as received samples."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import scipy.fft

from dronewatch.dsp.arrays import Array, Complex64, Float64, jit_kernel
from dronewatch.dsp.sample_formats import FORMATS
from dronewatch.messages import Sensor
from dronewatch.sim.receiver import Multipath, ReceiverModel, generate_noise
from dronewatch.sim.waveform import Rng, Waveform
from dronewatch.sources.base import CaptureSegment, SampleBlock

_RAMP_S = 0.5e-6  # rise and fall time of a burst
_MIN_FFT_PADDING_SAMPLES = 16
_MAX_CACHED_SAMPLES = 1 << 24
_BURST_PHASE_STEP_RAD = 2.4  # gives a transmitter's successive bursts different carrier phases
_PHASOR_TABLE_SIZE = 256  # the mixer evaluates one complex exponential per this many samples


@dataclass(frozen=True)
class Transmitter:
    """Transmits `waveforms[waveform_indices[i]]` at `starts_s[i]`, which is ascending, on `centers_hz[i]`."""

    label: str
    waveforms: Sequence[Waveform]
    starts_s: Float64
    centers_hz: Float64
    waveform_indices: Array
    snr_db: float  # in-band
    multipath: Multipath = field(default_factory=Multipath)

    @cached_property
    def durations_s(self) -> Float64:
        durations_s: Float64 = np.array([waveform.duration_s for waveform in self.waveforms])[self.waveform_indices]
        return durations_s

    @cached_property
    def widths_hz(self) -> Float64:
        widths_hz: Float64 = np.array([waveform.width_hz for waveform in self.waveforms])[self.waveform_indices]
        return widths_hz

    @cached_property
    def max_duration_s(self) -> float:
        return max(waveform.duration_s for waveform in self.waveforms)


class SceneSource:
    """A source that renders transmitters through one receiver model."""

    sensor: Sensor = "rf"
    channel_count = 2

    def __init__(
        self,
        transmitters: Sequence[Transmitter],
        receiver: ReceiverModel,
        *,
        center_hz: float,
        duration_s: float,
        seed: int = 0,
        name: str = "simulated scene",
    ) -> None:
        self.transmitters = transmitters
        self.receiver = receiver
        self.center_hz = center_hz
        self.duration_s = duration_s
        self.name = name
        self.tunings_hz: Sequence[float] = [center_hz]
        self.sample_rate = receiver.sample_rate
        self.dtype = FORMATS[receiver.sample_format]
        self.counts: Counter[str] = Counter()
        self._seed = seed
        self._burst_cache: dict[tuple[int, int, float], Complex64] = {}

    @property
    def sample_count(self) -> int:
        return round(self.duration_s * self.sample_rate)

    def close(self) -> None:
        """Do nothing: there is no device to release."""

    def read_blocks(self, block_size: int) -> Iterator[SampleBlock]:
        """Yield the whole scene at one tuning."""
        segment = CaptureSegment(0.0, self.center_hz)
        total_count = self.sample_count
        for first_sample in range(0, total_count, block_size):
            sample_count = min(block_size, total_count - first_sample)
            yield SampleBlock(self.render_samples(first_sample, sample_count, self.center_hz), segment)

    def render_samples(self, first_sample: int, sample_count: int, center_hz: float) -> Array:
        """Return `sample_count` samples starting at `first_sample`, with the receiver tuned to `center_hz`."""
        iq = self._generate_background(np.random.default_rng([self._seed, first_sample]), first_sample, sample_count)
        for transmitter_index in range(len(self.transmitters)):
            self._add_transmitter(iq, transmitter_index, first_sample, center_hz)
        return self.receiver.digitise_iq(iq)

    def _generate_background(self, rng: Rng, first_sample: int, sample_count: int) -> Complex64:
        """Return the receiver's input without any transmitter: noise of unit power."""
        return generate_noise(rng, sample_count)

    def _get_burst_phase(self, transmitter_index: int, burst_index: int) -> float:
        """Return the carrier phase at the start of a burst, in radians."""
        return _BURST_PHASE_STEP_RAD * burst_index

    def _add_transmitter(self, iq: Complex64, transmitter_index: int, first_sample: int, center_hz: float) -> None:
        """Add the bursts of one transmitter that overlap `iq` in time and frequency."""
        transmitter = self.transmitters[transmitter_index]
        clock_ratio = self.receiver.clock_ratio
        actual_rate = self.sample_rate * clock_ratio
        span_s = (first_sample / actual_rate - transmitter.max_duration_s, (first_sample + len(iq)) / actual_rate)
        first_burst, end_burst = np.searchsorted(transmitter.starts_s, span_s)
        offsets_hz = transmitter.centers_hz[first_burst:end_burst] - center_hz * clock_ratio
        is_in_passband = np.abs(offsets_hz) < (self.sample_rate + transmitter.widths_hz[first_burst:end_burst]) / 2
        for index in np.flatnonzero(is_in_passband):
            burst_index = first_burst + index
            start_sample = round(transmitter.starts_s[burst_index] * actual_rate) - first_sample
            if start_sample + transmitter.durations_s[burst_index] * actual_rate < 0:
                continue
            offset_hz = float(offsets_hz[index])
            waveform_index = int(transmitter.waveform_indices[burst_index])
            phase = self._get_burst_phase(transmitter_index, int(burst_index))
            if abs(offset_hz) + 2 * transmitter.widths_hz[burst_index] < self.sample_rate / 2:
                # Far from the passband edges, one resampled copy is mixed to every channel.
                burst = self._get_burst(transmitter_index, waveform_index, 0.0)
                _add_mixed_burst(iq, burst, start_sample, offset_hz / self.sample_rate, phase)
            else:
                burst = self._get_burst(transmitter_index, waveform_index, offset_hz)
                _add_mixed_burst(iq, burst, start_sample, 0.0, phase)

    def _get_burst(self, transmitter_index: int, waveform_index: int, offset_hz: float) -> Complex64:
        """Return a waveform's received samples at `offset_hz`, scaled relative to noise of unit power."""
        key = (transmitter_index, waveform_index, offset_hz)
        if key not in self._burst_cache:
            if sum(map(len, self._burst_cache.values())) > _MAX_CACHED_SAMPLES:
                self._burst_cache.clear()
            transmitter = self.transmitters[transmitter_index]
            waveform = transmitter.waveforms[waveform_index]
            power = 10 ** (transmitter.snr_db / 10) * waveform.width_hz / self.sample_rate
            samples = waveform.generate(np.random.default_rng([self._seed, transmitter_index, waveform_index]))
            received = apply_channel(
                samples, waveform.sample_rate, self.sample_rate, offset_hz=offset_hz, multipath=transmitter.multipath
            )
            self._burst_cache[key] = received * np.float32(np.sqrt(power))
        return self._burst_cache[key]


def apply_channel(
    samples: Array, input_rate: float, output_rate: float, *, offset_hz: float, multipath: Multipath
) -> Complex64:
    """Apply `multipath`, normalise to unit power, shift by `offset_hz`, band-limit and resample to `output_rate`."""
    ramp = np.linspace(0, 1, int(_RAMP_S * input_rate) + 2, dtype=np.float32)[1:-1]
    samples = samples.astype(np.complex64)
    samples[: len(ramp)] *= ramp
    samples[len(samples) - len(ramp) :] *= ramp[::-1]

    padded_count = len(samples) + _MIN_FFT_PADDING_SAMPLES
    larger_size = scipy.fft.next_fast_len(int(padded_count * max(1, output_rate / input_rate)))
    if output_rate > input_rate:
        input_size = round(larger_size * input_rate / output_rate)
        output_size = larger_size
    else:
        input_size = larger_size
        output_size = round(larger_size * output_rate / input_rate)

    bins = np.arange(input_size) - input_size // 2
    spectrum = scipy.fft.fftshift(scipy.fft.fft(samples, input_size)) * multipath.compute_response(
        bins * input_rate / input_size
    )
    spectrum *= np.sqrt(len(samples) / input_size / np.sum(np.abs(spectrum) ** 2))

    # Shift by whole bins in the frequency domain, and by the remainder in the time domain.
    shift_bins = round(offset_hz * input_size / input_rate)
    is_in_passband = np.abs(bins + shift_bins) < output_size / 2
    shifted_spectrum = np.zeros(output_size, np.complex64)
    shifted_spectrum[bins[is_in_passband] + shift_bins] = spectrum[is_in_passband]
    residual_cycles_per_sample = offset_hz / output_rate - shift_bins / output_size
    burst = np.zeros(int(len(samples) * output_rate / input_rate) + 1, np.complex64)
    _add_mixed_burst(burst, scipy.fft.ifft(shifted_spectrum, norm="forward"), 0, residual_cycles_per_sample, 0.0)
    return burst


@jit_kernel
def _add_mixed_burst(
    iq: Complex64, burst: Complex64, start_sample: int, cycles_per_sample: float, phase: float
) -> None:
    """Add `burst` to `iq` at `start_sample`, shifted in frequency by `cycles_per_sample`, with an initial `phase`."""
    phasors = np.exp(2j * np.pi * cycles_per_sample * np.arange(_PHASOR_TABLE_SIZE)).astype(np.complex64)
    for first in range(max(0, -start_sample), min(len(burst), len(iq) - start_sample), _PHASOR_TABLE_SIZE):
        source = burst[first : first + _PHASOR_TABLE_SIZE]
        target = iq[start_sample + first : start_sample + first + _PHASOR_TABLE_SIZE]
        chunk_phasor = np.complex64(np.exp(1j * (phase + 2 * np.pi * cycles_per_sample * first)))
        for i in range(min(len(source), len(target))):
            target[i] += source[i] * phasors[i] * chunk_phasor
