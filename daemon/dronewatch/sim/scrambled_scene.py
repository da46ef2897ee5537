"""A scene for detectors that integrate over seconds, and which would otherwise find the simulator's regularities."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from dronewatch.dsp.arrays import Complex64
from dronewatch.sim.receiver import ReceiverModel, generate_noise
from dronewatch.sim.scene import SceneSource, Transmitter
from dronewatch.sim.waveform import Rng

_CHUNK_SAMPLES = 1 << 16
_SCRAMBLING_CODE_SAMPLES = 1 << 20
_SPUR_PERIOD_SAMPLES = 65_521  # a prime, so that no spur is aligned with an FFT bin
# Relative to the noise in the whole passband: 0 to 20 dB above the noise in one of 1024 bins.
_SPUR_LEVEL_RANGE_DB = (-30, -10)


class ScrambledScene(SceneSource):
    """A scene whose noise never repeats, whose bursts have random carrier phases, and with `spur_count` steady tones.

    `generate_noise` draws from a finite pool, whose autocorrelation does not average to zero. Multiplication by a
    random code removes that.
    """

    def __init__(
        self,
        transmitters: Sequence[Transmitter],
        receiver: ReceiverModel,
        *,
        center_hz: float,
        duration_s: float,
        seed: int = 0,
        spur_count: int = 0,
    ) -> None:
        super().__init__(transmitters, receiver, center_hz=center_hz, duration_s=duration_s, seed=seed)
        rng = np.random.default_rng(seed)
        self.spur_count = spur_count
        self._phases = [rng.uniform(0, 2 * np.pi, len(transmitter.starts_s)) for transmitter in transmitters]
        self._spurs = _generate_spurs(rng, spur_count) if spur_count else None

    def _generate_background(self, rng: Rng, first_sample: int, sample_count: int) -> Complex64:
        iq = generate_noise(rng, sample_count)
        code = _get_scrambling_code()
        for start in range(0, sample_count, _CHUNK_SAMPLES):
            chunk = iq[start : start + _CHUNK_SAMPLES]
            chunk *= code[rng.integers(len(code) - len(chunk)) :][: len(chunk)]
            if self._spurs is not None:
                chunk += self._spurs[(first_sample + start) % _SPUR_PERIOD_SAMPLES :][: len(chunk)]
        return iq

    def _get_burst_phase(self, transmitter_index: int, burst_index: int) -> float:
        return float(self._phases[transmitter_index][burst_index])


@cache
def _get_scrambling_code() -> Complex64:
    return np.random.default_rng(1).choice(np.array([1, 1j, -1, -1j], np.complex64), _SCRAMBLING_CODE_SAMPLES)


def _generate_spurs(rng: Rng, spur_count: int) -> Complex64:
    """Return one period of the sum of the tones, followed by one more chunk."""
    cycle_counts = rng.integers(_SPUR_PERIOD_SAMPLES, size=(spur_count, 1))
    amplitudes = 10 ** (rng.uniform(*_SPUR_LEVEL_RANGE_DB, spur_count) / 20)
    cycles = cycle_counts * np.arange(_SPUR_PERIOD_SAMPLES) / _SPUR_PERIOD_SAMPLES + rng.random((spur_count, 1))
    period = (amplitudes @ np.exp(2j * np.pi * cycles)).astype(np.complex64)
    return np.resize(period, _SPUR_PERIOD_SAMPLES + _CHUNK_SAMPLES)
