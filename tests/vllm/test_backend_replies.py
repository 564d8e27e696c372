import json
import re

import pytest

from tests.server.mock_backend import answer, stream
from tests.server.rig import EASY, PRICES, route_of
from tests.vllm.recordings import CALLS, MAX_TOKENS, call_body, reply_file


@pytest.mark.parametrize(("path", "streamed"), CALLS)
def test_vllms_reply_arrives_unchanged_and_is_billed_by_its_usage(start, path, streamed):
    rig, reply, body = start(), reply_file(path, streamed).read_bytes(), call_body(EASY, path, streamed)
    if streamed and path == "/chat/completions":
        body["stream_options"] = {"include_usage": True}
    rig.cheap.will(stream(reply) if streamed else answer(reply, headers={"content-type": "application/json"}))
    received = rig.post(path, json=body)
    assert (received.content, route_of(received)) == (reply, ("cheap", "routed"))

    plain = json.loads(reply_file("/chat/completions", streamed=False).read_bytes())
    assert re.search(rb'"(output|completion)_tokens":%d\b' % MAX_TOKENS, reply)
    cost = plain["usage"]["prompt_tokens"] * PRICES["cheap"]["input"] + MAX_TOKENS * PRICES["cheap"]["output"]
    assert rig.metric("cost_usd_total") == pytest.approx(cost / 1e6)
