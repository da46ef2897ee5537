"""Search other signals, such as Wi-Fi packets and OcuSync video, for DroneID's first reference symbol.

That symbol is a linear chirp. Its product with a delayed copy of itself is a tone, whose frequency does not depend on
the channel, so the search needs no filter and no FFT.
"""

from typing import NamedTuple

import numpy as np

from dronewatch.dsp.arrays import Array, Complex64, jit_kernel
from dronewatch.dsp.sample_formats import get_offset_and_scale
from dronewatch.rf.detectors.droneid import frame

SYMBOL_S = 1 / frame.SUBCARRIER_SPACING_HZ
CHIRP_RATE_HZ_PER_S = frame.WIDTH_HZ / SYMBOL_S
# The tone has nine cycles in a symbol at this lag, and loses 8% of its amplitude in sums over blocks of this duration.
_LAG_S = 1e-6
_BLOCK_S = 1.6e-6
# The fraction of the block sums' power that is in the tone, over one symbol. A noise-like signal exceeds this once in
# 10^6 windows. A chirp gives 0.75 at the level of 9 MHz video, and 0.33 at 6 dB below it.
_MIN_CORRELATION = 0.29


class ChirpMatch(NamedTuple):
    correlation: float
    start: int  # the sample index of the symbol's body


def find_chirp(samples: Array, sample_rate: float) -> ChirpMatch | None:
    """Return the best match in `samples`, shape (n, 2), if there is one."""
    lag = round(_LAG_S * sample_rate)
    block_size = round(_BLOCK_S * sample_rate)
    offset, _ = get_offset_and_scale(samples.dtype)
    sums = _sum_lag_products(samples.reshape(-1), np.float32(offset), lag, block_size)
    cycles_per_block = CHIRP_RATE_HZ_PER_S * lag * block_size / sample_rate**2
    start_block, correlation = _find_tone(sums, round(SYMBOL_S * sample_rate / block_size), cycles_per_block)
    return ChirpMatch(correlation, start_block * block_size) if correlation > _MIN_CORRELATION else None


@jit_kernel
def _sum_lag_products(interleaved: Array, offset: np.float32, lag: int, block_size: int) -> Complex64:
    """Return the sum, over each `block_size` samples, of a sample times the conjugate of the one `lag` earlier.

    `interleaved` holds I and Q, with zero at `offset`.
    """
    sums = np.empty(max(0, (len(interleaved) // 2 - lag) // block_size), np.complex64)
    for block in range(len(sums)):
        real = imag = np.float32(0)
        first = np.uint64(block * block_size)
        for i in range(first, first + np.uint64(block_size)):
            early = np.uint64(2) * i
            late = early + np.uint64(2 * lag)
            early_i = np.float32(interleaved[early]) - offset
            early_q = np.float32(interleaved[early + np.uint64(1)]) - offset
            late_i = np.float32(interleaved[late]) - offset
            late_q = np.float32(interleaved[late + np.uint64(1)]) - offset
            real += early_i * late_i + early_q * late_q
            imag += early_i * late_q - early_q * late_i
        sums[block] = complex(real, imag)
    return sums


@jit_kernel
def _find_tone(sums: Complex64, window_size: int, cycles_per_block: float) -> tuple[int, float]:
    """Return the start of the window of `sums` that best matches the tone, and its squared, normalised correlation.

    The tone's frequency has either sign, since the spectrum may be inverted.
    """
    step = np.exp(2j * np.pi * cycles_per_block)
    window_step = np.exp(2j * np.pi * cycles_per_block * window_size)
    rising = falling = 0j
    energy = max_energy = best_correlation = 0.0
    best_start = 0
    for block in range(len(sums)):
        newest = complex(sums[block])
        oldest = complex(sums[block - window_size]) if block >= window_size else 0j
        rising = rising * step + newest - oldest * window_step
        falling = falling * step.conjugate() + newest - oldest * window_step.conjugate()
        energy += newest.real**2 + newest.imag**2 - oldest.real**2 - oldest.imag**2
        max_energy = max(max_energy, energy)
        power = max(rising.real**2 + rising.imag**2, falling.real**2 + falling.imag**2)
        # The running sums keep a rounding error, which must not count as a match where the samples are zero.
        max_power = window_size * (energy + 1e-9 * max_energy)
        if power > best_correlation * max_power and block >= window_size:
            best_correlation = power / max_power
            best_start = block - window_size + 1
    return best_start, best_correlation
