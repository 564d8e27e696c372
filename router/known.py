"""What well-known hosts and models need, so that a config need not spell it out."""

import ipaddress
import re
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

ApiName = Literal["chat", "responses", "messages"]
Auth = Literal["bearer", "x-api-key", "api-key"]
Feature = Literal["images", "audio", "files", "tools", "json_schema", "logprobs", "n", "stop"]

MEDIA: frozenset[Feature] = frozenset({"images", "audio", "files"})
TEXT_FEATURES: frozenset[Feature] = frozenset({"tools", "json_schema", "logprobs", "n", "stop"})
SAMPLING_PARAMS = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias")


@dataclass(frozen=True)
class Host:
    apis: tuple[ApiName, ...] = ("chat",)
    api_key_env: str | None = None
    auth: Auth | None = None
    stream_usage: bool = True
    max_tool_id_length: int | None = None


_AZURE = Host(("chat", "responses"), "AZURE_OPENAI_API_KEY", "api-key", max_tool_id_length=40)
_HOSTS = {
    "api.openai.com": Host(("chat", "responses"), "OPENAI_API_KEY", max_tool_id_length=40),
    "openai.azure.com": _AZURE,
    "cognitiveservices.azure.com": _AZURE,
    "services.ai.azure.com": _AZURE,
    "api.anthropic.com": Host(("chat", "messages"), "ANTHROPIC_API_KEY", "x-api-key"),
    "openrouter.ai": Host(("chat", "responses", "messages"), "OPENROUTER_API_KEY", "bearer"),
    "api.groq.com": Host(("chat", "responses"), "GROQ_API_KEY"),
    "api.x.ai": Host(("chat", "responses"), "XAI_API_KEY"),
    "api.deepseek.com": Host(api_key_env="DEEPSEEK_API_KEY"),
    "api.mistral.ai": Host(api_key_env="MISTRAL_API_KEY", stream_usage=False, max_tool_id_length=9),
    "api.together.xyz": Host(api_key_env="TOGETHER_API_KEY"),
    "api.fireworks.ai": Host(api_key_env="FIREWORKS_API_KEY"),
    "generativelanguage.googleapis.com": Host(api_key_env="GEMINI_API_KEY"),
}
UNKNOWN_HOST = Host()

_REASONING = re.compile(r"(openai/)?(o[1-9](-|$)|gpt-[5-9](?!.*chat)|codex-mini)", re.IGNORECASE)
_SEES = re.compile(
    r"(\w+/)?(gpt-4o|gpt-4\.1|gpt-[5-9]|o[13](?!-mini)|o4|claude|gemini)(?!.*audio)", re.IGNORECASE
)


def known_host(base_url: str) -> Host:
    name = "." + (urlsplit(base_url).hostname or "")
    return next((host for domain, host in _HOSTS.items() if name.endswith("." + domain)), UNKNOWN_HOST)


def is_reasoning_model(model: str) -> bool:
    """Whether this is one of OpenAI's models that refuse `max_tokens` and sampling parameters."""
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
