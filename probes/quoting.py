"""Leave out of a turn what programs put there: an agent's notes, and retrieved documents.

One rule keeps quoted text from choosing the model. Text is left out only if it is marked as not the
person's, sets no task itself, and the rest can be understood without it. Unmarked text always stays. So a
cue that is missed here makes more of the turn be scored, never less.
"""

import re
from typing import NamedTuple

from proberoute.probes.problems import states_a_problem

MAX_TURN_CHARS = 2**20  # the patterns take linear time, and none is run on more than this
_MAX_BLOCKS = 1000
_MAX_UNCLOSED_TAGS = 32  # each costs a search to the turn's end
_EDGE_CHARS = 4000  # labels and templates stand near a turn's ends

_TAG = re.compile(r"<([A-Za-z][\w-]{0,40}+)(?:\s[^<>]{0,300}+)?>")
_ANY_TAG = re.compile(r"</?[A-Za-z][^<>\n]{0,300}+>")
_AGENT_TAG = re.compile(
    "system[-_]reminder|environment_(?:context|details)|user_(?:instructions|info)|ide_(?:opened_file|selection)|"
    "local-command-(?:stdout|stderr|caveat)|tool_(?:result|response|output)|task-notification|turn_aborted|"
    "additional_data|attached_files|project_layout|git_status|open_and_recently_viewed_files|rules|"
    "reminderInstructions|editorContext|(?:environment|workspace)_info"
)
_QUERY_TAG = re.compile("user_query|userRequest")
_QUESTION_TAG = re.compile("(?:user_)?question|query", re.IGNORECASE)
_DOCUMENT_TAG = re.compile(
    r"(?:doc|document|context|source|passage|search_result|excerpt|article)s?|(?:retrieved|knowledge)\w*",
    re.IGNORECASE,
)
_AGENT_OPENING = re.compile(
    r"# AGENTS\.md instructions[^\n]{0,300}\s{0,4}<INSTRUCTIONS>(?s:.*?)</INSTRUCTIONS>"
    r"|\[Request interrupted by user(?: for tool use)?\]"
)

_DOCUMENT_LABEL = re.compile(
    r"^(?:[\W\d]{0,8}+(?:\w+ ){0,6}"
    r"(?:context[eo]?|kontext|контекст|do[ck]ument(?:s|e|os)?|sources?|passages?|search results?|excerpts?)\b"
    r"(?:[^\n.]{0,40}?:|[\W\d]{0,8}$|(?: information| to answer)[^\n]{0,400}$)"
    r"|[^\n]{0,30}(?:上下文|参考资料|已知信息|コンテキスト|参考情報)[:：]?"
    r"|[^\n]{0,80}\banswer\b[^\n]{0,60}\b(?:using|from|based|according)\b"
    r"[^\n]{0,40}\b(?:following|below|provided)\b[^\n]{0,200}$"
    r"|(?=\[(?:doc ?)?[01]\]))",
    re.IGNORECASE | re.MULTILINE,
)
_QUESTION_LABEL = re.compile(
    r"(?i:\n(?!\n)[^\w\n]{0,4}+(?:\w+(?:'s)? )?(?:question|query|q)[* ]{0,2}[:\n]\**\s{0,4}| question: )"
)
_ANSWERED = re.compile(r"\n\W{0,4}(?:A|Answer)\**:\** ?\w")  # a question before this is in a FAQ
# In any language, a few words before a colon label what follows them.
_LABEL = r"(?:[^\W\d]{1,20} ){0,2}([^\W\d]{2,20}) ?[:：]"
_LABEL_LINE = re.compile(rf"^{_LABEL} ?$", re.MULTILINE)
_LABELLED_QUESTION = re.compile(rf"\n{_LABEL}\s?(?=[^\n]{{1,400}}[?？؟]\Z)")
_ANSWER_CUE = re.compile(r"\n(?:\W{0,4}(?:\w+ )?\w+ ?[:：]\W{0,4}|#+ \w+)\Z")  # such as "Helpful Answer:"
_SENTENCE = re.compile(r".+?(?:[.!?:](?=\s|\Z)|\n|\Z)\s*", re.DOTALL)
# A sentence of only these words tells how to use the documents, and says nothing of what is asked.
_TEMPLATE_WORDS = frozenset(
    """a about above according accurate accurately always an and answer answering answers any are
    articles as asking assistant at available base based be below brief briefly but by can cannot cite
    citations clearly concise concisely contain contained context could do document documents does doesn
    don end enough excerpts find following for found from give given helpful here i if in information is
    it its just keep know knowledge make maximum most multiple next no not of on only or out outside own
    passage passages pieces please possible prior provide provided query question questions relevant
    reply respond response results retrieved s say search sentence sentences short so source sources
    subsequent sure t tags tasks text thanks that the then these this three to try two up use user using
    what when with within write you your""".split()  # noqa: SIM905
)

