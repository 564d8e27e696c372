"""Find a Hugging Face model's files, by name or in a folder."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from proberoute.probes.engines import require_torch
from proberoute.probes.errors import EncoderError

DEFAULT_ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
_FILE_PATTERNS = ["*.json", "*.jinja", "model*.safetensors"]  # never a pickle, never code
_SAMPLED_BYTES = 1 << 16


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    revision: str  # the hub's commit, or a digest of a local folder

    @cached_property
    def config(self) -> Mapping[str, Any]:
        config: dict[str, Any] = json.loads((self.folder / "config.json").read_bytes())
        return config

    @property
    def blocks(self) -> int:
        if "num_hidden_layers" in self.config:
            return int(self.config["num_hidden_layers"])
        require_torch(f"a {self.config.get('model_type')} model")  # it knows each architecture's own words
        from transformers import AutoConfig

        config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        return int(config.get_text_config().num_hidden_layers)

    @property
    def weight_files(self) -> list[Path]:
        return sorted(self.folder.glob("model*.safetensors"))


def find_checkpoint(model: str, revision: str | None = None) -> Checkpoint:
    """Locate `model`, downloading it if need be. A folder must still hold the weights that were pinned."""
    if Path(model).is_dir():
        folder = _complete(Path(model), model)
        checkpoint = Checkpoint(folder, _digest(folder))
        if revision not in (None, checkpoint.revision):
            raise EncoderError(
                f"the encoder in {model} is not the one that the probe was trained on; "
                "put that one back, or train again"
            )
        return checkpoint
    if Path(model).is_absolute() or model.startswith("."):
        raise EncoderError(f"the encoder folder {model} does not exist")
    if model == DEFAULT_ENCODER:
        revision = revision or DEFAULT_REVISION
    folder = _complete(download(model, revision), model)
    return Checkpoint(folder, folder.name)


def find_tokenizer(model: str, revision: str) -> Path:
    """The folder with `model`'s tokenizer.json, which is all that a remote encoder needs here."""
    if Path(model).is_absolute() or Path(model).is_dir():
        return Path(model)
    from huggingface_hub import hf_hub_download

    with _downloading(model):  # a pinned file that is in the cache needs no network
        return Path(hf_hub_download(model, "tokenizer.json", revision=revision)).parent


def download(model: str, revision: str | None) -> Path:
    """The model's folder in the Hugging Face cache. A pinned model that is there needs no network."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, snapshot_download, try_to_load_from_cache

    with _downloading(model):
        config = revision and try_to_load_from_cache(model, "config.json", revision=revision)
        if isinstance(config, str) and not any(_missing(Path(config).parent)):
            return Path(config).parent
        if revision:  # fails at once with no network, where the download would retry aloud for 20 s
            get_hf_file_metadata(hf_hub_url(model, "config.json", revision=revision))
        return Path(snapshot_download(model, revision=revision, allow_patterns=_FILE_PATTERNS))


@contextmanager
def _downloading(model: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub raises its own errors, its HTTP client's and the disk's
        cause = str(error).strip().partition("\n")[0]
        raise EncoderError(
            f"cannot download {model} from Hugging Face. Check the name and the network: "
            f"the first run needs it, later runs do not. ({cause})"
        ) from error


def _missing(folder: Path) -> Iterator[str]:
    needed = {"config.json", "tokenizer.json", "model.safetensors"}
    if (index := folder / "model.safetensors.index.json").exists():
        needed = needed - {"model.safetensors"} | set(json.loads(index.read_bytes())["weight_map"].values())
    return (name for name in sorted(needed) if not (folder / name).exists())


def _complete(folder: Path, model: str) -> Path:
    if missing := list(_missing(folder)):
        raise EncoderError(f"{model} cannot be the encoder: it has no {' and no '.join(missing)}")
    return folder


def _digest(folder: Path) -> str:
    """Tell one model from another without reading gigabytes: hash evenly spaced samples of each file."""
    digest = hashlib.sha256()
    for path in [
        folder / "config.json",
        folder / "tokenizer.json",
        *sorted(folder.glob("model*.safetensors")),
    ]:
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(_SAMPLED_BYTES, size // 256)):
                file.seek(offset)
                digest.update(file.read(_SAMPLED_BYTES))
    return f"sha256:{digest.hexdigest()[:40]}"
