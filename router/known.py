"""What well-known hosts and models need, so that a config need not spell it out."""

import ipaddress
import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal
from urllib.parse import urlsplit

ApiName = Literal["chat", "responses", "messages"]
Auth = Literal["bearer", "x-api-key", "api-key"]
Feature = Literal["images", "audio", "files", "tools", "json_schema", "logprobs", "n", "stop"]

MEDIA: frozenset[Feature] = frozenset({"images", "audio", "files"})
TEXT_FEATURES: frozenset[Feature] = frozenset({"tools", "json_schema", "logprobs", "n", "stop"})
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
MISTRAL_ID_LENGTH = 9  # exactly, in letters and digits. Its models' templates insist on it wherever they run


@dataclass(frozen=True)
class Host:
    apis: tuple[ApiName, ...] = ("chat",)
    api_key_env: str | None = None
    auth: Auth | None = None
    stream_usage: bool = True
    max_tool_id_length: int | None = None
    lacks_in_chat: frozenset[Feature] = frozenset()  # which it may ignore without a word
    developer_role: bool = True
    renames: dict[str, str] = field(default_factory=dict, hash=False)  # of Chat Completions' parameters
    refuses: tuple[str, ...] = ()


_AZURE = Host(("chat", "responses"), "AZURE_OPENAI_API_KEY", "api-key", max_tool_id_length=40)
_HOSTS = {
    "api.openai.com": Host(("chat", "responses"), "OPENAI_API_KEY", max_tool_id_length=40),
    "openai.azure.com": _AZURE,
    "cognitiveservices.azure.com": _AZURE,
    "services.ai.azure.com": _AZURE,
    "api.anthropic.com": Host(
        ("chat", "messages"),
        "ANTHROPIC_API_KEY",
        "x-api-key",
        lacks_in_chat=frozenset({"json_schema", "logprobs", "n", "files"}),
    ),
    "openrouter.ai": Host(("chat", "responses", "messages"), "OPENROUTER_API_KEY", "bearer"),
    "api.groq.com": Host(("chat", "responses"), "GROQ_API_KEY"),
    "api.x.ai": Host(("chat", "responses"), "XAI_API_KEY"),
    "api.deepseek.com": Host(api_key_env="DEEPSEEK_API_KEY", developer_role=False),
    "api.mistral.ai": Host(
        api_key_env="MISTRAL_API_KEY",
        stream_usage=False,
        max_tool_id_length=MISTRAL_ID_LENGTH,
        developer_role=False,
        renames={"max_completion_tokens": "max_tokens", "seed": "random_seed"},
        refuses=("store", "user"),
    ),
    "api.together.xyz": Host(api_key_env="TOGETHER_API_KEY"),
    "api.fireworks.ai": Host(api_key_env="FIREWORKS_API_KEY"),
    "generativelanguage.googleapis.com": Host(api_key_env="GEMINI_API_KEY"),
}
UNKNOWN_HOST = Host()
# Only names that no other host uses: a name such as deepseek-ai/DeepSeek-V3 or gpt-oss-20b is served by many.
_MAKERS_URLS = {
    r"(ft:)?(gpt-(?!oss)|o\d|chatgpt-|codex-)": "https://api.openai.com/v1",
    r"claude": "https://api.anthropic.com/v1",
    r"gemini": "https://generativelanguage.googleapis.com/v1beta/openai",
    r"grok-": "https://api.x.ai/v1",
    r"deepseek-[\w.-]+$": "https://api.deepseek.com/v1",
    r"(mis|minis|magis|codes|devs)tral-[\w.-]+$": "https://api.mistral.ai/v1",
}

