"""The scenes of evaluate_weak_links.py: one link at a stated in-band SNR, in 8 bits, with 20 ppm of clock error.

SNR is the link's power during a burst over the noise in its nominal width. The recordings' own noise is 30 dB or more
below their signals, and is counted as signal.
"""

import zlib
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import scipy.fft
import scipy.ndimage
import scipy.signal

import evaluate_droneid
import evaluate_expresslrs
import evaluate_ocusync
from dronewatch.rf.detectors.droneid import frame
from dronewatch.sim.catalogue import SIGNALS
from dronewatch.sim.controllers import create_expresslrs_transmitters
from dronewatch.sim.receiver import Multipath, ReceiverModel
from dronewatch.sim.scene_context import SceneContext, TransmitterFactory
from dronewatch.sim.scrambled_scene import ScrambledScene
from dronewatch.sim.waveform import Waveform
from recordings import DATA_DIRECTORY, read_iq

DEADLINE_S = 3.0
CLOCK_ERROR_PPM = 20
INTERFERER_EXCESS_DB = 20  # of in-band SNR, over the link's
SPUR_COUNT = 6
HEADROOM_DB = 6

PAYLOAD_VARIANT_COUNT = 8
SHUFFLED_SYMBOL_COUNT = 18  # fewer than the payload symbols of either recorded LoRa packet
DRONEID_JITTER_S = 2e-3
VIDEO_WIDTH_HZ = 6e6  # measured on the recording
NTSC_LINE_RATE_HZ = 15_734.27
NTSC_LINES_PER_FRAME = 525
# OcuSync video is present where three quarters of its band exceed this fraction of the burst's spectral density.
# A control burst or DroneID covers at most half of the band.
MIN_VIDEO_DENSITY_RATIO = 0.2
GATE_FRAME_SAMPLES = 256
GATE_MARGIN_FRAMES = 5  # most of a symbol, and less than the gap before a control burst
GATE_SUB_BAND_COUNT = 8


class Band(NamedTuple):
    """The ranges from which the link's channel, or for a hopper the tuning, is drawn."""

    ranges_mhz: tuple[tuple[float, float], ...]
    sample_rate: float
    interferer_names: tuple[str, ...]


class WeakLink(NamedTuple):
    create_transmitters: TransmitterFactory  # the first one's label is the expected label
    band: Band
    target_snr_db: float
    is_real: bool = False
    max_tuning_offset_hz: float = 0.0  # from the link's channel


class Condition(NamedTuple):
    has_interferers: bool = False
    has_multipath: bool = False
    has_spurs: bool = False


CONDITIONS = {
    "quiet": Condition(),
    "busy": Condition(has_interferers=True),
    "multipath": Condition(has_multipath=True),
    "spurs": Condition(has_spurs=True),
    "all": Condition(has_interferers=True, has_multipath=True, has_spurs=True),
}


class ExactClockContext(SceneContext):
    """The link's own clock is exact, so that the receiver's error is the whole error."""

    def draw_clock_ppm(self):
        return 0.0


