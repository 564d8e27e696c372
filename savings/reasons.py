"""Why a request went where it did, and what would send fewer to the reference."""

from typing import NamedTuple


class Explanation(NamedTuple):
    why: str
    remedy: str = ""


EXPLANATIONS = {
    "routed": Explanation(
        "The policy's choice",
        "A looser `max_quality_loss`, or more labels, would send more to a cheaper model.",
    ),
    "escalated": Explanation(
        "A cheap draft was not accepted", "A looser `max_quality_loss` keeps more drafts."
    ),
    "unfamiliar": Explanation(
        "Unlike what the probe learned from", "Learning (`serve --learn USD`) takes such prompts in."
    ),
    "learning": Explanation(
        "No saving is proven yet", "This ends once labels prove one. A higher `rate` or daily cap is quicker."
    ),
    "retreat": Explanation(
        "The promise was broken", "This ends once the loss is shown to be within the limit again."
    ),
    "pinned": Explanation("The client named a backend", 'Have it send `"model": "auto"`.'),
    "passthrough": Explanation("The client named another model", "List that name in a route's `models`."),
    "tool_loop": Explanation("Held by a tool loop", "A loop ends on the backend that began it."),
    "backend_state": Explanation(
        "Held by a backend's stored state", "Have the client send the history in place of a stored id."
    ),
    "too_long": Explanation("Too long for the other backends", "Add a cheap backend with a longer window."),
    "unsupported": Explanation(
        "Only one backend could take it", "Add a cheap backend that takes its tools, images or API."
    ),
    "no_text": Explanation("No text to score"),
    "overload": Explanation("The encoder was busy", "Add `--workers`, replicas or cores."),
    "encoder_error": Explanation("The encoder failed", "The gateway's log says why."),
    "fallback": Explanation("The first choice failed", "Mend that backend, or give it more `deployments`."),
    "reference": Explanation("A call that is never routed"),
    "shadow": Explanation("Shadow mode", "Remove `shadow: true`, and reload."),
}


def explain(reason: str) -> Explanation:
    return EXPLANATIONS.get(reason, Explanation(reason))
