"""Single-carrier waveforms: FSK, LoRa, O-QPSK, PSK, DSSS, on-off keying and unmodulated carriers."""

import numpy as np

from dronewatch.dsp.arrays import Array
from dronewatch.protocols.ieee80211_dsss import BARKER_CODE, CHIP_RATE, SYMBOL_RATE
from dronewatch.sim.waveform import Rng, Waveform, modulate_frequency

_OVERSAMPLING = 8  # samples per FSK bit or O-QPSK chip
_SHAPED_SAMPLES_PER_SYMBOL = 4
_OOK_SAMPLES_PER_PULSE = 32
_MAX_FSK_PREAMBLE_BITS = 32
_LORA_SYNC_SYMBOLS = 2

DSSS_SAMPLE_RATE = _SHAPED_SAMPLES_PER_SYMBOL * CHIP_RATE
_CCK_HEADER_BITS = 96  # Barker-spread, before a CCK payload

# IEEE 802.15.4: the chips of symbol 0. Symbols 1-7 are rotations of it, and 8-15 invert their odd chips.
_OQPSK_CHIPS = np.array([int(chip) for chip in "11011001110000110101001000101110"])
_OQPSK_CHIP_RATE = 2e6
_OQPSK_SYMBOL_S = 16e-6
_OQPSK_PREAMBLE_SYMBOLS = 8

_CARRIER_SAMPLE_RATE = 1e5