_OPTIONS = r"\n\(?A[.)] [^\n]{1,300}\n\(?B[.)] "
_LONG_QUESTION = r"\?\n(?<=[^\n]{100}\n)"  # a heading in a FAQ is short
_ORDER = (
    r"Prove|Solve|Derive|Compute|Calculate|Determine|Evaluate|Simplify|Implement|Debug|Refactor|Show that"
)
# A help page says "Write an email" and "Find the button" too, but seldom to open a paragraph.
_OPENING_ORDER = r"Design|Find (?:the|all)|Write an?"
_SETS_A_TASK = re.compile(
    rf"[\n.:] ?(?:{_ORDER})\b|\n(?:\n|Question: )(?:{_OPENING_ORDER})\b|{_LONG_QUESTION}|{_OPTIONS}"
)
_OWN_STORY = re.compile(r"\W*+(?:I|My)\b")
_POINTS_AT_A_TASK = re.compile(
    r"\b(?:the|this|that|these|each|every)(?: \w+)? "
    r"(?:problem|puzzle|riddle|task|exercise|question|proof)s?\b"
    r"|\b(?:solve|do|answer|follow) (?:it|this|that|them|the above|what)\b",
    re.IGNORECASE,
)


class _Piece(NamedTuple):
    tag: str  # "" for text outside any block
    inside: str
    whole: str


def without_agent_text(text: str) -> str:
    """The turn, less the blocks that a coding agent puts around a person's words."""
    if len(text) > MAX_TURN_CHARS:
        return text
    if opening := _AGENT_OPENING.match(text):
        text = text[opening.end() :].strip()
    pieces = _pieces(text)
    kept: list[_Piece] = []
    for piece in pieces:
        starts_a_line = not kept or bool(kept[-1].tag) or kept[-1].whole.rstrip(" ")[-1:] in "\n"
        is_agents = bool(_AGENT_TAG.fullmatch(piece.tag))
        is_empty = (is_agents or _QUERY_TAG.fullmatch(piece.tag)) and not piece.inside.strip()
        if not (is_empty or (is_agents and starts_a_line and not _is_a_task(piece.inside))):
            kept.append(piece)
    # Only where nothing else could be the request does a tag say which part the person wrote.
    queries = [piece.inside.strip() for piece in kept if _QUERY_TAG.fullmatch(piece.tag)]
    others = [piece for piece in kept if piece.whole.strip() and not _QUERY_TAG.fullmatch(piece.tag)]
    if queries and all(piece.tag and _reads_as_a_document(piece.inside, queries[0]) for piece in others):
        return "\n\n".join(queries)
    return "".join(piece.whole for piece in kept).strip() if len(kept) < len(pieces) else text


def without_documents(text: str) -> str:
    """What a turn asks, less the retrieved documents and the template around them, whatever their length."""
    documents, rest = _tagged_documents(text) or _labelled_documents(text) or ("", text)
    if not documents or "}" in rest:  # a schema asks for work on the documents themselves
        return text
    asked = _without_template(rest)
    stands_alone = is_question(asked) or len(asked[:100].encode(errors="replace")) >= 24
    if not stands_alone or points_at_a_task(asked):
        return text
    return asked if _reads_as_a_document(documents, asked) else text


def points_at_a_task(text: str) -> bool:
    """Whether a short text such as "solve the problem above" leaves the task to be found elsewhere."""
    return len(text) < 160 and bool(_POINTS_AT_A_TASK.search(text))


def is_question(text: str) -> bool:
    return text[-100:].rstrip().endswith(("?", "？", "؟"))


def _pieces(text: str) -> list[_Piece]:
    """The outermost tagged blocks and the text between them. A tag inside a block is only its content."""
    pieces: list[_Piece] = []
    taken = position = unclosed = 0
    while (
        len(pieces) < _MAX_BLOCKS and unclosed < _MAX_UNCLOSED_TAGS and (tag := _TAG.search(text, position))
    ):
        closing = f"</{tag[1]}>"
        if (end := text.find(closing, tag.end())) < 0:
            position, unclosed = tag.end(), unclosed + 1
            continue
        position, between = end + len(closing), text[taken : tag.start()]
        pieces += [
            _Piece("", between, between),
            _Piece(tag[1], text[tag.end() : end], text[tag.start() : position]),
        ]
        taken = position
    return [piece for piece in (*pieces, _Piece("", text[taken:], text[taken:])) if piece.whole]


