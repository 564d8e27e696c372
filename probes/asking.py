"""Tell whether a short turn, such as "yes, do it", needs the turns before it to be understood."""

import re

_AGREES = re.compile(
    r"\W*(?:yes|yeah|yep|no|ok|okay|sure|alright|great|perfect|fine|agreed|approved|lgtm|sounds|looks|go|and|but|"
    r"also|then|now|what about|how about|s[ií]|vale|oui|d'accord|ja|sim|evet|tak|да|давай|хорошо|نعم)\b"
    r"|\W*(?:好|是的|可以|继续|はい|네|हाँ)",
    re.IGNORECASE,
)
_POINTS_BACK = re.compile(
    r"\b(?:go ahead|proceed|continue|carry on|keep going|again|instead|still|"
    r"the (?:same|plan|rest|above|changes|(?:first|second|third|last|other) (?:one|option|approach))|"
    r"(?:option|step) \w|all (?:\w+ )?steps|your (?:plan|proposal|suggestion|answer|solution|code|proof)|"
    r"you (?:just )?(?:said|described|proposed|suggested|outlined|mentioned|wrote))\b",
    re.IGNORECASE,
)
# So early in a turn, a pronoun has nothing in the turn to stand for.
_OPENS_WITH_PRONOUN = re.compile(
    r"\W*(?:that|(?:\S+ ){0,5}(?:it|this|those|these|them|(?:do|is|does|make|fix) that))\b", re.IGNORECASE
)
_PRONOUN = re.compile(
    r"\b(?:it|(?<!prove )(?<!show )that|this|those|these|them|es[ot]o?|ça|cela|isso|questo|damit|это)\b(?!:)"
    r"|\b(?:du|sie) das\b|[这那它]|[そこ][れの]|그[것거걸]",
    re.IGNORECASE,
)
_ENGLISH = re.compile(
    r"\b(?:the|of|to|is|are|and|if|for|with|about|what|how|my|write|give|tell|name|list|explain|translate|"
    r"find|solve|prove|compute|calculate|evaluate|simplify)\b",
    re.IGNORECASE,
)


def leans_on_context(text: str, after_question: bool) -> bool:
    """Whether a turn such as "yes, do it" says too little to be scored alone.

    Lengths are in bytes, which measure content about alike with and without spaces between words.
    """
    size = len(text[:400].encode(errors="replace"))
    if size >= 400:
        return False
    if _AGREES.match(text) or (size < 160 and _POINTS_BACK.search(text)):
        return True
    if size >= 160:
        return False
    # Where the cue words say little, a short turn gets its context: too much costs less than too little.
    is_english = bool(_ENGLISH.search(text))
    if _OPENS_WITH_PRONOUN.match(text) or ((size < 50 or not is_english) and _PRONOUN.search(text)):
        return True
    if any(mark in text for mark in "?？؟"):
        return size < 12
    return not is_english or size < (60 if after_question else 24)
