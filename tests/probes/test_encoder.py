import json
import os
import random
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from proberoute.probes.checkpoint import DEFAULT_ENCODER, DEFAULT_REVISION, find_checkpoint
from proberoute.probes.encoder import Encoder
from proberoute.probes.engines.llama_weights import to_int8
from proberoute.probes.errors import EncoderError
from proberoute.probes.spec import pin_encoder
from tests.probes.planted import EASY, HARD, SPEC
from tests.probes.tiny import IDS, VARIANTS, from_transformers, tiny_llama

TEXTS = [EASY[0], HARD[0], "小明有五个苹果", "def f(x):\n    return x + 1\n" * 5, "?"]


@pytest.fixture(scope="module")
def encoder():
    return Encoder(SPEC.model_copy(update={"layers": (2, 6)}))


def encode(encoder, texts):
    return encoder.encode([encoder.tokenizer.encode(text) for text in texts]).astype(np.float32)


@pytest.fixture
def without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delenv("PROBEROUTE_DEVICE", raising=False)


def test_default_encoder_is_pinned_and_skips_the_stock_system_prompt():
    spec = pin_encoder(depth=2)
    assert spec == SPEC
    assert spec.revision == DEFAULT_REVISION


def test_states_do_not_depend_on_the_batch(encoder):
    alone = np.concatenate([encode(encoder, [text]) for text in TEXTS])
    for seed in range(3):
        order = random.Random(seed).choices(range(len(TEXTS)), k=7)
        np.testing.assert_allclose(encode(encoder, [TEXTS[at] for at in order]), alone[order], atol=1e-3)


def test_a_token_has_the_same_states_whether_or_not_the_opening_was_read_before():
    ids = [*SPEC.opening, 400, 500, 600]
    deep = SPEC.model_copy(update={"layers": (1, 7)})  # more blocks than one session holds
    with_opening, without = (
        Encoder(spec).engine.run([ids, ids[:2], list(SPEC.opening)])
        for spec in (deep, deep.model_copy(update={"opening": (9,)}))
    )
    for ours, expected in zip(with_opening, without, strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-3)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_llama_or_qwen2_needs_no_torch_to_give_what_transformers_gives(tmp_path, variant, without_torch):
    tiny_llama(tmp_path, **VARIANTS[variant])
    encoder = Encoder(pin_encoder(str(tmp_path), depth=2))
    ours = {
        "state": encoder.engine.run([IDS])[0][-1, -1],
        "logits": encoder.decoder.last_logits(IDS, 2)[-1, :32],
    }
    for name, expected in from_transformers(variant).items():
        assert np.linalg.norm(ours[name] - expected) < 0.15 * np.linalg.norm(
            expected
        )  # variants differ by 0.5


@pytest.mark.parametrize(("kind", "device"), [("gemma2", "cpu"), ("llama", "cuda")])
def test_what_needs_torch_says_what_to_install(tmp_path, monkeypatch, without_torch, kind, device):
    tiny_llama(tmp_path, model_type=kind)
    monkeypatch.setenv("PROBEROUTE_DEVICE", device)
    with pytest.raises(EncoderError, match=r"^.*needs torch.*pip install torch transformers$"):
        Encoder(pin_encoder(str(tmp_path))).known_states()


def test_a_machine_with_a_gpu_but_no_torch_runs_on_its_cpu(monkeypatch, without_torch, caplog):
    monkeypatch.setattr(shutil, "which", lambda program: f"/usr/bin/{program}")
    assert np.isfinite(Encoder(SPEC).known_states()).all()
    assert "pip install torch" in caplog.text


@pytest.mark.parametrize(
    ("template", "closing"),
    [
        (None, "\n"),
        ("{{ bos_token }}{{ messages[0].content }}\n  {% generation %}\nA:{% endgeneration %}", "\nA:"),
        ([{"name": "default", "template": "{{ bos_token + messages[0].content }}?"}], "?"),
    ],
)
def test_the_prompt_stands_in_the_models_own_template(tmp_path, template, closing):
    tiny_llama(tmp_path)
    settings = {"bos_token": {"content": "<|im_start|>"}, "chat_template": template}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    spec = pin_encoder(str(tmp_path))
    assert (spec.opening, list(spec.closing)) == ((1,), Encoder(spec).tokenizer.with_offsets(closing, 9)[0])


def test_a_template_cannot_run_code(tmp_path):
    tiny_llama(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ raise_exception.__globals__.keys() }}")
    with pytest.raises(EncoderError, match="unsafe"):
        pin_encoder(str(tmp_path))


@given(st.integers(0, 1000), st.booleans())
def test_rounded_weights_cannot_overflow_the_sums_of_avx2(seed, finely):
    weights = np.random.default_rng(seed).standard_cauchy((64, 64)).astype(np.float32)
    assert np.abs(to_int8(weights, finely)[0].reshape(-1, 2).sum(axis=1)).max() <= 128


def test_a_folder_with_other_weights_is_refused(tmp_path):
    tiny_llama(tmp_path)
    spec = pin_encoder(str(tmp_path))
    assert spec.layers == (1, 2, 3, 4)
    tiny_llama(tmp_path, seed=1)
    with pytest.raises(EncoderError, match="not the one that the probe was trained on"):
        Encoder(spec)


def test_a_folder_without_safetensors_is_refused(tmp_path):
    tiny_llama(tmp_path)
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
