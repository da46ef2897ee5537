"""Compilation of the RF kernels and planning of the FFTs before capture starts, when the delay would lose samples."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from dronewatch.dsp.fft import get_fast_fft_size, get_fft_plan
from dronewatch.dsp.modulation import compute_mean_spectrum, compute_zadoff_chu_peak
from dronewatch.dsp.sample_formats import estimate_clipped_fraction, from_complex, is_constant, to_complex
from dronewatch.dsp.stft import ENVELOPE_SAMPLES, Spectrogram, StftGeometry
from dronewatch.rf.burst_features import (
    MAX_SNIPPET_ROWS,
    ClassifierInput,
    compute_burst_features,
)
from dronewatch.rf.channeliser import warm_up_channeliser
from dronewatch.rf.detectors.base import DetectorContext, RfModels
from dronewatch.rf.detectors.registry import load_detector_specs
from dronewatch.rf.emitters import EmitterTable
from dronewatch.rf.fusion_features import compute_fusion_features
from dronewatch.rf.ofdm_features import LTE_SYMBOL_S, PrefixStrengths, compute_zadoff_chu_strengths
from dronewatch.rf.segmentation.region_growing import BOX_DTYPE, measure_continuous_bands
from dronewatch.rf.snippet import IqSnippet

_MIN_FFT_SIZE = 4
# Exceeds the longest baseband of the burst features.
_MAX_BASEBAND_FFT_SIZE = 1 << 13
# The frame sizes of the burst features' mean spectra.
_SPECTRUM_FFT_SIZES = (64, 256, 1024)
# The Zadoff-Chu search pads a band's subcarriers by this ratio. The narrowest OFDM band has 40 subcarriers.
_ZADOFF_CHU_PADDING = 1.5
_MIN_ZADOFF_CHU_FFT_SIZE = 40
# Wide enough for the OFDM features to be computed.
_SNIPPET_WIDTH_HZ = 9e6


def warm_up_rf_kernels(geometry: StftGeometry, models: RfModels, dtypes: Sequence[np.dtype]) -> None:
    """Run the kernels and FFT sizes that processing noise does not reach, for each of the source's possible `dtypes`.

    FFT plans are cached for the calling thread.
    """
    for dtype in dtypes:
        _warm_up_sample_format(geometry, dtype)
    _plan_feature_transforms(geometry)
    _warm_up_features(geometry, dtypes[0])
    _warm_up_segmentation(geometry)
    family_count = len(models.family_model.families)
    EmitterTable(family_count).find_settled_bursts(np.zeros(0, np.int64), np.zeros(family_count, bool), 0.0)
    context = DetectorContext(geometry, models, Counter())
    for spec in load_detector_specs():
        if spec.warm_up_kernels:
            spec.warm_up_kernels(context, dtypes)


def _warm_up_sample_format(geometry: StftGeometry, dtype: np.dtype) -> None:
    samples = np.zeros((geometry.row_samples, 2), dtype)
    power = np.zeros((1, geometry.bin_count), np.float32)
    envelope = np.zeros(len(samples) // ENVELOPE_SAMPLES, np.float32)
    Spectrogram(geometry.bin_count).compute_power(samples, power, envelope)
    IqSnippet(samples, geometry.sample_rate, 0.0, geometry.sample_rate).compute_spectrum(len(samples))
    to_complex(samples)
    is_constant(samples)
    estimate_clipped_fraction(samples)
    warm_up_channeliser(geometry, dtype)


def _plan_feature_transforms(geometry: StftGeometry) -> None:
    """Plan every fast FFT size that the burst features can request."""
    max_snippet_size = MAX_SNIPPET_ROWS * geometry.row_samples
    max_zadoff_chu_size = 2 * geometry.sample_rate * LTE_SYMBOL_S
    size = _MIN_FFT_SIZE
    while size <= max_snippet_size:
        get_fft_plan("forward", size)
        if size <= _MAX_BASEBAND_FFT_SIZE:
            get_fft_plan("inverse", size)
            for spectrum_size in _SPECTRUM_FFT_SIZES:
                compute_mean_spectrum(np.ones(size, np.complex64), spectrum_size)
        if _MIN_ZADOFF_CHU_FFT_SIZE <= size <= max_zadoff_chu_size:
            compute_zadoff_chu_peak(np.ones((1, int(size / _ZADOFF_CHU_PADDING)), np.complex64))
        size = get_fast_fft_size(size + 1)


def _warm_up_features(geometry: StftGeometry, dtype: np.dtype) -> None:
    sample_count = MAX_SNIPPET_ROWS * geometry.row_samples
    noise = 0.1 * np.random.default_rng(0).standard_normal(2 * sample_count, np.float32)
    samples = from_complex(noise.view(np.complex64), dtype)
    snippet = IqSnippet(samples, geometry.sample_rate, 0.0, min(geometry.sample_rate, _SNIPPET_WIDTH_HZ))
    compute_zadoff_chu_strengths(snippet, snippet, PrefixStrengths(), envelope_variance=1.0)
    compute_burst_features(ClassifierInput(snippet, duration_s=1e-3, snr=1.0, row_samples=geometry.row_samples))
    compute_fusion_features(snippet, scalar_features=[])


def _warm_up_segmentation(geometry: StftGeometry) -> None:
    floor_powers = np.ones(geometry.bin_count, np.float32)
    measure_continuous_bands(floor_powers, 1.0, np.array([(0, 8)]), 1, np.zeros(1, BOX_DTYPE))
