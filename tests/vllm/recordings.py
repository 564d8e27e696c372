"""Replies of real vLLM, which test_real_vllm.py writes when PROBEROUTE_RECORD is set."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from proberoute.probes.encoder import Encoder
from tests.probes.planted import EASY, HARD, SPEC, planted
from tests.server.mock_backend import MockBackend, answer, failure
from tests.server.rig import request_body

FOLDER = Path(__file__).parent / "recorded"
TEXTS = [EASY[0], HARD[0]]
CALLS = [(path, streamed) for path in ("/chat/completions", "/responses", "/messages") for streamed in (0, 1)]
MAX_TOKENS = 6


@cache
def two_layer_probe():
    """The planted probe with layer 1 as well, as when the sweep prefers a shallow layer."""
    probe = planted()
    weights = np.zeros((2, *probe.linear.states.shape[1:]), np.float32)
    weights[-len(probe.linear.states) :] = probe.linear.states
    card, linear = probe.card.model_copy(update={"encoder": SPEC}), replace(probe.linear, states=weights)
    return replace(probe, card=card, linear=linear, fingerprint=Encoder(SPEC).known_states())


def call_body(prompt, path, streamed):
    limit = "max_output_tokens" if path == "/responses" else "max_tokens"
    return request_body(prompt, path, stream=bool(streamed), temperature=0, **{limit: MAX_TOKENS})


def reply_file(path, streamed):
    return FOLDER / f"{path.split('/')[1]}.{'sse' if streamed else 'json'}"


def pooling_files(prompts):
    """The request for a batch of this size, and the reply."""
    return FOLDER / f"pooling-{prompts}.json", FOLDER / f"pooling-{prompts}.bin"


def states(content):
    return answer(content, headers={"content-type": "application/octet-stream"})


class RecordedEncoder(MockBackend):
    """The two-layer probe's export. It answers only the very requests that vLLM accepted."""

    def _usual(self, seen):
        request, reply = pooling_files(len(seen.body["input"]))
        if seen.path == "/pooling" and seen.body == json.loads(request.read_bytes()):
            return states(reply.read_bytes())
        return failure(400)
