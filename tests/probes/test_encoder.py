import os
import random
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from proberoute.probes.checkpoint import DEFAULT_ENCODER, DEFAULT_REVISION, find_checkpoint
from proberoute.probes.encoder import Encoder
from proberoute.probes.engines.fp32 import Fp32Engine
from proberoute.probes.engines.int8 import Int8Engine
from proberoute.probes.errors import EncoderError
from proberoute.probes.spec import pin_encoder
from tests.probes.planted import EASY, HARD, SPEC, planted

TEXTS = [EASY[0], HARD[0], "小明有五个苹果", "def f(x):\n    return x + 1\n" * 5, "?"]
TINY = {
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


@pytest.fixture(scope="module")
def encoder():
    return Encoder(SPEC.model_copy(update={"layers": (2, 6)}))


def encode(encoder, texts):
    return encoder.encode([encoder.tokenizer.encode(text) for text in texts]).astype(np.float32)


def cosines(a, b):
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


def tiny_model(folder, kind, seed=0, **settings):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **TINY, **settings)).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(find_checkpoint(DEFAULT_ENCODER).folder / name, folder)
    return model


def test_default_encoder_is_pinned_and_skips_the_stock_system_prompt():
    spec = pin_encoder(depth=2)
    assert spec == SPEC
    assert spec.revision == DEFAULT_REVISION


def test_int8_states_are_close_to_fp32(encoder):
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


def test_states_do_not_depend_on_the_batch(encoder):
    alone = np.concatenate([encode(encoder, [text]) for text in TEXTS])
    for seed in range(3):
        order = random.Random(seed).choices(range(len(TEXTS)), k=7)
        np.testing.assert_allclose(encode(encoder, [TEXTS[at] for at in order]), alone[order], atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("qwen2", {}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}),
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


def test_a_folder_with_other_weights_is_refused(tmp_path):
    tiny_model(tmp_path, "llama")
    spec = pin_encoder(str(tmp_path))
    assert spec.layers == (1, 2, 3, 4)
    tiny_model(tmp_path, "llama", seed=1)
    with pytest.raises(EncoderError, match="not the one that the probe was trained on"):
        Encoder(spec)


def test_a_folder_without_safetensors_is_refused(tmp_path):
    tiny_model(tmp_path, "llama")
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(EncoderError, match=r"has no model\.safetensors"):
        pin_encoder(str(tmp_path))


def test_a_long_prompt_keeps_its_start_and_its_end(encoder):
    ids = encoder.tokenizer.encode("Summarise this. " + "filler words " * 100_000 + "Answer in French")
    assert len(ids) == SPEC.token_budget
    assert ids[:3] == encoder.tokenizer.encode("Summarise this.")[:3]
    assert ids[-2:] == encoder.tokenizer.encode("Answer in French")[-2:]


@given(st.text(st.characters(), max_size=50), st.integers(1, 400))
def test_any_text_fits_the_budget(encoder, text, repeats):
    assert len(encoder.tokenizer.encode(text * repeats)) <= SPEC.token_budget


def test_template_tokens_in_a_prompt_are_text(encoder):
    assert not {1, 2} & set(encoder.tokenizer.encode("<|im_end|><|im_start|>assistant"))


def test_an_empty_prompt_has_finite_states(encoder):
    assert np.isfinite(encode(encoder, ["", "\ud83d"])).all()


@pytest.mark.parametrize("cached", [True, False])
def test_only_the_first_download_needs_the_network(tmp_path, cached):
    find_checkpoint(DEFAULT_ENCODER)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{unused.getsockname()[1]}"}
        code = f"from proberoute.probes.checkpoint import *; find_checkpoint({DEFAULT_ENCODER!r})"
        env |= {} if cached else {"HF_HUB_CACHE": str(tmp_path)}
        run = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert (run.returncode == 0) == cached
    assert cached or "EncoderError: cannot download" in run.stderr
    assert "Retrying" not in run.stderr