_REASONING = re.compile(r"(openai/)?(o[1-9](-|$)|gpt-(?!5-chat)[5-9]|codex-mini)", re.IGNORECASE)
_REASONS_ONLY_IF_ASKED = re.compile(r"(openai/)?gpt-5\.[124](-mini|-nano)?(-\d{4}-.*)?$", re.IGNORECASE)
# The first pattern that fits the start of a name counts.
_OPENAI_EFFORTS = {
    r"gpt-[34]|chatgpt-|gpt-5-chat": "",
    r"gpt-5\.\d-chat": "medium",
    r"gpt-5-pro": "high",
    r"gpt-5\.\d-pro": "medium high xhigh",
    r"gpt-5\.1-codex-max|gpt-5\.2-codex": "low medium high xhigh",
    r"o[1-9](-|$)|codex-mini|gpt-5(\.1)?-codex": "low medium high",
    r"gpt-5(-|$)": "minimal low medium high",
    r"gpt-5\.1(-|$)": "none low medium high",
    r"gpt-5\.[2-5](-|$)": "none low medium high xhigh",
    r"gpt-5\.[6-9](-|$)": "none low medium high xhigh max",
}
_WITHOUT_VERBOSITY = re.compile(r"gpt-[34]|chatgpt-|o[1-9](-|$)|gpt-5(\.\d)?-chat|gpt-5(\.[12])?-codex")
_CLAUDE = re.compile(r"(?:^|[/.])claude-(?:[a-z]+-)?(\d)(?:[-.](\d)(?!\d))?", re.IGNORECASE)
_MISTRAL = re.compile(r"(^|/)(open-)?(mis|mix|minis|magis|codes|devs|pix)tral", re.IGNORECASE)
_SEES = re.compile(
    r"(\w+/)?(gpt-4o|gpt-4\.1|gpt-[5-9]|o[13](?!-mini)|o4|claude|gemini)(?!.*audio)", re.IGNORECASE
)


@lru_cache(maxsize=1024)
def known_host(base_url: str) -> Host:
    name = "." + (urlsplit(base_url).hostname or "")
    return next((host for domain, host in _HOSTS.items() if name.endswith("." + domain)), UNKNOWN_HOST)


def makers_url(model: str) -> str | None:
    """Where a model's maker serves it, if its name says so."""
    return next((url for pattern, url in _MAKERS_URLS.items() if re.match(pattern, model)), None)


@lru_cache(maxsize=1024)
def claude_version(model: str) -> float | None:
    """4.5 for claude-haiku-4-5-20251001, and None for another maker's model."""
    found = _CLAUDE.search(model)
    return float(f"{found[1]}.{found[2] or 0}") if found else None


@lru_cache(maxsize=1024)
def known_efforts(model: str) -> tuple[str, ...] | None:
    """The levels of effort that a model takes, from the lowest. None: it is not known."""
    if version := claude_version(model):
        if version >= 4.6:
            return (
                ("low", "medium", "high", "xhigh", "max")
                if version > 4.6
                else ("low", "medium", "high", "max")
            )
        return ("low", "medium", "high") if version == 4.5 and "opus" in model else ()
    name = model.lower().removeprefix("openai/")
    return next(
        (tuple(each.split()) for start, each in _OPENAI_EFFORTS.items() if re.match(start, name)), None
    )


@lru_cache(maxsize=1024)
def known_output_limit(model: str) -> int | None:
    """The most that a cheaper model can be asked to write. Agents ask for what the strong one can."""
    if (version := claude_version(model)) and 4 <= version <= 4.5:
        return 32_000 if "opus" in model and version < 4.5 else 64_000
    return {"gpt-4o": 16_384, "gpt-4.1": 32_768}.get(re.sub(r"-(mini|nano).*", "", model))


def effort_beside_chat_tools(model: str) -> Literal["any", "unset", "none"]:
    """From gpt-5.4 on, only the Responses API takes function tools together with a level of effort."""
    found = re.match(r"gpt-5\.([4-9])(?!.*chat)", model)
    return "any" if not found else "unset" if found[1] in "45" else "none"


def takes_verbosity(model: str) -> bool:
    return not _WITHOUT_VERBOSITY.match(model)


@lru_cache(maxsize=1024)
def is_mistral(model: str) -> bool:
    return bool(_MISTRAL.search(model))


def refused_params(model: str, effort: object) -> tuple[str, ...]:
    """The sampling parameters that a model answers with a 400, at this reasoning effort."""
    if (claude_version(model) or 0) >= 4.7:
        return "temperature", "top_p", "top_k"
    if (
        not is_reasoning_model(model)
        or effort == "none"
        or (not effort and _REASONS_ONLY_IF_ASKED.match(model))
    ):
        return ()
    return "temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias"


@lru_cache(maxsize=1024)
def is_reasoning_model(model: str) -> bool:
    """Whether this is one of OpenAI's models that refuse `max_tokens`."""
    return bool(_REASONING.match(model))


def known_features(model: str) -> frozenset[Feature]:
    """What a model is assumed to take. Media must be known, since most small models refuse them."""
    features = TEXT_FEATURES - {"logprobs", "stop"} if is_reasoning_model(model) else TEXT_FEATURES
    return features | {"images", "files"} if _SEES.match(model) else features


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
