"""What well-known hosts and models need, so that a config need not spell it out."""

import ipaddress
import re
from dataclasses import dataclass, field
from functools import cache, lru_cache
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
_OPENAI_REASONERS = r"o[1-9](-|$)|gpt-(?!5-chat)[5-9]|codex-mini"
_OPENAI_WITHOUT_VERBOSITY = r"gpt-[34]|chatgpt-|o[1-9](-|$)|gpt-5(\.\d)?-chat|gpt-5(\.[12])?-codex"
_OPENAI_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias")


@dataclass(frozen=True)
class KnownModel:
    """What a model's name says. The defaults are for one that is not known."""

    features: frozenset[Feature] = TEXT_FEATURES  # media must be known, since most small models refuse them
    efforts: tuple[str, ...] | None = None  # the levels that it takes, from the lowest. None: not known
    output_limit: int | None = None  # agents ask for what the strong model can write, and that may be more
    claude_version: float = 0  # 4.5 for claude-haiku-4-5-20251001
    is_mistral: bool = False
    is_openai_reasoner: bool = False  # it refuses `max_tokens`
    reasons_only_if_asked: bool = False
    takes_verbosity: bool = True
    # From gpt-5.4 on, only the Responses API takes function tools together with a level of effort.
    effort_beside_chat_tools: Literal["any", "unset", "none"] = "any"

    def refused_params(self, effort: object) -> tuple[str, ...]:
        """The sampling parameters that it answers with a 400, at this reasoning effort."""
        if self.claude_version >= 4.7:
            return "temperature", "top_p", "top_k"
        reasons = effort != "none" if effort else not self.reasons_only_if_asked
        return _OPENAI_SAMPLING if self.is_openai_reasoner and reasons else ()


@cache
def known_model(model: str) -> KnownModel:
    name = model.lower().removeprefix("openai/")
    sees = re.match(r"(\w+/)?(gpt-4o|gpt-4\.1|gpt-[5-9]|o[13](?!-mini)|o4|claude|gemini)(?!.*audio)", name)
    features = TEXT_FEATURES | (MEDIA - {"audio"}) if sees else TEXT_FEATURES
    if claude := re.search(r"(?:^|[/.])claude-(?:[a-z]+-)?(\d)(?:[-.](\d)(?!\d))?", name):
        return _claude(float(f"{claude[1]}.{claude[2] or 0}"), "opus" in name, features)
    if re.search(r"(^|/)(open-)?(mis|mix|minis|magis|codes|devs|pix)tral", name):
        return KnownModel(is_mistral=True)
    reasons = bool(re.match(_OPENAI_REASONERS, name))
    efforts = (tuple(each.split()) for start, each in _OPENAI_EFFORTS.items() if re.match(start, name))
    late = re.match(r"gpt-5\.([4-9])(?!.*chat)", model)
    return KnownModel(
        features=features - {"logprobs", "stop"} if reasons else features,
        efforts=next(efforts, None),
        output_limit={"gpt-4o": 16_384, "gpt-4.1": 32_768}.get(re.sub(r"-(mini|nano|20).*", "", model)),
        is_openai_reasoner=reasons,
        reasons_only_if_asked=bool(re.match(r"gpt-5\.[124](-mini|-nano)?(-\d{4}-.*)?$", name)),
        takes_verbosity=not re.match(_OPENAI_WITHOUT_VERBOSITY, model),
        effort_beside_chat_tools="any" if not late else "unset" if late[1] in "45" else "none",
    )


def _claude(version: float, is_opus: bool, features: frozenset[Feature]) -> KnownModel:
    is_taken = dict.fromkeys(("low", "medium", "high"), version >= (4.5 if is_opus else 4.6))
    is_taken |= {"xhigh": version >= 4.7, "max": version >= 4.6}
    limit = (32_000 if is_opus and version < 4.5 else 64_000) if 4 <= version <= 4.5 else None
    return KnownModel(features, tuple(level for level in is_taken if is_taken[level]), limit, version)


@cache
def known_host(base_url: str) -> Host:
    name = "." + (urlsplit(base_url).hostname or "")
    return next((host for domain, host in _HOSTS.items() if name.endswith("." + domain)), UNKNOWN_HOST)


def makers_url(model: str) -> str | None:
    """Where a model's maker serves it, if its name says so."""
    return next((url for pattern, url in _MAKERS_URLS.items() if re.match(pattern, model)), None)


@lru_cache(maxsize=16)  # clients choose the Host header, so only a few are kept
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
