"""Leave out of a turn what programs put there: an agent's notes, and retrieved documents.

One rule keeps quoted text from choosing the model. Text is left out only if it is marked as not the
person's, sets no task itself, and the rest can be understood without it. Unmarked text always stays. So a
cue that is missed here makes more of the turn be scored, never less.
"""

import re
from typing import NamedTuple

MAX_TURN_CHARS = 2**20  # the patterns take linear time, and none is run on more than this
_MAX_BLOCKS = 1000
_MAX_UNCLOSED_TAGS = 32  # each costs a search to the turn's end
_EDGE_CHARS = 4000  # labels and templates stand near a turn's ends

_TAG = re.compile(r"<([A-Za-z][\w-]{0,40}+)(?:\s[^<>]{0,300}+)?>")
_AGENT_TAG = re.compile(
    "system[-_]reminder|environment_(?:context|details)|user_(?:instructions|info)|ide_(?:opened_file|selection)|"
    "local-command-(?:stdout|stderr|caveat)|tool_(?:result|response|output)|task-notification|turn_aborted|"
    "additional_data|attached_files|project_layout|git_status|open_and_recently_viewed_files|rules|"
    "reminderInstructions|editorContext|(?:environment|workspace)_info"
)
_QUERY_TAG = re.compile("user_query|userRequest")
_QUESTION_TAG = re.compile("(?:user_)?question|query", re.IGNORECASE)
_DOCUMENT_TAG = re.compile(
    r"(?:doc|document|context|source|passage|search_result|excerpt)s?|retrieved_\w+", re.IGNORECASE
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
    r"\n(?!\n)[^\w\n]{0,4}+(?:user(?:'s)? |customer )?"
    r"(?:question|query|q|pregunta|pergunta|frage|domanda|вопрос|(?:用户)?问题|質問|질문)"
    r"[* ]{0,2}[:：\n]\**\s{0,4}",
    re.IGNORECASE,
)
_ANSWER_CUE = re.compile(r"\n\W{0,4}(?:\w+ )?\w+ ?[:：]\W{0,4}\Z")  # "Helpful Answer:", left for the model
_SENTENCE = re.compile(r".+?(?:[.!?:](?=\s|\Z)|\n|\Z)\s*", re.DOTALL)
# A sentence of only these words tells how to use the documents, and says nothing of what is asked.
_TEMPLATE_WORDS = frozenset(
    """a about above according accurate accurately an and answer answering answers any are as assistant at
    available base based be below brief briefly but by can cannot cite citations clearly concise
    concisely contain contained context do document documents does doesn don end enough excerpts
    following for found from give given helpful here i if in information is it its just keep know
    knowledge make maximum most next no not of on only or out outside own passage passages pieces please
    possible prior provide provided query question questions relevant reply respond response results
    retrieved s say search sentence sentences short so source sources sure t tags tasks text that the
    then these this three to try two up use user using what when with within you your""".split()  # noqa: SIM905
)

_ORDER = (
    r"(?:Prove|Solve|Derive|Compute|Calculate|Determine|Evaluate|Simplify|Implement|Design|Debug|Refactor|"
    r"Show that|Find (?:the|all)|Write an?)\b"
)
_OPTIONS = re.compile(r"\n\(?A[.)] [^\n]{1,300}\n\(?B[.)] ")
# An order, or a long question: a heading in a FAQ is short.
_SETS_A_TASK = re.compile(rf"[\n.] ?{_ORDER}|\?\n(?<=[^\n]{{100}}\n)")
_OWN_STORY = re.compile(r"\W*+(?:I|My|We(?:'re| are| have))\b")
_NOTATION = "{}=\\^;<\t"  # of code and mathematics
_ASKS_FOR_A_SUM = re.compile(r"(?i)\bhow (?:many|much|long|far|old|fast)\b|\b(?:total|value|probability)\b")
_FIGURE = re.compile(r"(?<![\w.,\[])(?![12]\d{3}\b)\d")  # not a year, nor a document's number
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
    documents, rest = _tagged_documents(text) or _labelled_documents(text) or ([], text)
    if not documents:
        return text
    asked = _without_template(rest)
    stands_alone = is_question(asked) or len(asked[:100].encode(errors="replace")) >= 24
    if not stands_alone or points_at_a_task(asked):
        return text
    return asked if all(_reads_as_a_document(each, asked) for each in documents) else text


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


def _tagged_documents(text: str) -> tuple[list[str], str] | None:
    documents, rest = [], []
    for piece in _pieces(text):
        if _DOCUMENT_TAG.fullmatch(piece.tag):
            documents.append(piece.inside)
        else:
            rest.append(piece.inside if _QUESTION_TAG.fullmatch(piece.tag) else piece.whole)
    return (documents, "\n".join(rest)) if documents else None


def _labelled_documents(text: str) -> tuple[list[str], str] | None:
    """They run from a label such as "Context:" to the first "Question:", or else to a closing question."""
    if not (label := _DOCUMENT_LABEL.search(text, 0, _EDGE_CHARS)):
        return None
    # A bare label is dropped in any language. A longer one may hold an order, so it is read as a template.
    opening = text[: label.end() if len(label[0].split()) > 2 else label.start()]
    body = _without_cue(text[label.end() :])
    if question := _QUESTION_LABEL.search(body):
        end = question.start()
    elif is_question(body):
        end = body.rfind("\n\n") if "\n\n" in body else body.rfind("\n")
    else:
        end = len(body) if is_question(_without_template(opening)) else 0
    return ([body[:end]], f"{opening}\n{body[end:]}") if end > 0 else None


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
    return bool(
        is_question(ending) or _OPTIONS.search(ending) or _SETS_A_TASK.search(f"\n{opening}\n{last_line}\n")
    )


def _reads_as_a_document(text: str, asked: str) -> bool:
    """Whether this is prose to look an answer up in, and not a task, code, or figures to work with."""
    prose = _TAG.sub("\n", text).strip() if text.count("<") < 20 * _MAX_BLOCKS else text
    if (
        _is_a_task(text)
        or _OWN_STORY.match(prose)
        or _OPTIONS.search(prose)
        or _SETS_A_TASK.search(f"\n{prose}\n")
    ):
        return False
    if 60 * sum(map(prose.count, _NOTATION)) > len(prose) or "```" in prose or prose.count("\n    ") > 3:
        return False
    if not _ASKS_FOR_A_SUM.search(asked, 0, _EDGE_CHARS):
        return True
    lines = prose.split("\n", _MAX_BLOCKS)
    return not any(len(_FIGURE.findall(line, 0, _EDGE_CHARS)) >= max(2, len(line) / 100) for line in lines)
