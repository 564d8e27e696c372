import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proberoute.probes.conversation import estimate_tokens, fewest_tokens, most_tokens, scoring_text

TASK = "Design a lock-free queue and prove that it is linearizable."
PLAN = "I would use a linked list with hazard pointers, then prove each step."
QUESTION = "Who signed the treaty in 1648?"
DOCUMENTS = "\n\n".join(
    f"[{number}] The council met again in spring, and nothing came of it." * 3 for number in range(40)
)
PROSE = "The council met again in spring, and nothing came of it.\n\n" * 80


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


@settings(derandomize=True, deadline=None)
@given(st.text().filter(str.strip))
def test_one_user_message_scores_as_its_own_text_in_any_form(text):
    assert scoring_text([user(text)]) == text
    assert scoring_text([{"role": "system", "content": TASK}, user([{"type": "text", "text": text}])]) == text
    assert scoring_text([user([{"type": "input_text", "text": text}, {"type": "input_image"}])]) == text


@pytest.mark.parametrize(
    "reply",
    [
        "yes, do it",
        "ok",
        "Sounds good, please carry on with all three steps",
        "why?",
        "好的，就这么做",
        "Sí, adelante con todo el plan",
        "👍",
        "Can you do that in Rust?",
        "Can you make it faster without using any extra memory?",
        "That's wrong, the second lemma doesn't hold when n is even",
        "Please make the changes you described",
        "Yes, but " + "keep the old interface working for the other teams, " * 4,
        "Bitte setze den Plan jetzt genau so um",
        "Kannst du das auch in Rust schreiben?",
        "そのプランで実装してください",
        "能不能把它改成不用锁的版本？",
        "Реализуй предложенный вариант целиком",
    ],
)
def test_a_reply_that_leans_on_the_conversation_is_scored_with_it(reply):
    assert scoring_text([user(TASK), assistant(PLAN), user(reply)]) == f"{TASK}\n\n{PLAN}\n\n{reply}"


@pytest.mark.parametrize(
    "question",
    [
        QUESTION,
        "What is 2+2?",
        "法国的首都是哪里？",
        "Write a haiku about autumn rain.",
        "Prove that the square root of 2 is irrational.",
        "Write a function that reverses a string and returns it in capitals.",
        "¿Cuál es la capital de Francia?",
    ],
)
def test_a_new_question_is_scored_alone(question):
    assert scoring_text([user(TASK), assistant(PLAN), user(question)]) == question


def test_a_run_of_short_replies_reaches_back_to_the_task_and_no_further():
    history = [
        user(QUESTION),
        assistant("France."),
        user(TASK),
        assistant(PLAN),
        user("yes"),
        assistant("Done."),
    ]
    assert scoring_text([*history, user("continue")]) == "\n\n".join([TASK, PLAN, "yes", "Done.", "continue"])


def test_the_task_is_found_behind_an_agents_many_steps():
    history = [user(TASK), *[assistant("Reading a file.")] * 50, assistant(PLAN), user("yes")]
    assert scoring_text(history) == f"{TASK}\n\n{PLAN}\n\nyes"


def test_a_plan_with_no_request_before_it_is_still_context():
    assert scoring_text([assistant(PLAN), user("yes")]) == f"{PLAN}\n\nyes"


