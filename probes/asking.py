"""Find what a person asked in the text of one turn, among what programs put there.

Every pattern here takes linear time: a turn may be megabytes long.
"""

import re

_AGENT_TAGS = (
    "system[-_]reminder|environment_(?:context|details)|user_instructions|ide_opened_file|ide_selection|"
    "local-command-(?:stdout|stderr|caveat)|tool_(?:result|response|output)|task-notification"
)
_DOCUMENT_TAGS = "documents?|docs?|context|sources?|passages?|search_results?|retrieved_[a-z]{1,12}"
_AGENT_BLOCK = re.compile(rf"<({_AGENT_TAGS})(?:\s[^<>]{{0,300}})?>")
_DOCUMENT_BLOCK = re.compile(rf"<({_DOCUMENT_TAGS})(?:\s[^<>]{{0,300}})?>")
_AGENT_PREAMBLE = "# AGENTS.md instructions"

_DOCUMENT_LABEL = re.compile(
    r"^[\W\d]{0,8}(?:\w+ ){0,6}(?:context|documents?|sources?|passages?|search results?|excerpts?)\b"
    r"(?:[^\n]{0,40}:|[\W\d]{0,8}$| information| to answer)",
    re.IGNORECASE | re.MULTILINE,
)
_QUESTION_LABEL = re.compile(
    r"^\W{0,4}(?:user )?(?:question|query)\W{0,2}[:\n]\s{0,4}", re.IGNORECASE | re.MULTILINE
)
_DROWNING_CHARS = 1500  # a shorter turn is mostly within the encoder's sight
_QUESTION_CHARS = 600

_AGREES = re.compile(
    r"\W*(?:yes|yeah|yep|no|ok|okay|sure|alright|great|perfect|fine|agreed|approved|lgtm|sounds|looks|go|and|but|"
    r"also|then|what about|how about|s[ií]|vale|oui|d'accord|ja|sim|evet|tak|да|давай|хорошо|نعم)\b"
    r"|\W*(?:好|是的|可以|继续|はい|네|हाँ)",
    re.IGNORECASE,
)
_POINTS_BACK = re.compile(
    r"\b(?:go ahead|proceed|continue|carry on|keep going|again|instead|the same|the (?:plan|rest|above)|"
    r"(?:option|step) \w|your (?:plan|proposal|suggestion|answer|solution))\b",
    re.IGNORECASE,
)
_PRONOUN = re.compile(r"\b(?:it|(?<!prove )(?<!show )that|this|those|these|them)\b(?!:)", re.IGNORECASE)


def without_agent_text(text: str) -> str:
    return "" if text.startswith(_AGENT_PREAMBLE) else _without_blocks(text, _AGENT_BLOCK)


def without_documents(text: str) -> str:
    """The question in a turn that marks the rest as retrieved documents; "" if it holds only those.

    Unmarked text stays: pasted code or a long puzzle is the task itself.
    """
    if len(text) <= _DROWNING_CHARS:
        return text
    rest = _without_blocks(text, _DOCUMENT_BLOCK)
    head, tail = rest[:_DROWNING_CHARS], rest[-_DROWNING_CHARS:]
    if len(rest) <= _DROWNING_CHARS or not (label := _DOCUMENT_LABEL.search(head)):
        return rest
    if question := _QUESTION_LABEL.search(tail):
        return tail[question.end() :].strip().removesuffix("Answer:").strip()
    opening = _QUESTION_LABEL.sub("", head[: label.start()]).strip()
    closing = tail.strip().rpartition("\n\n")[2]
    for paragraph in (closing, opening):
        if len(paragraph) <= _QUESTION_CHARS and paragraph.endswith(("?", "？")):
            return paragraph
    return rest


def is_only_documents(text: str) -> bool:
    """Whether a turn is a delivery of documents, with no question at its end."""
    return not text or (len(text) > _DROWNING_CHARS and bool(_DOCUMENT_LABEL.match(text[:_DROWNING_CHARS])))


def leans_on_context(text: str, after_question: bool) -> bool:
    """Whether a turn such as "yes, do it" says too little to be scored alone.

    Lengths are in bytes, which measure content about alike with and without spaces between words.
    """
    size = len(text[:200].encode(errors="replace"))
    if size >= 160:
        return False
    if _AGREES.match(text) or _POINTS_BACK.search(text) or (size < 50 and _PRONOUN.search(text)):
        return True
    if "?" in text or "？" in text:
        return size < 12
    return size < (60 if after_question else 24)


def _without_blocks(text: str, opening: re.Pattern[str]) -> str:
    kept, position = [], 0
    while (tag := opening.search(text, position)) and (end := text.find(f"</{tag[1]}>", tag.end())) >= 0:
        kept.append(text[position : tag.start()])
        position = end + len(tag[1]) + 3
    return "".join([*kept, text[position:]]).strip() if kept else text
