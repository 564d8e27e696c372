"""Tiny random models, and what transformers gives for them and for the smaller embedded model.

To record that again, with the torch extra: python -m tests.probes.tiny
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from proberoute.probes.checkpoint import DEFAULT_ENCODER, find_checkpoint
from proberoute.probes.engines import has_torch

needs_torch = pytest.mark.skipif(not has_torch(), reason="needs the torch extra")

RECORDED = Path(__file__).with_name("from_transformers.json")
IDS = list(range(100, 140))
SIZES = {
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
_LLAMA3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}
VARIANTS = {
    "llama": {},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": False},
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
    "llama3": {"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **_LLAMA3}},
}
CONVERSATIONS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [{"role": "user", "content": "Count from 1 to 20."}],
    [
        {"role": "system", "content": "You are a tutor. " * 5},
        {"role": "user", "content": "Who wrote Hamlet?"},
        {"role": "assistant", "content": "Shakespeare wrote Hamlet."},
        {"role": "user", "content": "What is the capital of Italy?"},
    ],
]


def tiny_llama(folder, seed=0, **settings):
    config = {"model_type": "llama", "hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": True}
    config |= SIZES | settings
    random = np.random.RandomState(seed)  # unlike default_rng, its numbers never change
    shapes = {"model.embed_tokens.weight": (SIZES["vocab_size"], 64), "model.norm.weight": (64,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = shapes["model.embed_tokens.weight"]
    block = {f"{name}_layernorm.weight": (64,) for name in ("input", "post_attention")}
    block |= {f"mlp.{name}_proj.weight": (128, 64) for name in ("gate", "up")}
    block |= {"mlp.down_proj.weight": (64, 128), "self_attn.o_proj.weight": (64, 64)}
    for name, outputs in (("q", 64), ("k", 32), ("v", 32)):
        block[f"self_attn.{name}_proj.weight"] = (outputs, 64)
        if config["model_type"] == "qwen2":
            block[f"self_attn.{name}_proj.bias"] = (outputs,)
    shapes |= {f"model.layers.{at}.{name}": shape for at in range(4) for name, shape in block.items()}
    weights = {name: ("norm" in name) + random.uniform(-0.2, 0.2, shape) for name, shape in shapes.items()}
    folder.mkdir(exist_ok=True)
    save_file({name: each.astype(np.float32) for name, each in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    _add_tokenizer(folder)


def tiny_model(folder, kind, **settings):
    """Any architecture. This one needs torch."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, **settings)).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    _add_tokenizer(folder)
    return model


def cosines(a, b):
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


def from_transformers(name):
    return json.loads(RECORDED.read_bytes())[name]


def _add_tokenizer(folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(find_checkpoint(DEFAULT_ENCODER).folder / name, folder)


def _record():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def numbers(tensor):
        return tensor.detach().double().round(decimals=3).tolist()

    recorded = {}
    for name, settings in VARIANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            tiny_llama(Path(folder), **settings)
            run = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([IDS]), output_hidden_states=True)
        recorded[name] = {
            "state": numbers(run.hidden_states[2][0, -1]),
            "logits": numbers(run.logits[0, -1, :32]),
        }
    folder = find_checkpoint(DEFAULT_ENCODER).folder
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    recorded["answers"] = []
    for messages, length in zip(CONVERSATIONS, (3, 7, 6), strict=True):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        whole = model.generate(torch.tensor([prompt]), max_new_tokens=length, do_sample=False)
        logprobs = model(whole).logits[0, len(prompt) - 1 : -1].log_softmax(1).max(1).values
        answer = whole[0, len(prompt) :].tolist()
        recorded["answers"].append({"prompt": prompt, "answer": answer, "logprobs": numbers(logprobs)})
    RECORDED.write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    _record()
