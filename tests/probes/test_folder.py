import json

import numpy as np
import pytest

from proberoute.probes.errors import ProbeError
from proberoute.probes.folder import load_probe
from tests.probes.planted import EASY, HARD, TRAINING_EASY, planted, planted_probe


@pytest.fixture
def folder(tmp_path):
    return planted_probe(tmp_path / "probe")


def edit_card(folder, change):
    card = json.loads((folder / "probe.json").read_text())
    change(card)
    (folder / "probe.json").write_text(json.dumps(card))


def test_a_saved_probe_predicts_as_before(folder):
    texts = [*EASY, *HARD, "Quelle heure est-il ?"]
    before, after = planted().predict(texts), load_probe(folder).predict(texts)
    for name, values in vars(before).items():
        np.testing.assert_allclose(getattr(after, name), values, rtol=1e-5)
    assert load_probe(folder).version == planted().version


def test_the_folder_holds_json_and_safetensors_and_no_prompt(folder):
    assert sorted(path.name for path in folder.iterdir()) == ["probe.json", "probe.safetensors"]
    assert not any(TRAINING_EASY[0].encode() in path.read_bytes() for path in folder.iterdir())


def test_a_missing_probe_says_how_to_make_one(tmp_path):
    with pytest.raises(ProbeError, match="proberoute train"):
        load_probe(tmp_path / "nowhere")


@pytest.mark.parametrize("name", ["probe.json", "probe.safetensors"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_a_file_cut_short_is_reported(folder, name, kept):
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(ProbeError, match="is damaged"):
        load_probe(folder)


def test_tensors_of_another_probe_are_reported(folder, tmp_path):
    other = planted_probe(tmp_path / "other", heads=("a", "b", "c"))
    (other / "probe.safetensors").replace(folder / "probe.safetensors")
    with pytest.raises(ProbeError, match=r"does not match probe\.json"):
        load_probe(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda card: card.update(format_version=3), "format version 3"),
        (lambda card: card.pop("heads"), "heads: Field required"),
        (lambda card: card["heads"].reverse(), "does not match"),
        (lambda card: card["encoder"].update(layers=[5]), "does not match"),
        (lambda card: card["encoder"].update(revision="main"), "does not match"),
    ],
)
def test_an_edited_card_is_reported(folder, change, message):
    edit_card(folder, change)
    with pytest.raises(ProbeError, match=message):
        load_probe(folder)


def test_the_encoder_may_move_to_another_folder(folder):
    edit_card(folder, lambda card: card["encoder"].update(model="/models/encoder"))
    assert load_probe(folder).card.encoder.model == "/models/encoder"
