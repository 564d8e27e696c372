"""/openapi.json, and /docs in a real browser."""

from tests.server.rig import EASY, user


def test_the_description_covers_every_endpoint_and_needs_no_key(start):
    schema = start(keys=["secret"]).get("/openapi.json").json()
    assert {"/v1/chat/completions", "/v1/route", "/v1/feedback", "/v1/responses/{stored_id}"} < {
        *schema["paths"]
    }
    replies = schema["paths"]["/v1/route"]["post"]["responses"]
    named = {
        status: each["content"]["application/json"]["schema"]["$ref"] for status, each in replies.items()
    }
    assert named["200"].endswith("/RouteReply") and named["4XX"].endswith("/ErrorReply")


def test_a_generation_is_described_and_takes_only_a_post(rig):
    paths = rig.get("/openapi.json").json()["paths"]
    for path in ("/v1/chat/completions", "/v1/responses", "/v1/messages"):
        example = paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]["example"]
        assert rig.http.post(rig.root + path, json=example).status_code == 200
        assert ((refusal := rig.get(path)).status_code, refusal.headers["allow"]) == (405, "POST")


def test_route_gives_what_its_schema_says(rig):
    fields = rig.get("/openapi.json").json()["components"]["schemas"]["RouteReply"]["properties"]
    plan = rig.post("/route", json={"messages": [user(EASY)]}).json()
    assert plan.keys() == fields.keys() and (plan["scored_text"], plan["fallbacks"]) == (EASY, ["strong"])


def test_a_person_can_try_a_request_in_a_browser_with_no_network(rig, browser):
    page, asked = browser.new_page(), []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(f"{rig.root}/docs")
    page.click('.opblock-summary-path[data-path="/v1/route"]')
    page.click("button.try-out__btn")
    page.click("button.execute")
    assert '"backend"' in page.inner_text(".live-responses-table .highlight-code")
    assert all(url.startswith((rig.root, "data:")) for url in asked)
