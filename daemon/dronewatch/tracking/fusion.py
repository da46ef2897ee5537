"""The stage that detects a drone when RF and audio are each too weak to be detected alone."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import compress

import numpy as np

from dronewatch.acoustic.score_integration import INTEGRATION_WINDOW_COUNT, integrate_log_odds
from dronewatch.dsp.arrays import Array, Float32
from dronewatch.inference.audio_model import AudioModel
from dronewatch.inference.custom_model import CustomModel
from dronewatch.messages import RadioSignal, Sound
from dronewatch.results import (
    HOPPING_TOLERANCE_HZ,
    AudioFusionInput,
    Detection,
    EpochResult,
    FusionFeatureVector,
    RfFusionInput,
    SourceContext,
    create_radio_signal,
)
from dronewatch.rf.fusion_features import stack_emitter_sequences
from dronewatch.tracking.candidate_fusion import CandidateSelector
from dronewatch.tracking.stage import StageOutput
from dronewatch.units import format_hz, format_seconds

FUSION_LABEL = "drone"  # of the built-in network

_WINDOW_S = 1.0  # an audio window is paired with the bursts of the same interval
_MAX_BUFFERED_VECTORS = 1024
_RECEIVER_INDEX_BITS = 8  # appended to an emitter index, to make it unique among all receivers
_NO_BURST_LOG_ODDS = -3.0  # of a window without RF bursts
# A row of log-odds has the columns of `integrate_fused_log_odds`, and then one for each custom label.
_BUILT_IN_COLUMN_COUNT = 3
_AUDIO_COLUMN = 2
_CONFIDENCE = 0.9
# The range of one transmitter's bursts, relative to their median. Two packets can merge into one burst, and fading
# changes the level.
_MAX_WIDTH_RATIO = 2.0
_MAX_DURATION_RATIO = 2.5
_MIN_SIZE_RATIO = 0.7
_MIN_SNR_RATIO = 0.25


class FusionDetector:
    """Runs the fusion networks on each audio window, paired with each RF emitter of the same interval.

    A link under the noise has no bursts for the networks, so its candidates are paired with the audio score directly.
    """

    def __init__(self, model: AudioModel, custom_models: Sequence[CustomModel] = ()) -> None:
        self._model = model
        self._custom_models = [custom for custom in custom_models if custom.settings.fusion_thresholds]
        threshold_tables = [custom.settings.fusion_thresholds for custom in self._custom_models]
        self._custom_labels = [label for table in threshold_tables for label in table]
        self._custom_thresholds = [threshold for table in threshold_tables for threshold in table.values()]
        self._receiver_indices: dict[str, int] = {}
        # Each with the node time at which its burst started.
        self._vectors: deque[tuple[float, FusionFeatureVector]] = deque(maxlen=_MAX_BUFFERED_VECTORS)
        self._recent_log_odds: deque[Array] = deque(maxlen=INTEGRATION_WINDOW_COUNT)
        self._candidate_selector = CandidateSelector()
        self._ignored_count = 0

    def process_result(self, result: EpochResult, context: SourceContext, ignored: Sequence[Detection]) -> StageOutput:
        """The emitters of `ignored` are excluded, so that none of them raises an alert under another label."""
        match result.fusion_input:
            case RfFusionInput(feature_vectors=feature_vectors, candidates=candidates):
                self._add_rf_features(feature_vectors, context)
                self._candidate_selector.add_candidates(candidates, context.clock_offset_s + result.end_s)
            case AudioFusionInput() as window:
                detection = self._process_window(window, result, context, ignored)
                detection = detection or self._fuse_candidate(window, result, context, ignored)
                if detection:
                    return StageOutput([detection])
        return StageOutput()

    def _add_rf_features(self, feature_vectors: Iterable[FusionFeatureVector], context: SourceContext) -> None:
        receiver_index = self._receiver_indices.setdefault(context.name, len(self._receiver_indices))
        for vector in feature_vectors:
            start_s = context.clock_offset_s + vector.burst["start_s"]
            emitter_index = vector.emitter_index << _RECEIVER_INDEX_BITS | receiver_index
            self._vectors.append((start_s, vector._replace(emitter_index=emitter_index)))

    def _process_window(
        self, window: AudioFusionInput, result: EpochResult, context: SourceContext, ignored: Sequence[Detection]
    ) -> Detection | None:
        """Score `window`, and return a detection if the integrated log-odds exceed a threshold."""
        is_audio_ignored = any("acoustic" in detection.sensors for detection in ignored)
        if window.state is None or window.cepstra is None or is_audio_ignored:
            self._recent_log_odds.clear()
            return None
        if len(ignored) > self._ignored_count:  # the earlier log-odds include the newly ignored emitter
            self._recent_log_odds.clear()
        self._ignored_count = len(ignored)

        vectors = self._select_vectors(context.clock_offset_s + result.end_s, ignored)
        latest_vectors, sequences = stack_emitter_sequences(vectors)
        if not latest_vectors:
            custom_row = [_NO_BURST_LOG_ODDS] * len(self._custom_labels)
            self._recent_log_odds.append(np.r_[_NO_BURST_LOG_ODDS, _NO_BURST_LOG_ODDS, window.log_odds, custom_row])
            return None
        scores = self._model.score_fusion(sequences, window.state)
        custom_log_odds = self._score_custom_models(sequences, window.cepstra)
        best_index = int(np.argmax(scores.rf_log_odds))
        self._recent_log_odds.append(
            np.r_[
                scores.fused_log_odds[best_index],
                scores.rf_log_odds[best_index],
                window.log_odds,
                custom_log_odds.max(axis=0),
            ]
        )

        history = np.array(self._recent_log_odds)
        margins = integrate_log_odds(history[:, _BUILT_IN_COLUMN_COUNT:])[-1] - self._custom_thresholds
        if margins.max(initial=0) > 0:
            label_index = int(np.argmax(margins))
            label = self._custom_labels[label_index]
            best_index = int(np.argmax(custom_log_odds[:, label_index]))
            description = f"sound together with radio bursts of the custom class {label}"
        elif self._exceeds_built_in_threshold(history[:, :_BUILT_IN_COLUMN_COUNT]):
            label = FUSION_LABEL
            description = "faint rotor sound together with radio bursts like a drone link's"
        else:
            return None
        burst = latest_vectors[best_index].burst
        extent = f"{format_hz(burst['width_hz'], digits=2)} wide, {format_seconds(burst['duration_s'])} long"
        signal = create_radio_signal(burst["center_hz"], burst["width_hz"], burst["snr"])
        return _create_detection(label, f"{description} ({extent})", signal, window, result)

    def _fuse_candidate(
        self, window: AudioFusionInput, result: EpochResult, context: SourceContext, ignored: Sequence[Detection]
    ) -> Detection | None:
        """Return a detection if the integrated audio log-odds exceed their minimum, and a candidate is significant."""
        if not self._recent_log_odds:  # the audio is silent or ignored
            return None
        if integrate_log_odds(np.array(self._recent_log_odds))[-1, _AUDIO_COLUMN] <= self._model.min_audio_log_odds:
            return None
        link = self._candidate_selector.select_candidate(context.clock_offset_s + result.end_s, ignored)
        if link is None:
            return None
        reason = f"faint rotor sound together with a probable {link.label} link under the noise"
        return _create_detection(FUSION_LABEL, reason, link.signal, window, result)

    def _select_vectors(self, end_s: float, ignored: Sequence[Detection]) -> list[FusionFeatureVector]:
        """Return the vectors of the window that ends at node time `end_s`, except those of ignored emitters."""
        vectors = [vector for start_s, vector in self._vectors if end_s - _WINDOW_S <= start_s <= end_s]
        for detection in ignored:
            vectors = _exclude_emitter(vectors, detection)
        return vectors

    def _score_custom_models(self, sequences: Float32, cepstra: Float32) -> Array:
        """Return log-odds of shape (emitters, custom labels)."""
        columns = [custom_model.score_fusion(sequences, cepstra) for custom_model in self._custom_models]
        return np.hstack([np.zeros((len(sequences), 0)), *columns])

    def _exceeds_built_in_threshold(self, log_odds: Array) -> bool:
        model = self._model
        integrated = integrate_fused_log_odds(log_odds, model.min_rf_log_odds, model.min_audio_log_odds)
        return bool(integrated[-1] > model.fusion_threshold)


def integrate_fused_log_odds(scores: Array, min_rf_log_odds: float, min_audio_log_odds: float) -> Array:
    """Return the integrated fused log-odds after each window, or -inf where either sensor is below its minimum.

    `scores`, shape (windows, 3), are the log-odds from both sensors, from RF alone and from audio alone.
    """
    fused, rf, audio = integrate_log_odds(scores).T
    return np.where((rf > min_rf_log_odds) & (audio > min_audio_log_odds), fused, -np.inf)


def _create_detection(
    label: str, reason: str, signal: RadioSignal | None, window: AudioFusionInput, result: EpochResult
) -> Detection:
    return Detection(
        label=label,
        kind="aircraft",
        sensors=("rf", "acoustic"),
        confidence=_CONFIDENCE,
        reason=reason,
        offset_s=result.end_s,
        signal=signal,
        sound=Sound(label=label, drone_score=round(window.drone_score, 3), level_dbfs=result.level_dbfs),
    )


def _exclude_emitter(vectors: list[FusionFeatureVector], detection: Detection) -> list[FusionFeatureVector]:
    """Return `vectors` without the bursts that the transmitter of an RF `detection` could have sent."""
    signal = detection.signal
    is_located = bool(detection.spans) or math.isfinite(detection.association_tolerance_hz)
    if signal is None or not is_located or not vectors:
        return vectors
    bursts = np.array([vector.burst for vector in vectors])
    is_match = np.abs(bursts["center_hz"] - signal.center_hz) <= detection.association_tolerance_hz
    if detection.association_tolerance_hz >= HOPPING_TOLERANCE_HZ:
        width_ratios = bursts["width_hz"] / signal.bandwidth_hz
        durations_s = [span.duration_s for span in detection.spans]  # a link under the noise may have none
        duration_ratios = bursts["duration_s"] / np.median(durations_s) if durations_s else np.zeros(len(bursts))
        is_match &= (width_ratios <= _MAX_WIDTH_RATIO) & (duration_ratios <= _MAX_DURATION_RATIO)
        # A collision shortens a burst, and the passband's edge narrows it. A fragment retains only its level.
        has_similar_snr = bursts["snr"] >= _MIN_SNR_RATIO * 10 ** ((signal.snr_db or 0.0) / 10)
        is_match &= (width_ratios >= _MIN_SIZE_RATIO) | (duration_ratios >= _MIN_SIZE_RATIO) | has_similar_snr
    return list(compress(vectors, ~is_match))