def _tagged_documents(text: str) -> tuple[str, str] | None:
    documents, rest = [], []
    for piece in _pieces(text):
        if _DOCUMENT_TAG.fullmatch(piece.tag):
            documents.append(piece.inside)
        else:
            rest.append(piece.inside if _QUESTION_TAG.fullmatch(piece.tag) else piece.whole)
    return ("\n\n".join(documents), "\n".join(rest)) if documents else None


def _labelled_documents(text: str) -> tuple[str, str] | None:
    """They run from a label such as "Context:" to "Question:", or else to a closing question."""
    turn, text = text, _without_cue(text)
    closing = _LABELLED_QUESTION.search(text, max(0, len(text) - 500))
    label = _DOCUMENT_LABEL.search(text, 0, _EDGE_CHARS)
    if closing and not label:  # an unknown label counts only beside a labelled question, as does a preface
        preface = re.compile(rf"\A[^\n]{{0,200}}{closing[1]}[^\n]{{0,200}}\n\n", re.IGNORECASE)
        label = _LABEL_LINE.search(text, 0, _EDGE_CHARS) or preface.match(text)
    if not label:
        return None
    # A bare label is dropped in any language. A longer one may hold an order, so it is read as a template.
    opening, start = text[: label.end() if len(label[0].split()) > 2 else label.start()], label.end()
    answered = max((each.end() for each in _ANSWERED.finditer(text, start)), default=start)
    if question := _QUESTION_LABEL.search(text, answered):
        end, asked = question.start(), text[question.end() :]
    elif closing:
        end, asked = closing.start(), text[closing.end() :]
        # Another language's template is known by its own words for the question and the answer.
        words = [word.lower() for word in (closing[1], *re.findall(r"\w+", turn[len(text) :])[:1])]
        sentences = _SENTENCE.findall(opening)
        opening = "".join(each for each in sentences if not any(word in each.lower() for word in words))
    elif is_question(text):
        end = text.rfind("\n\n", start) if "\n\n" in text[start:] else text.rfind("\n")
        asked = text[end:]
    else:  # the request may come first
        end, asked = len(text) if _is_a_task(_without_template(opening)) else 0, ""
    return (text[start:end], f"{opening}\n{asked}") if end > start else None


def _without_cue(text: str) -> str:
    text = text.rstrip()
    cue = _ANSWER_CUE.search(text, max(0, len(text) - 100))
    return text[: cue.start()] if cue else text


def _without_template(text: str) -> str:
    if len(text) > _EDGE_CHARS:
        return text.strip()
    text = _QUESTION_LABEL.sub("\n", "\n" + _without_cue(text))
    return "".join(each for each in _SENTENCE.findall(text) if not _is_template(each)).strip()


def _is_template(sentence: str) -> bool:
    words = re.findall(r"[^\W_]+", sentence.lower())
    if len(words) == 1 and ":" not in sentence:  # such as an option's letter
        return False
    unknown = sum(word not in _TEMPLATE_WORDS for word in words)
    return unknown == 0 or (unknown == 1 and len(words) >= 8 and not is_question(sentence))  # a firm's name


def _is_a_task(text: str) -> bool:
    """Whether a block opens or closes as a task. An agent's notes may quote one, but only in between."""
    opening, ending = text[:_EDGE_CHARS].lstrip().partition("\n")[0], text[-1000:].rstrip()
    last_line = ending.rpartition("\n")[2]
    if last_line.startswith(("- ", "* ")):  # a list of skills or things to do
        last_line = ""
    edges = f"\n\n{opening}\n\n{last_line}\n"
    return bool(is_question(ending) or re.search(_OPTIONS, ending) or _SETS_A_TASK.search(edges))


def _is_notation(text: str) -> bool:
    """Whether it is code, mathematics or JSON. By their share, so a snippet in a manual does not count."""
    return 30 * sum(map(text.count, [*"{}=\\^;<\t", "\n    "])) > len(text)


def _reads_as_a_document(text: str, asked: str) -> bool:
    """Whether this is prose to look an answer up in, and not a task, code, or premises to reason from."""
    prose = _ANY_TAG.sub("\n", text).strip()
    is_one_question = is_question(prose) and "\n" not in prose
    if is_one_question or _OWN_STORY.match(prose) or _SETS_A_TASK.search(f"\n\n{prose}\n"):
        return False
    return not (_is_notation(prose) or states_a_problem(prose, asked))