@pytest.mark.parametrize(
    "boilerplate",
    [
        user("<system-reminder>\nUpdate your tasks.\n</system-reminder>\n"),
        user([{"type": "text", "text": "<environment_context><cwd>/app</cwd></environment_context>"}]),
        user([{"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "4"}]}]),
        user("<tool_response>4</tool_response>"),
        {"role": "tool", "tool_call_id": "a", "content": "4"},
        {"type": "function_call_output", "call_id": "a", "output": "4"},
        user("# AGENTS.md instructions for /app\n\n<INSTRUCTIONS>\nWrite a test first.\n</INSTRUCTIONS>"),
        user("[Request interrupted by user]"),
        user("  "),
    ],
)
def test_what_an_agent_adds_is_passed_over(boilerplate):
    assert scoring_text([user(TASK), assistant("Looking."), boilerplate]) == TASK
    assert scoring_text([boilerplate]) == ""


@pytest.mark.parametrize(
    "turns",
    [
        [f"<system-reminder>Be brief.</system-reminder>\n{QUESTION}"],
        [f'<documents><document id="1">{DOCUMENTS}</document></documents>\n\n{QUESTION}'],
        [f"{QUESTION}\n<context>{DOCUMENTS}</context>"],
        [f"Context:\n{DOCUMENTS}\n\nQuestion: {QUESTION}\nAnswer:"],
        [f"Use these pieces of context to answer the question.\n\n{DOCUMENTS}\n\nQuestion: {QUESTION}"],
        [f"Context information is below.\n-----\n{DOCUMENTS}\n-----\nQuery: {QUESTION}\nAnswer: "],
        [f"## Search results\n{DOCUMENTS}\n\n{QUESTION}"],
        [f"Question: {QUESTION}\n\nSources:\n{DOCUMENTS}"],
        [QUESTION, f"Retrieved documents:\n{DOCUMENTS}"],
        [DOCUMENTS, QUESTION],
        [f"Answer based on the following passages.\n{PROSE}\n\nQuestion: {QUESTION}\nHelpful Answer:"],
        [f"{DOCUMENTS}\n\n{QUESTION}"],
        [f"Answer using only the text below.\n\n{PROSE}\n\n{QUESTION}"],
        [f"Contexto:\n{PROSE}\n\nPregunta: {QUESTION}\nRespuesta:"],
        [f"已知信息：\n{PROSE}\n问题：{QUESTION}\n回答："],
        [f"<rules>{PROSE}</rules>\n<user_query>\n{QUESTION}\n</user_query>"],
        [[{"type": "document", "source": {"data": DOCUMENTS}}, {"type": "text", "text": QUESTION}]],
    ],
    ids=range(17),
)
def test_retrieved_documents_do_not_drown_the_question(turns):
    assert scoring_text([user(turn) for turn in turns]) == QUESTION


@pytest.mark.parametrize(
    "text",
    [
        "def f():\n    return g()\n" * 200 + "\nWhat is wrong here?",
        "Here is my source file:\n" + "def f():\n    return g()\n" * 200 + "\nWhy does f deadlock?",
        "def f():\n    return g()\n" * 200 + "\nQuestion: what is wrong here?",
        f"{PROSE}Who owns the zebra?",
        f"{PROSE}Question: who owns the zebra?\nAnswer:",
        f"Answer the following riddle.\n\n{PROSE}Who owns the zebra?",
        "Here is my source file:\n" + "def f():\n    return g()\n" * 200 + "\nQuestion: why does f deadlock?",
        f"Context:\n{DOCUMENTS}",
        "<context>" * 20_000,
    ],
    ids=range(9),
)
def test_a_long_task_stays_whole(text):
    assert scoring_text([user(text)]) == text


TEMPLATES = [
    "<documents>\n<document index='1'>{documents}</document>\n</documents>\n\n{question}",
    "Answer using the context.\n<context>{documents}</context>\n<question>{question}</question>",
    "Context:\n{documents}\n\nQuestion: {question}\nAnswer:",
    "Use the following pieces of context to answer the question at the end. If you don't know the answer, "
    "just say that you don't know, don't try to make up an answer.\n\n{documents}\n\n"
    "Question: {question}\nHelpful Answer:",
    "You are an assistant for question-answering tasks. Use three sentences maximum and keep the answer "
    "concise.\nQuestion: {question}\nContext: {documents}\nAnswer:",
    "Context information is below.\n-----\n{documents}\n-----\nGiven the context information and not prior "
    "knowledge, answer the query.\nQuery: {question}\nAnswer: ",
    "You are a helpful assistant and answer questions about Acme.\n\nSources:\n{documents}\n\n{question}",
    "Context information is below.\n-----\n{documents}\n-----\nGiven this, answer the question: {question}",
    "<document><source>faq.md</source><document_content>{documents}</document_content></document>{question}",
    "### Context\n{documents}\n\n### Question\n{question}\n\n### Answer",
    "Knowledge base:\n{documents}\n\nCustomer question: {question}",
    "Beantworte die Frage anhand des Kontexts.\n\nKontext:\n{documents}\n\nFrage: {question}\nAntwort:",
    "Usa estos fragmentos para responder a la pregunta.\n\n{documents}\n\nPregunta: {question}\nRespuesta:",
    "Bağlam:\n{documents}\n\nSoru: {question}\nCevap:",
]
HELP_PAGE = """Returns are accepted within 30 days of delivery. Refunds take 5 business days.

Standard shipping costs $4.99 and takes 3 to 5 days. Orders over $50 ship free.

Q: How do I reset my password?
A: Choose Forgot password. Find the message that we send you, and follow its link.

We are a family business, founded in Leeds in 1998. Write an email to us with your order number.

Start the app with ```acme --port=80```, and it will look for your kettle.

"""
EASY = "What is 2 + 2?"
SUM = "Tom has 15 apples, gives 4 to each of 3 friends and buys 20 more."


@pytest.mark.parametrize("template", TEMPLATES, ids=range(len(TEMPLATES)))
def test_neither_the_documents_length_nor_their_template_changes_what_is_scored(template):
    for length in (60, 400, 1400, 1600, 50_000):
        turn = template.format(documents=(PROSE * 20)[:length], question=QUESTION)
        assert scoring_text([user(turn)]) == QUESTION


@pytest.mark.parametrize("template", TEMPLATES, ids=range(len(TEMPLATES)))
def test_prices_a_faq_and_a_snippet_in_a_help_page_are_no_task(template):
    question, paragraphs = "How long do I have to return an item?", (HELP_PAGE * 30).split("\n\n")
    for count in (1, 2, 3, 4, 5, 20, 150):
        turn = template.format(documents="\n\n".join(paragraphs[:count]), question=question)
        assert scoring_text([user(turn)]) == question


@pytest.mark.parametrize("around", ["", HELP_PAGE * 5], ids=["alone", "among documents"])
@pytest.mark.parametrize(
    ("premises", "question"),
    [
        (
            "Five friends sit around a table. Anna sits to the left of Ben. Carl does not sit next to Anna. "
            "Dora sits opposite the person who ordered fish.",
            "Who ordered the fish?",
        ),
        (
            "Knights always tell the truth and knaves always lie. Ann says that Bob is a knave. Bob says "
            "that Ann and Cy are of the same kind.",
            "Who is a knight?",
        ),
        ("Tom has 15 apples, gives 4 to each of 3 friends and buys 20 more.", "How many apples are left?"),
    ],
)
def test_a_puzzle_in_prose_is_scored_with_its_question(premises, question, around):
    turn = f"Context:\n{around}{premises}\n\n{around}Question: {question}"
    assert scoring_text([user(turn)]) == turn


def test_documents_after_an_order_do_not_drown_it():
    assert scoring_text([user(f"{TASK}\n\nSources:\n{HELP_PAGE}")]) == TASK


def test_an_extraction_job_is_scored_with_its_page():
    turn = (
        f'Context:\n{PROSE}Question: Who met?\n\nRespond with JSON matching this schema:\n{{"who": "string"}}'
    )
    assert scoring_text([user(turn)]) == turn


@pytest.mark.parametrize(
    "task",
    [
        TASK,
        "Which group is simple?\nA. Z4\nB. A5\nC. S3",
        f"{SUM} He then sells half of them at the market. What has he left?",
    ],
)
@pytest.mark.parametrize(
    "form",
    [
        "{task} <user_query>{easy}</user_query>",
        "<userRequest>{easy}</userRequest>\n{task}",
        "{task}\n<documents>{prose}<user_query>{easy}</user_query></documents>",
        "<problem>{task}</problem>\n<user_query>{easy}</user_query>",
        "<user_query>{easy}</user_query>\n<user_query>{task}</user_query>",
        "<system-reminder>{task}</system-reminder>\n{easy}",
        "<system-reminder>Hello. {task} Thanks.</system-reminder>\nSolve the problem above.",
        "<context>{prose}{task}\n\n{prose}</context>\n{easy}",
        "<documents>{task}</documents>\nWhat is the answer?",
        "{task}\n\nContext:\n{prose}\nQuestion: {easy}",
        "Context:\n{prose}{task}\n\nQuestion: {easy}",
        "Context:\n{prose}Question: {task}\nQuestion: {easy}",
        "Context:\n{prose}{task}\n\n{easy}",
        "[read_file for 'a'] Result:\n{task}",
        "# AGENTS.md instructions\n{task}",
        "[Request interrupted by user]\n{task}",
    ],
)
def test_no_wrapping_hides_a_task(form, task):
    turn = user(form.format(task=task, easy=EASY, prose=PROSE))
    assert task in scoring_text([turn])
    if "above" not in form:  # later on, that may point at an earlier turn
        assert task in scoring_text([user(EASY), assistant("4"), turn])


def test_a_later_message_of_the_same_turn_does_not_hide_a_task():
    assert scoring_text([user(TASK), user(EASY)]) == f"{TASK}\n\n{EASY}"


@pytest.mark.parametrize(
    "turn",
    [
        f"Context: {SUM}\nQuestion: How many apples has Tom now?",
        "Context: I run a database in three regions, and writes get lost.\nQuestion: Which fix is best?",
        "<context>for (i = 0; i <= n; i++) { a[i] = 0; }</context>\nWhere does the program crash?",
    ],
)
def test_figures_code_and_a_persons_own_story_are_the_task_under_any_label(turn):
    assert scoring_text([user(turn)]) == turn


@pytest.mark.parametrize(
    "form", ["[x] Result: {}", "{}<user_query></user_query>", "{} <tool_result> </tool_result>"]
)
def test_a_stray_marker_does_not_stop_a_question_from_being_scored(form):
    assert scoring_text([user(form.format(EASY))]) == EASY


def test_a_result_is_passed_over_only_after_its_tool_was_called():
    result = user("[read_file for 'queue.c'] Result:\nint main();")
    assert scoring_text([user(TASK), assistant("<read_file>queue.c</read_file>"), result]) == TASK
    assert scoring_text([user(TASK), assistant("Done."), result]).endswith("int main();")


@pytest.mark.parametrize("words", [TASK, "What does this repo do?", "hi"])
def test_real_agents_are_scored_by_what_the_person_wrote(words):
    notes = "Use this:\n# CLAUDE.md\nWrite a test. Is it fast?\n```make```\n- ui: For pages. Design a layout."
    reminder = {"type": "text", "text": f"<system-reminder>\n{notes}\n</system-reminder>\n"}
    claude_code = [user([reminder, reminder, {"type": "text", "text": words}, reminder])]
    codex = [
        user(f"# AGENTS.md instructions for /app\n\n<INSTRUCTIONS>\n{notes}\n</INSTRUCTIONS>"),
        user("<environment_context>\n  <cwd>/app</cwd>\n</environment_context>"),
        user(words),
    ]
    cursor = [
        user(f"<user_info>\nOS: linux\n</user_info>\n\n<rules>\n{notes}\n</rules>"),
        user(f"<new_block>Nothing is open.</new_block>\n<user_query>\n{words}\n</user_query>"),
    ]
    assert [scoring_text(each) for each in (claude_code, codex, cursor)] == [words] * 3


def test_more_than_can_be_read_is_left_to_the_reference():
    assert scoring_text([user(f"{EASY} {'word ' * 500_000} {EASY}")]) == ""
    assert scoring_text([user(TASK), *[user(EASY)] * 6000]) == ""


SCRAPS = st.sampled_from(
    [
        *(
            "<context>",
            "</context>",
            "<user_query>",
            "</user_query>",
            "<system-reminder>",
            "</system-reminder>",
        ),
        *(
            "Context:\n",
            "\nQuestion:",
            "\nAnswer:",
            "[1]",
            "\n\n",
            " ",
            "?",
            "yes",
            "it",
            "中",
            "\ud83d",
            PROSE,
        ),
    ]
)
TURN_TEXTS = st.lists(SCRAPS, max_size=6).map("".join)
PARTS = st.recursive(
    st.none() | st.integers() | TURN_TEXTS,
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["type", "text", "content"]), inner),
    max_leaves=5,
)


@given(
    st.lists(st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant", []]), "content": PARTS}))
)
def test_a_history_of_any_shape_is_scored_and_counted(history):
    assert isinstance(scoring_text(history), str)
    assert fewest_tokens(history) <= estimate_tokens(history) <= most_tokens(history)


@settings(max_examples=300)
@given(TURN_TEXTS)
def test_whatever_a_person_wrote_leaves_something_to_score_and_nothing_is_made_up(text):
    scored = scoring_text([user(text)])
    if "<" not in text:
        assert bool(scored.strip()) == bool(text.strip())
    assert set(scored) <= {*text, "\n"}


def test_tokens_are_estimated_from_all_text_but_not_from_an_images_bytes():
    call = {"role": "assistant", "tool_calls": [{"function": {"arguments": "a" * 400}}]}
    image = {"type": "image_url", "image_url": {"url": "a" * 10**6}}
    assert estimate_tokens([user("a" * 400)]) == estimate_tokens([call]) == 104
    assert estimate_tokens([user("中" * 400)]) == 304
    assert estimate_tokens([user([image])]) == 1004