def find_symbol_boundary(packet, symbol_samples, chip_count):
    """Return the index of the end of the last whole LoRa symbol: where dechirping gives the strongest tones."""
    chirp = np.exp(1j * np.pi * (np.arange(chip_count) - chip_count / 2) ** 2 / chip_count)

    def measure_peak_power(stop):
        chips = packet[stop - SHUFFLED_SYMBOL_COUNT * symbol_samples : stop : symbol_samples // chip_count]
        symbols = chips.reshape(-1, chip_count)
        spectra = np.abs(scipy.fft.fft([symbols * chirp, symbols * chirp.conj()], 4 * chip_count)) ** 2
        return spectra.max(axis=2).sum(axis=1).max()

    return max(range(len(packet) - symbol_samples, len(packet)), key=measure_peak_power)


@cache
def load_expresslrs_packet(mode, spreading_factor):
    """Return a real packet. Each call of a LoRa packet's `generate` shuffles its payload symbols."""
    waveform = evaluate_expresslrs.read_packet(mode.recording_name, mode.width_hz, mode.duration_s)
    if spreading_factor is None:
        return waveform
    packet = waveform.generate(None)
    symbol_samples = round(2**spreading_factor * waveform.sample_rate / mode.width_hz)
    stop = find_symbol_boundary(packet, symbol_samples, 2**spreading_factor)
    start = stop - SHUFFLED_SYMBOL_COUNT * symbol_samples
    symbols = packet[start:stop].reshape(-1, symbol_samples)
    return replace(waveform, generate=lambda rng: np.r_[packet[:start], *rng.permutation(symbols), packet[stop:]])


def create_real_expresslrs(context, snr_db, *, mode_name, spreading_factor=None):
    mode = evaluate_expresslrs.MODES[mode_name]
    packets = [load_expresslrs_packet(mode, spreading_factor)] * PAYLOAD_VARIANT_COUNT
    return [
        replace(end, waveforms=packets, waveform_indices=context.rng.integers(len(packets), size=len(end.starts_s)))
        for end in create_expresslrs_transmitters(context, snr_db, mode=mode.simulated_mode)
    ]


@cache
def load_video_frame():
    """Return one frame of the real video: a whole number of lines at its measured rate, so that a loop is seamless."""
    iq, recording = read_iq(DATA_DIRECTORY / "rf/drone/analog_fpv_ntsc.sigmf-meta")
    sample_rate = recording.sample_rate
    frequencies = np.angle(iq[1:] * iq[:-1].conj())
    autocorrelation = scipy.signal.correlate(frequencies, frequencies)[len(frequencies) - 1 :]
    line_samples = sample_rate / NTSC_LINE_RATE_HZ
    lags = np.arange(*(round((NTSC_LINES_PER_FRAME + offset) * line_samples) for offset in (-0.25, 0.25)))
    samples = iq[: lags[np.argmax(autocorrelation[lags])]]
    return Waveform("fm_video", VIDEO_WIDTH_HZ, len(samples) / sample_rate, sample_rate, lambda _: samples)


@cache
def load_ocusync_video(link):
    """Return a recording's video bursts alone, at 0 Hz, and their mean power in dB above that during a burst.

    The control link is 10 dB stronger than the video in most recordings, and would be detected first.
    """
    recording, _ = evaluate_ocusync.load_link(link)
    iq = recording.generate(None)
    sample_rate = recording.sample_rate
    spectrum = np.roll(scipy.fft.fft(iq), -round(link.offset_hz * len(iq) / sample_rate))
    half_size = len(iq) // 8
    video = scipy.fft.ifft(np.r_[spectrum[:half_size], spectrum[-half_size:]])
    video_rate = sample_rate / 4

    frames = np.resize(video, (-(-len(video) // GATE_FRAME_SAMPLES), GATE_FRAME_SAMPLES))
    frequencies_hz = scipy.fft.fftshift(scipy.fft.fftfreq(GATE_FRAME_SAMPLES, 1 / video_rate))
    powers = np.abs(scipy.fft.fftshift(scipy.fft.fft(frames), axes=1)) ** 2
    sub_bands = np.array_split(powers[:, np.abs(frequencies_hz) < link.width_hz / 2], GATE_SUB_BAND_COUNT, axis=1)
    densities = np.percentile([sub_band.mean(axis=1) for sub_band in sub_bands], 25, axis=0)
    burst = slice(*(round(1e-3 * time_ms * video_rate) for time_ms in link.interval_ms))
    burst_density = np.median(densities[burst.start // GATE_FRAME_SAMPLES : burst.stop // GATE_FRAME_SAMPLES])
    # The median filter removes the splatter of a strong burst's edges, and the dilation retains swept symbols.
    is_video = scipy.signal.medfilt(densities, 3) > MIN_VIDEO_DENSITY_RATIO * burst_density
    is_video = scipy.ndimage.maximum_filter1d(is_video, 2 * GATE_MARGIN_FRAMES + 1, mode="wrap")
    video *= np.repeat(is_video, GATE_FRAME_SAMPLES)[: len(video)]

    level_db = 10 * np.log10(np.mean(np.abs(video) ** 2) / np.mean(np.abs(video[burst]) ** 2))
    return Waveform("ocusync", link.width_hz, len(video) / video_rate, video_rate, lambda _: video), level_db


def create_looped_transmitter(context, label, waveform, snr_db):
    starts_s = context.draw_periodic_times(waveform.duration_s)
    return context.create_transmitter(label, [waveform], starts_s, context.center_hz, snr_db=snr_db)


def create_real_video(context, snr_db):
    return [create_looped_transmitter(context, "analog_video", load_video_frame(), snr_db)]


def create_real_ocusync(context, snr_db, *, recording_names):
    name = context.rng.choice(recording_names)
    link = next(link for link in evaluate_ocusync.REAL_LINKS if (link.recording, link.kind) == (name, "aircraft"))
    waveform, level_db = load_ocusync_video(link)
    return [create_looped_transmitter(context, "dji_ocusync", waveform, snr_db + level_db)]


def create_real_droneid(context, snr_db, *, is_varied=False):
    """The recorded bursts in random order, on the simulator's schedule with jitter.

    If `is_varied`, the aircraft, the number of symbols and the inversion of the spectrum are random.
    """
    bursts = evaluate_droneid.draw_real_bursts(context.rng) if is_varied else evaluate_droneid.load_real_bursts()
    (simulated,) = SIGNALS["droneid"](context, snr_db)
    sample_rate = evaluate_droneid.RECORDING_SAMPLE_RATE
    waveforms = [
        Waveform("ocusync", frame.WIDTH_HZ, len(burst) / sample_rate, sample_rate, lambda _, burst=burst: burst)
        for burst in bursts
    ]
    burst_count = len(simulated.starts_s)
    starts_s = simulated.starts_s + context.rng.uniform(-DRONEID_JITTER_S, DRONEID_JITTER_S, burst_count)
    waveform_indices = context.rng.integers(len(waveforms), size=burst_count)
    return [replace(simulated, waveforms=waveforms, starts_s=starts_s, waveform_indices=waveform_indices)]


def create_channel_band(channels_mhz, sample_rate, interferer_names):
    return Band(tuple((channel, channel) for channel in channels_mhz), sample_rate, interferer_names)


WIFI_AND_BLUETOOTH = ("wifi", "bluetooth")
SUB_GHZ_INTERFERERS = ("lorawan", "meshtastic", "meters")
HOPPING_SUB_GHZ = Band(((905, 914), (905, 914), (864.5, 868.5)), 2.4e6, SUB_GHZ_INTERFERERS)
HOPPING_868 = Band(((864.5, 866.5),), 2.4e6, SUB_GHZ_INTERFERERS)
HOPPING_SIK = Band(((916.5, 926), (869, 869)), 2.4e6, SUB_GHZ_INTERFERERS)
HOPPING_2G4 = Band(((2412, 2440),), 20e6, WIFI_AND_BLUETOOTH)
OCUSYNC_2G4 = create_channel_band(np.arange(2412.5, 2470, 5), 20e6, WIFI_AND_BLUETOOTH)
DRONEID_2G4 = create_channel_band((2414.5, 2429.5, 2444.5, 2459.5), 20e6, WIFI_AND_BLUETOOTH)
DRONEID_5G8 = create_channel_band((5756.5, 5776.5, 5796.5), 20e6, ("wifi",))
VIDEO_5G8 = create_channel_band((5740, 5769, 5785, 5800, 5806, 5828), 20e6, ("wifi",))
VIDEO_2G4 = create_channel_band((2414, 2432, 2450, 2468), 20e6, WIFI_AND_BLUETOOTH)
VIDEO_1G2 = create_channel_band((1240, 1258, 1280, 1320), 2.4e6, ("radar-pulsed",))


def list_simulated_links(names, band, target_snr_db):
    return {name: WeakLink(SIGNALS[name], band, target_snr_db) for name in names.split()}


def create_expresslrs_link(target_snr_db, **options):
    return WeakLink(partial(create_real_expresslrs, **options), HOPPING_2G4, target_snr_db, is_real=True)


def create_ocusync_link(*recording_names):
    factory = partial(create_real_ocusync, recording_names=recording_names)
    return WeakLink(factory, OCUSYNC_2G4, -7, is_real=True, max_tuning_offset_hz=0.5e6)


def create_varied_droneid_link(band):
    return WeakLink(partial(create_real_droneid, is_varied=True), band, -11, is_real=True, max_tuning_offset_hz=5e6)


LINKS = {
    "real-expresslrs-250": create_expresslrs_link(-10, mode_name="250", spreading_factor=6),
    "real-expresslrs-500": create_expresslrs_link(-7, mode_name="500", spreading_factor=5),
    **list_simulated_links("expresslrs-2g4-150 expresslrs-2g4-100 expresslrs-2g4-50", HOPPING_2G4, -10),
    **list_simulated_links("mlrs-2g4-31 mlrs-2g4-19", HOPPING_2G4, -10),
    **list_simulated_links("expresslrs-2g4-333 mlrs-2g4-50", HOPPING_2G4, -7),
    **list_simulated_links("expresslrs-900-200 expresslrs-900-d50 expresslrs-900-150", HOPPING_SUB_GHZ, -12),
    **list_simulated_links("expresslrs-900-100-full expresslrs-900-100 expresslrs-900-50", HOPPING_SUB_GHZ, -12),
    **list_simulated_links("expresslrs-900-25 mlrs-900-19 frsky-r9", HOPPING_SUB_GHZ, -12),
    **list_simulated_links("frsky-r9-eu", HOPPING_868, -12),
    **list_simulated_links("expresslrs-900-250 expresslrs-900-200-full mlrs-900-31", HOPPING_SUB_GHZ, -9),
    "real-video-5g8": WeakLink(create_real_video, VIDEO_5G8, -10, is_real=True, max_tuning_offset_hz=5e6),
    "real-video-2g4": WeakLink(create_real_video, VIDEO_2G4, -10, is_real=True, max_tuning_offset_hz=5e6),
    "real-video-slice": WeakLink(create_real_video, VIDEO_1G2, -10, is_real=True, max_tuning_offset_hz=2e6),
    "analog-video": WeakLink(SIGNALS["analog-video"], VIDEO_5G8, -10, max_tuning_offset_hz=2e6),
    "real-ocusync-air2s": create_ocusync_link("air2s_one_047", "air2s_one_048"),
    "real-ocusync-air3s": create_ocusync_link("air3s_115", "air3s_116"),
    "real-ocusync-mini5pro": create_ocusync_link("mini5pro_186"),
    "real-ocusync-mini3": create_ocusync_link("mini3_o2_10mhz"),
    "real-droneid": WeakLink(create_real_droneid, DRONEID_2G4, -11, is_real=True, max_tuning_offset_hz=5e6),
    "real-droneid-varied-2g4": create_varied_droneid_link(DRONEID_2G4),
    "real-droneid-varied-5g8": create_varied_droneid_link(DRONEID_5G8),
    "real-expresslrs-fsk": create_expresslrs_link(-5, mode_name="fsk"),
    **list_simulated_links("expresslrs-2g4-flrc-1000 expresslrs-2g4-flrc-500 mlrs-2g4-flrc", HOPPING_2G4, -5),
    **list_simulated_links("frsky-d16 frsky-d16-eu frsky-d8 flysky flysky-afhds futaba", HOPPING_2G4, -5),
    **list_simulated_links("spektrum-dsmx-11 spektrum-dsmx-22 spektrum-dsm2", HOPPING_2G4, -5),
    **list_simulated_links("crossfire expresslrs-900-fsk-1000 mlrs-900-fsk", HOPPING_SUB_GHZ, -5),
    **list_simulated_links("sik", HOPPING_SIK, -5),
}


def apply_clock_error(transmitter, clock_ratio):
    """Return `transmitter` with its waveforms stretched. A scene applies its clock error to their starts only."""
    waveforms = [replace(item, sample_rate=item.sample_rate / clock_ratio) for item in transmitter.waveforms]
    return replace(transmitter, waveforms=waveforms)


def create_scene(link_name, snr_db, condition_name="quiet", *, seed, sample_rate=None, duration_s=DEADLINE_S):
    """Return a scene whose first transmitter is the link. One seed gives one link at every SNR and condition."""
    link = LINKS[link_name]
    condition = CONDITIONS[condition_name]
    sample_rate = sample_rate or link.band.sample_rate
    rng = np.random.default_rng([seed, zlib.crc32(link_name.encode())])
    channel_hz = 1e6 * rng.uniform(*rng.choice(link.band.ranges_mhz))
    max_offset_hz = link.max_tuning_offset_hz * min(1, sample_rate / link.band.sample_rate) ** 2
    center_hz = channel_hz + rng.uniform(-1, 1) * max_offset_hz
    receiver = replace(ReceiverModel.draw_random(rng, sample_rate), clock_ppm=rng.choice([-1, 1]) * CLOCK_ERROR_PPM)
    sample_format = str(rng.choice(["cs8", "cu8"]))
    scene_seed = int(rng.integers(2**31))

    transmitters = [
        apply_clock_error(end if condition.has_multipath else replace(end, multipath=Multipath()), receiver.clock_ratio)
        for end in link.create_transmitters(ExactClockContext(rng, duration_s, channel_hz, sample_rate), snr_db)
    ]
    if condition.has_interferers:
        context = SceneContext(rng, duration_s, center_hz, sample_rate)
        for name in link.band.interferer_names:
            transmitters += SIGNALS[name](context, snr_db + INTERFERER_EXCESS_DB)
    peak_db = max(
        item.snr_db + 10 * np.log10(min(1, item.waveforms[0].width_hz / sample_rate)) for item in transmitters
    )
    receiver = replace(receiver.with_headroom(peak_db + HEADROOM_DB), sample_format=sample_format)
    spur_count = SPUR_COUNT * condition.has_spurs
    return ScrambledScene(
        transmitters, receiver, center_hz=center_hz, duration_s=duration_s, seed=scene_seed, spur_count=spur_count
    )
