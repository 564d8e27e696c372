"""The engine for GPUs and other architectures. The last two tests need CUDA."""

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch

from benchmarks.gpu import starter_on
from proberoute.probes.encoder import Encoder
from proberoute.probes.engines.fp32 import Fp32Engine
from proberoute.probes.engines.int8 import Int8Engine
from proberoute.probes.errors import EncoderError
from proberoute.probes.spec import pin_encoder
from tests.probes.planted import EASY, HARD, SPEC, planted
from tests.probes.test_encoder import TEXTS, encode
from tests.probes.tiny import IDS, cosines, from_transformers, tiny_llama, tiny_model


def test_int8_states_are_close_to_fp32():
    encoder = Encoder(SPEC.model_copy(update={"layers": (2, 6)}))
    exact = Encoder(encoder.spec)
    exact.engine = Fp32Engine(exact.checkpoint, exact.spec)
    assert torch.cuda.is_available() or isinstance(encoder.engine, Int8Engine)
    assert cosines(encode(encoder, TEXTS), encode(exact, TEXTS)).min() > 0.99


def test_a_probe_trained_in_int8_holds_on_the_engine_that_a_gpu_gets():
    probe, texts = planted(), [*EASY, *HARD]
    on_gpu = Encoder(probe.card.encoder, probe.fingerprint)
    on_gpu.engine = on_gpu.local_engine("cuda" if torch.cuda.is_available() else "cpu:0")
    assert isinstance(on_gpu.engine, Fp32Engine)
    assert not on_gpu.engine.exact_weights  # or a probe trained here would be exported unrounded
    prediction = probe.predict_from_states(encode(on_gpu, texts), texts)
    assert prediction.familiar.mean() > 0.9
    np.testing.assert_allclose(prediction.p_success, probe.predict(texts).p_success, atol=0.02)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3", {"head_dim": 32}),
        ("gemma2", {"head_dim": 32}),
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("opt", {"ffn_dim": 128, "word_embed_proj_dim": 64}),
    ],
)
def test_any_causal_model_in_a_folder_gives_its_own_hidden_states(tmp_path, kind, settings):
    model = tiny_model(tmp_path, kind, **settings)
    encoder = Encoder(pin_encoder(str(tmp_path), depth=2))
    short, long = [5, 6, 7], list(range(100, 140))
    with torch.no_grad():
        expected = torch.cat(model(torch.tensor([short]), output_hidden_states=True).hidden_states[1:3])
    states = encoder.engine.run([long, short])[1]
    assert np.linalg.norm(states - expected.numpy()) < 0.03 * np.linalg.norm(expected.numpy())


def test_a_model_that_looks_ahead_is_refused_because_its_states_would_depend_on_the_batch(tmp_path):
    tiny_model(tmp_path, "electra", initializer_range=0.1)
    with pytest.raises(EncoderError, match="not a causal language model"):
        Encoder(pin_encoder(str(tmp_path), depth=2)).known_states()


def test_exact_weights_are_run_unrounded(tmp_path):
    tiny_llama(tmp_path)
    encoder, expected = Encoder(pin_encoder(str(tmp_path), 2), exact_weights=True), from_transformers("llama")
    np.testing.assert_allclose(encoder.engine.run([IDS])[0][-1, -1], expected["state"], atol=2e-3)
    np.testing.assert_allclose(encoder.decoder.last_logits(IDS, 2)[-1, :32], expected["logits"], atol=2e-3)


@pytest.fixture(scope="module")
def on_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return starter_on("cuda")


@pytest.mark.parametrize(("device", "tolerance"), [("cpu:0", 1e-3), ("cpu", 0.05)], ids=["fp32", "int8"])
def test_cuda_passes_the_fingerprint_and_agrees_with_the_cpu(on_gpu, device, tolerance):
    expected = starter_on(device).predict(TEXTS).p_success
    np.testing.assert_allclose(on_gpu.predict(TEXTS).p_success, expected, atol=tolerance)


def test_a_prediction_on_cuda_does_not_depend_on_its_neighbours(on_gpu):
    alone = np.vstack([on_gpu.predict([text]).p_success for text in TEXTS])
    np.testing.assert_allclose(on_gpu.predict(TEXTS).p_success, alone, atol=1e-3)
