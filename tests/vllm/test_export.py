import json
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from proberoute.cli.app import app
from proberoute.lab.export import export_encoder
from proberoute.lab.train import encoder_to_train_on
from proberoute.learn.features import cached_states
from proberoute.learn.fit import fit_probe
from proberoute.probes.checkpoint import find_checkpoint
from proberoute.probes.encoder import Encoder
from proberoute.probes.engines.vllm import EncoderServer
from proberoute.probes.errors import EncoderError
from proberoute.probes.folder import load_probe
from proberoute.probes.shipped import STARTER_PROBE
from proberoute.probes.spec import pin_encoder
from tests.probes.planted import EASY, HARD, SPEC, TRAINING_EASY, TRAINING_HARD, examples_of
from tests.probes.tiny import cosines, needs_torch, tiny_llama, tiny_model
from tests.server.mock_backend import MockBackend
from tests.vllm.recordings import pooling_files, states


class ExportServer(MockBackend):
    """Serves an export as vLLM does, on transformers."""

    def __init__(self, folder):
        from transformers import AutoModel

        super().__init__("encoder")
        self._model, loading = AutoModel.from_pretrained(folder, dtype="float32", output_loading_info=True)
        assert not any(loading.values())

    def outputs(self, batch):
        import torch

        return np.concatenate(
            [self._model(torch.tensor([ids])).last_hidden_state[0].detach().numpy() for ids in batch]
        )

    def _usual(self, seen):
        return states(self.outputs(seen.body["input"]).astype("<f2").tobytes())


def tiny_spec(folder, kind, layers, **settings):
    import torch

    model = tiny_model(folder, kind, initializer_range=0.2, pad_token_id=0, **settings)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(parameter, 0.5, 2)
    model.save_pretrained(folder)
    pinned = {"model": str(folder), "revision": find_checkpoint(str(folder)).revision, "layers": layers}
    return model, SPEC.model_copy(update=pinned)


def test_an_export_of_the_default_encoder_carries_both_layers(tmp_path):
    spec = SPEC.model_copy(update={"layers": (1, 2)})
    export_encoder(spec, tmp_path)
    exported = Encoder(pin_encoder(str(tmp_path)).deepest_only())
    ids = [*spec.opening, *exported.tokenizer.encode(HARD[0])]
    lanes = np.stack(np.split(exported.token_states([ids])[0][0], 2, axis=1))
    assert cosines(lanes, Encoder(spec).token_states([ids])[0]).min() > 0.99


@needs_torch
@pytest.mark.parametrize(
    ("kind", "layers", "settings"),
    [
        ("llama", (1, 3), {"attention_bias": True, "mlp_bias": True}),
        ("llama", (1, 2, 3), {}),
        ("mistral", (2, 3), {}),
        ("qwen2", (3,), {}),
        ("qwen2", (2, 3), {}),
        ("qwen3", (1, 3), {"head_dim": 16}),
        ("phi3", (3,), {}),
        ("gemma2", (3,), {"head_dim": 32}),
        ("gemma3_text", (3,), {"head_dim": 32}),
    ],
)
def test_an_exports_output_is_the_models_own_hidden_states(tmp_path, kind, layers, settings):
    import torch

    model, spec = tiny_spec(tmp_path / "model", kind, layers, **settings)
    export_encoder(spec, tmp_path / "out", exact_weights=True)
    ids = list(range(100, 120))
    with torch.no_grad():
        hidden = model(torch.tensor([ids]), output_hidden_states=True).hidden_states
    expected = np.stack([hidden[layer][0] for layer in layers], axis=1)
    exported = ExportServer(tmp_path / "out").outputs([ids]).reshape(expected.shape)
    assert cosines(exported, expected).min() > 0.9999


@needs_torch
def test_todays_export_gives_what_vllm_gave_and_keeps_prompts_familiar(probe_folder, served, tmp_path):
    printed = (
        CliRunner()
        .invoke(app, ["export", "encoder", "--probe", str(probe_folder), "--out", str(tmp_path)])
        .stdout
    )
    assert f"vllm serve {tmp_path} --runner pooling" in printed
    request, reply = pooling_files(2)
    server = served(ExportServer(tmp_path))
    assert (
        load_probe(probe_folder, EncoderServer(server.url, 60)).predict([*EASY, *HARD]).familiar.mean() > 0.9
    )
    ours = server.outputs(json.loads(request.read_bytes())["input"]).reshape(-1, 576)
    assert (
        cosines(ours, np.frombuffer(reply.read_bytes(), "<f2").reshape(ours.shape).astype(float)).min()
        > 0.999
    )


@needs_torch
def test_the_starter_is_the_default_and_replaces_an_earlier_export(served, tmp_path):
    for options in (["--depth", "1"], []):
        assert CliRunner().invoke(app, ["export", "encoder", *options, "--out", str(tmp_path)]).exit_code == 0
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    local = load_probe(STARTER_PROBE)
    remote = replace(local, server=EncoderServer(served(ExportServer(tmp_path)).url, 60))
    np.testing.assert_allclose(
        remote.predict(HARD[:2]).p_success, local.predict(HARD[:2]).p_success, atol=0.04
    )


@needs_torch
def test_training_on_a_server_reads_its_layer_and_refuses_another(served, tmp_path):
    _, spec = tiny_spec(tmp_path / "model", "qwen3", (1, 2), head_dim=32)
    export_encoder(spec.deepest_only(), tmp_path / "out")
    server = EncoderServer(served(ExportServer(tmp_path / "out")).url, 60)
    texts = [*TRAINING_EASY[:30], *dict.fromkeys(TRAINING_HARD[:30])]
    score = [[text in TRAINING_EASY, True] for text in texts]
    examples = examples_of("ab", texts, score, np.ones((len(texts), 2)))

    with pytest.raises(EncoderError, match="does not give layer 3"):
        fit_probe(examples, encoder_to_train_on(spec.model_copy(update={"layers": (1, 2, 3)}), server))
    probe = fit_probe(examples, encoder_to_train_on(spec, server))
    assert (probe.card.encoder.layers, probe.card.exact_weights) == ((2,), False)
    for either in (probe, replace(probe, server=None)):
        assert (either.predict([EASY[0], HARD[0]]).p_success[:, 0] > 0.5).tolist() == [True, False]
    idle = Encoder(probe.card.encoder)
    cached_states(idle, texts, None)
    assert "engine" in vars(idle)  # the server's states are not passed off as this engine's
    assert fit_probe(examples, idle).card.exact_weights  # the int8 engine does not run a Qwen3


@pytest.mark.parametrize(
    ("kind", "layers", "message"), [("gpt_neox", (2,), "cannot be exported"), ("phi3", (1, 2), "train again")]
)
def test_what_vllm_cannot_give_is_refused_with_a_way_out(tmp_path, kind, layers, message):
    tiny_llama(tmp_path, model_type=kind)
    with pytest.raises(EncoderError, match=message):
        export_encoder(pin_encoder(str(tmp_path)).model_copy(update={"layers": layers}), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_model_is_never_overwritten(tmp_path):
    tiny_llama(tmp_path)
    spec = pin_encoder(str(tmp_path), depth=2)
    with pytest.raises(EncoderError, match="not an export"):
        export_encoder(spec, tmp_path)
    with pytest.raises(EncoderError, match="cannot export"):
        export_encoder(spec, tmp_path / "config.json")
    find_checkpoint(spec.model, spec.revision)