def create_fsk_waveform(
    bit_rate: float,
    deviation_hz: float,
    duration_s: float,
    *,
    bt: float | None = 0.5,
    code_chips: int = 0,
    is_whitened: bool = True,
) -> Waveform:
    """Return two-level FSK, Gaussian-filtered with the bandwidth-time product `bt` unless that is None.

    If `code_chips` is set, `bit_rate` is the chip rate, and every bit is spread by one code of that length.
    """
    samples_per_bit = _OVERSAMPLING * max(1, round(deviation_hz / bit_rate))
    sample_rate = bit_rate * samples_per_bit

    def generate_samples(rng: Rng) -> Array:
        bit_count = max(2, round(duration_s * bit_rate))
        bits = rng.choice([-1.0, 1.0], bit_count)
        if code_chips:
            code = rng.choice([-1, 1], code_chips)
            bits = (bits[: bit_count // code_chips + 1, None] * code).ravel()[:bit_count]
        elif not is_whitened:  # mostly one repeated byte, as in an empty or constant payload
            filler_bits = np.resize(np.sign(rng.random(8) - rng.choice([0.02, 0.5, 0.98])), bit_count)
            is_filler = np.repeat(rng.random(bit_count // 32 + 1) < 0.7, 32)[:bit_count]
            bits = np.where(is_filler, filler_bits, bits)
        preamble_bit_count = 0 if code_chips else min(_MAX_FSK_PREAMBLE_BITS, bit_count // 8)
        bits[:preamble_bit_count] = np.resize([1, -1], preamble_bit_count)
        return modulate_frequency(shape_fsk_levels(bits, samples_per_bit, bt) * deviation_hz, sample_rate)

    width_hz = 2 * deviation_hz + bit_rate * (0.5 if bt else 1)
    return Waveform("fsk", width_hz, duration_s, sample_rate, generate_samples)


def shape_fsk_levels(levels: Array, samples_per_bit: int, bt: float | None) -> Array:
    """Return `levels`, -1 or 1 for each bit, as the frequency at each sample relative to the deviation."""
    samples = np.repeat(levels, samples_per_bit)
    if bt is None:
        return samples
    return _apply_gaussian_filter(samples, samples_per_bit * np.sqrt(np.log(2)) / (2 * np.pi * bt))


def create_lora_waveform(
    width_hz: float, spreading_factor: int, duration_s: float, *, preamble_symbols: int = 8, is_inverted: bool = False
) -> Waveform:
    """Return LoRa chirps: the preamble, two sync symbols, 2.25 reversed chirps, and data."""
    chips_per_symbol = 1 << spreading_factor
    samples_per_symbol = 2 * chips_per_symbol
    sample_rate = 2 * width_hz

    def generate_samples(rng: Rng) -> Array:
        sample_count = int(duration_s * 2 * width_hz)
        # Frequencies and cyclic shifts are fractions of the bandwidth.
        upchirp = np.arange(samples_per_symbol) / samples_per_symbol
        symbols = rng.integers(chips_per_symbol, size=sample_count // samples_per_symbol + 3)
        shifts = np.concatenate([np.zeros(preamble_symbols), symbols / chips_per_symbol])
        upchirps = ((upchirp + shifts[:, None]) % 1).ravel()
        downchirps = np.resize(1 - upchirp, 9 * samples_per_symbol // 4)
        sync_end = (preamble_symbols + _LORA_SYNC_SYMBOLS) * samples_per_symbol
        frequencies = np.concatenate([upchirps[:sync_end], downchirps, upchirps[sync_end:]])[:sample_count]
        return modulate_frequency((frequencies - 0.5) * (-width_hz if is_inverted else width_hz), sample_rate)

    return Waveform("lora", width_hz, duration_s, sample_rate, generate_samples)


def create_oqpsk_waveform(duration_s: float) -> Waveform:
    """Return an IEEE 802.15.4 packet at 2.4 GHz: 2 Mchip/s, with half-sine pulses."""
    rotations = np.array([np.roll(_OQPSK_CHIPS, 4 * symbol) for symbol in range(8)])
    is_odd_chip = np.arange(len(_OQPSK_CHIPS)) % 2
    symbol_chips = 2.0 * np.concatenate([rotations, rotations ^ is_odd_chip]) - 1
    pulse = np.sin(np.pi * np.arange(2 * _OVERSAMPLING) / (2 * _OVERSAMPLING))

    def generate_samples(rng: Rng) -> Array:
        symbols = rng.integers(len(symbol_chips), size=round(duration_s / _OQPSK_SYMBOL_S))
        symbols[:_OQPSK_PREAMBLE_SYMBOLS] = 0
        chips = symbol_chips[symbols].ravel()
        in_phase = np.outer(chips[::2], pulse).ravel()
        quadrature = np.outer(chips[1::2], pulse).ravel()
        samples: Array = in_phase + 1j * np.roll(quadrature, _OVERSAMPLING)
        return samples

    return Waveform("oqpsk", _OQPSK_CHIP_RATE, duration_s, _OQPSK_CHIP_RATE * _OVERSAMPLING, generate_samples)


def create_psk_waveform(symbol_rate: float, duration_s: float, *, phase_count: int = 8) -> Waveform:
    """Return pulse-shaped PSK, such as the payload of Bluetooth's enhanced data rate."""

    def generate_samples(rng: Rng) -> Array:
        symbol_count = max(16, round(duration_s * symbol_rate))
        symbols = np.exp(2j * np.pi * rng.integers(phase_count, size=symbol_count) / phase_count)
        return shape_pulses(symbols, roll_off=0.4)

    return Waveform("psk", 1.2 * symbol_rate, duration_s, _SHAPED_SAMPLES_PER_SYMBOL * symbol_rate, generate_samples)


def create_wifi_dsss_waveform(duration_s: float, *, is_cck: bool = False) -> Waveform:
    """Return an 802.11b packet: Barker-spread BPSK, followed by a payload of QPSK chips if `is_cck`."""

    def generate_samples(rng: Rng) -> Array:
        bits = rng.choice([-1, 1], max(2, round(duration_s * SYMBOL_RATE)))
        chips = spread_dsss_symbols(bits, rng, first_cck_symbol=_CCK_HEADER_BITS if is_cck else None)
        return shape_pulses(chips, roll_off=rng.uniform(0.5, 1))

    return Waveform("wifi_dsss", 16e6, duration_s, DSSS_SAMPLE_RATE, generate_samples)


def spread_dsss_symbols(symbols: Array, rng: Rng, *, first_cck_symbol: int | None) -> Array:
    """Return the Barker chips of `symbols`. From `first_cck_symbol`, if it is set, they are random QPSK instead."""
    chips = np.outer(symbols, BARKER_CODE).ravel().astype(complex)
    if first_cck_symbol is not None:
        payload = chips[first_cck_symbol * len(BARKER_CODE) :]
        payload[:] = 1j ** rng.integers(4, size=len(payload))
    return chips


def create_ook_waveform(pulse_s: float, duration_s: float) -> Waveform:
    """Return on-off keying with pulse-width or pulse-position modulation, as used by remote controls and sensors."""
    sample_rate = _OOK_SAMPLES_PER_PULSE / pulse_s

    def generate_samples(rng: Rng) -> Array:
        sample_count = round(_OOK_SAMPLES_PER_PULSE * duration_s / pulse_s)
        bit_count = sample_count // (2 * _OOK_SAMPLES_PER_PULSE) + 1
        # The on time and the off time of every bit, in units of `pulse_s`. The data lengthens one of the two.
        run_lengths = np.ones((bit_count, 2), int)
        modulated_column = rng.integers(2)
        run_lengths[:, modulated_column] += rng.integers(1, 3) * (rng.random(bit_count) < 0.5)
        run_levels = np.resize([1.0, 0.0], run_lengths.size)
        keying = np.repeat(run_levels, _OOK_SAMPLES_PER_PULSE * run_lengths.ravel())[:sample_count]
        # A low-cost oscillator is pulled off frequency while it is keyed on.
        pulling_hz = rng.normal(0, 0.5 / pulse_s) * _apply_gaussian_filter(keying, 12)
        envelope = _apply_gaussian_filter(keying, rng.uniform(0.5, 3))
        samples: Array = envelope * modulate_frequency(pulling_hz, sample_rate)
        return samples

    return Waveform("ook", 2 / pulse_s, duration_s, sample_rate, generate_samples)


def create_carrier_waveform(duration_s: float) -> Waveform:
    """Return an unmodulated carrier with slight phase noise. Its SNR refers to a bandwidth of 10 kHz."""

    def generate_samples(rng: Rng) -> Array:
        sample_count = max(8, round(duration_s * _CARRIER_SAMPLE_RATE))
        return modulate_frequency(rng.normal(0, rng.uniform(10, 1000), sample_count), _CARRIER_SAMPLE_RATE)

    return Waveform("carrier", 10e3, duration_s, _CARRIER_SAMPLE_RATE, generate_samples)


def _apply_gaussian_filter(values: Array, sigma_samples: float) -> Array:
    half_length = int(3 * sigma_samples) + 1
    taps = np.exp(-0.5 * (np.arange(-half_length, half_length + 1) / sigma_samples) ** 2)
    return np.convolve(values, taps / taps.sum(), "same")


def shape_pulses(symbols: Array, *, roll_off: float) -> Array:
    """Interpolate `symbols` by `_SHAPED_SAMPLES_PER_SYMBOL` with a root-raised-cosine filter."""
    sample_count = _SHAPED_SAMPLES_PER_SYMBOL * len(symbols)
    frequencies = np.abs(np.fft.fftfreq(sample_count, 1 / _SHAPED_SAMPLES_PER_SYMBOL))  # in cycles per symbol
    response = np.cos(np.pi / 2 * np.clip((frequencies - (1 - roll_off) / 2) / roll_off, 0, 1))
    return np.fft.ifft(np.tile(np.fft.fft(symbols), _SHAPED_SAMPLES_PER_SYMBOL) * response)
