from contextlib import nullcontext
from unittest.mock import patch

import joblib
import numpy as np
import pytest
import torch

from dronewatch.acoustic.features import SAMPLE_RATE
from dronewatch.inference.audio_model import (
    AUDIO_MODEL_FILE,
    CEPSTRA_SHAPE,
    FEATURE_SPEC,
    FUSION_MODEL_FILE,
    HARMONICS_SHAPE,
    RF_SEQUENCE_SHAPE,
    STATE_SIZE,
    AudioModel,
)
from dronewatch.inference.bundle import Manifest, write_bundle
from dronewatch.sim.audio_synthesis import synthesise_multirotor, synthesise_tonal_decoy
from dronewatch.training.audio_dataset import CLASSES, SIMULATED_CLIP_INDEX, Clip
from dronewatch.training.audio_model import Corpus, create_input_getter
from dronewatch.training.networks import AudioNetwork, FusionNetwork, PaperNetwork, export_onnx
from dronewatch.training.training_loop import predict_log_odds

CLIP_COUNT = 12


@pytest.fixture(scope="module")
def corpus():
    """Clips that alternate between noise and a multirotor. Clips 10 and 11 are in the groups of clips 0 and 1."""
    rng = np.random.default_rng(0)
    sample_count = 3 * SAMPLE_RATE
    clips = []
    for index in range(CLIP_COUNT):
        signal = synthesise_multirotor(rng, sample_count) if index % 2 else rng.normal(size=sample_count)
        decoy = synthesise_tonal_decoy(rng, sample_count)
        if index % 4 == 0:
            signal += 10 * decoy
        clips.append(
            Clip(
                path=f"{index}.wav",
                label=CLASSES[index % 2],
                detail="",
                source=f"source {index // 4}",
                group=f"group {index % 10}",
                flags="",
                samples=(3000 * signal / signal.std()).clip(-32000, 32000).astype(np.int16),
            )
        )
    with joblib.parallel_config("sequential"):
        return Corpus.from_clips(clips, mixture_count=400)


def disable_half_precision():
    """Return a context in which training uses float32. bfloat16 is slow on a CPU that emulates it."""
    return patch.object(torch, "autocast", lambda *arguments, **options: nullcontext())


@pytest.fixture(scope="module")
def audio_network(corpus):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    network = AudioNetwork(len(CLASSES))
    with (
        disable_half_precision(),
        patch.multiple("dronewatch.training.training_loop", _BATCH_SIZE=32, _MINED_ROWS_PER_BATCH=4),
    ):
        corpus.train_network(network, np.zeros(CLIP_COUNT, bool), step_count=30)
    return network


def predict_original_windows(network, corpus):
    return predict_log_odds(network, create_input_getter(corpus.original_windows), np.arange(corpus.original_count))


def test_training_excludes_groups_of_held_out_clips(corpus):
    with patch("dronewatch.training.audio_model.fit_network", autospec=True) as fit_network:
        corpus.train_network(None, np.arange(CLIP_COUNT) < 4, step_count=1)
    row_indices = fit_network.call_args.args[3]
    assert set(corpus.windows.clip_indices[row_indices].ravel()) == {SIMULATED_CLIP_INDEX, 4, 5, 6, 7, 8, 9}


def test_half_precision_gradients_match_single_precision(corpus):
    row_indices = np.arange(0, corpus.original_count, corpus.original_count // 16)
    inputs = create_input_getter(corpus.original_windows)(row_indices)
    labels = torch.from_numpy(corpus.original_windows.labels[row_indices])

    def compute_convolution_gradients():
        torch.manual_seed(0)
        network = AudioNetwork(len(CLASSES))
        torch.nn.functional.cross_entropy(network(*inputs)[0], labels).backward()
        return [module.weight.grad.flatten() for module in network.modules() if isinstance(module, torch.nn.Conv2d)]

    actual = compute_convolution_gradients()
    with disable_half_precision():
        expected = compute_convolution_gradients()
    similarities = [float(torch.cosine_similarity(*pair, dim=0)) for pair in zip(actual, expected, strict=True)]
    assert min(similarities) > 0.9


def test_trained_network_scores_multirotors_above_noise(corpus, audio_network):
    log_odds, _ = predict_original_windows(audio_network, corpus)
    labels = corpus.original_windows.labels
    assert np.median(log_odds[labels == 1, 0]) > np.percentile(log_odds[labels == 0, 0], 75)


def test_exported_bundle_matches_torch(corpus, audio_network, tmp_path):
    torch.manual_seed(0)
    fusion_network = FusionNetwork(PaperNetwork(RF_SEQUENCE_SHAPE[1], 2), audio_network.classifier).eval()
    thresholds = dict.fromkeys((*CLASSES[1:], "fusion", "least_sound", "least_radio"), 0)
    manifest = Manifest(
        task="sound", feature_spec=FEATURE_SPEC, classes=CLASSES, thresholds=thresholds, training_data=()
    )
    audio_inputs = {"cepstra": CEPSTRA_SHAPE, "lines": HARMONICS_SHAPE}
    fusion_inputs = {"slices": RF_SEQUENCE_SHAPE, "state": (STATE_SIZE,)}
    onnx_models = {
        AUDIO_MODEL_FILE: export_onnx(audio_network, audio_inputs, ("logits", "state")),
        FUSION_MODEL_FILE: export_onnx(fusion_network, fusion_inputs, ("logits", "radio")),
    }
    write_bundle(tmp_path, manifest, onnx_models)
    model = AudioModel(tmp_path)

    expected_log_odds, states = predict_original_windows(audio_network, corpus)
    cepstra, harmonics = create_input_getter(corpus.original_windows)(np.arange(corpus.original_count))
    np.testing.assert_allclose(model.score_windows(cepstra.numpy(), harmonics.numpy())[0], expected_log_odds, atol=1e-3)

    rf_sequences = torch.randn(5, *RF_SEQUENCE_SHAPE)
    expected_logits = fusion_network(rf_sequences, torch.from_numpy(states[[0] * 5]))[0].detach().numpy()
    fused_log_odds = model.score_fusion(rf_sequences.numpy(), states[0]).fused_log_odds
    np.testing.assert_allclose(fused_log_odds, expected_logits[:, 1] - expected_logits[:, 0], atol=1e-4)
