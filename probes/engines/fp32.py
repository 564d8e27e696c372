"""The general engine: any causal language model in fp32, on transformers, on a CPU or CUDA."""

from collections.abc import Sequence
from contextlib import suppress
from threading import Lock

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.utils import logging

from proberoute.probes.checkpoint import Checkpoint
from proberoute.probes.engines.llama_weights import as_in_int8
from proberoute.probes.prediction import Floats
from proberoute.probes.spec import EncoderSpec


class _Done(Exception):
    """The last wanted block has run."""


class Fp32Engine:
    def __init__(
        self, checkpoint: Checkpoint, spec: EncoderSpec, device: str = "cpu", like_int8: bool = False
    ) -> None:
        config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        text_config = config.get_text_config()
        text_config.num_hidden_layers = spec.depth
        if getattr(text_config, "layer_types", None):
            with suppress(AttributeError):  # some configs derive it from the number of layers
                text_config.layer_types = text_config.layer_types[: spec.depth]
        logging.set_verbosity_error()  # the weights of the later layers are left out on purpose
        logging.disable_progress_bar()
        model, loading = AutoModel.from_pretrained(
            checkpoint.folder,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if loading["missing_keys"]:
            raise ValueError(f"its weights have no {min(loading['missing_keys'])}")
        self.exact_weights = not like_int8
        if like_int8:
            for name, weight in model.named_parameters():
                weight.data = torch.from_numpy(as_in_int8(name, weight.data.numpy()))
        self._model = model.get_decoder().to(device)
        self._device, self._lock = device, Lock()
        self._states: list[torch.Tensor] = []
        self._wanted = len(spec.layers)
        blocks = next(
            module
            for module in self._model.modules()
            if isinstance(module, torch.nn.ModuleList) and len(module) == spec.depth
        )
        # `output_hidden_states` would give the last block's state only after the final norm.
        for layer in spec.layers:
            blocks[layer - 1].register_forward_hook(self._keep)
        # A config does not say whether attention looks ahead, so see if a later token moves an earlier one.
        first, again = (states[:, 0] for states in self.run([[10, 11, 12], [10, 13, 14]]))
        if np.linalg.norm(first - again) > 1e-3 * np.linalg.norm(first):
            raise ValueError("it is not a causal language model; choose one that generates text")

    def run(self, batch: Sequence[list[int]]) -> list[Floats]:
        # Padding goes on the right, where causal attention never looks, so it needs no mask.
        ids = pad_sequence([torch.tensor(row) for row in batch], batch_first=True).to(self._device)
        with self._lock, torch.inference_mode():
            self._states = []
            with suppress(_Done):
                self._model(input_ids=ids, use_cache=False)
            states = torch.stack(self._states, dim=1).cpu().numpy()
        return [state[:, : len(row)] for state, row in zip(states, batch, strict=True)]

    def _keep(self, _block: object, _inputs: object, output: torch.Tensor | tuple[torch.Tensor, ...]) -> None:
        self._states.append(output[0] if isinstance(output, tuple) else output)
        if len(self._states) == self._wanted:
            raise _Done


class Fp32Decoder:
    """The whole model, with its head."""

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        logging.disable_progress_bar()
        self._model = AutoModelForCausalLM.from_pretrained(
            checkpoint.folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
        ).to(device)

    def last_logits(self, ids: list[int], last: int) -> Floats:
        with torch.inference_mode():
            tokens = torch.tensor([ids], device=self._model.device)
            return np.asarray(
                self._model(tokens, logits_to_keep=last, use_cache=False).logits[0, -last:].cpu()
            )
