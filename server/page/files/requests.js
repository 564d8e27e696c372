// Single requests: the first one to send, one that is tried, and the recent ones.
import { count, dollars, h, meter, moment, percent, seconds, table } from "./parts.js";

const RESULTS = { ok: "answered", escalated: "draft not accepted", capped: "hit its cap", abandoned: "the client left" };

export function firstRequest(isEver, hasKey) {
  const base = new URL("v1", location.href).href.replace(/\/v1\/v1$/, "/v1");
  const body = JSON.stringify({ model: "auto", messages: [{ role: "user", content: "What is the capital of France?" }] });
  const key = hasKey ? `  -H "authorization: Bearer $YOUR_KEY" \\\n` : "";
  const curl = `curl ${base}/chat/completions \\\n  -H 'content-type: application/json' \\\n${key}  -d '${body}'`;
  const copy = { onclick: ({ target }) => navigator.clipboard.writeText(curl).then(() => (target.textContent = "Copied")) };
  return [
    h("h2", isEver ? "No requests in this period" : "Send your first request"),
    h("p.about", isEver ? "Choose a longer one above, or send a request:" : "What routing saves will show here a moment later."),
    h("pre", curl),
    navigator.clipboard && h("button", copy, "Copy"),
    h("h3", "Or point your application at the gateway"),
    h("p", "Set its base URL to ", h("code", base), " and its model to ", h("code", "auto"), ". OpenAI's and Anthropic's SDKs both work."),
  ];
}

// `reply` is that of /v1/route.
export function tried(reply, { reasons }) {
  return [
    h("h3", "It would go to ", h("bdi", reply.backend), reply.steps.length > 1 && " first"),
    h("p.about", `${reasons[reply.reason] ?? reply.reason}.`),
    h(
      "div.thirds",
      h("div", planOf(reply.steps, reply.accept_from, reply.fallbacks), h("h3", reply.candidates.length ? "The text that was scored" : "The text that a probe would score"), text(reply.scored_text || "(none)")),
      chances(reply.candidates),
    ),
  ];
}

export function recent({ recent, reasons }) {
  if (!recent.length) return [];
  return [
    h("h2", "Recent requests"),
    h("div.heading", { ariaHidden: "true" }, ["Time", "Request", "Answered by", "Cost", "Saved"].map((each) => h("span", each))),
    recent.map((record) => h("details", summary(record, reasons), h("div.opened", details(record)))),
  ];
}

function summary(record, reasons) {
  const saving = record.cost_usd == null || record.reason === "pinned" ? null : record.reference_cost_usd - record.cost_usd;
  const why = record.reason !== "routed" && (reasons[record.reason] ?? record.reason);
  const names = new Set([record.key, record.route !== "auto" && record.route].filter(Boolean));
  const isBare = !names.size && !record.prompt;
  return h(
    "summary",
    h("span", moment(record.time)),
    h("span", [...names].join(" · "), record.prompt && [" ", h("bdi.about", record.prompt.slice(0, 200))], isBare && h("span.about", record.endpoint)),
    h("span", record.status !== 200 && [h("span.badge.bad", record.status), " "], h("strong", record.backend), why && h("span.about", ` · ${why}`)),
    h("span", dollars(record.cost_usd)),
    h(saving > 1e-9 ? "span.good" : "span.about", Math.abs(saving) > 1e-9 ? dollars(saving) : "–"),
  );
}

function details(record) {
  const steps = (record.steps ?? []).map((step) => [
    [h("bdi", step.backend), h("small", RESULTS[step.result] ?? `failed: ${step.result.replaceAll("_", " ")}`)],
    `${count(step.input_tokens)} / ${count(step.output_tokens)}`,
    seconds(step.seconds),
    dollars(step.cost_usd),
  ]);
  return [
    h(
      "div.thirds",
      h(
        "div",
        planOf(record.plan ?? [{ backend: record.decided_backend }]),
        record.shadow_backend && h("p.about", `Routing would have chosen ${record.shadow_backend}.`),
        record.p_answer_right != null && h("p.about", `The draft had a chance of ${percent(record.p_answer_right)} of being right.`),
        steps.length > 0 && table(["What happened", "Tokens in / out", "Time", "Cost"], steps),
      ),
      chances(record.candidates ?? []),
    ),
    record.prompt != null && [h("h3", "Prompt"), text(record.prompt)],
    h("small", h("bdi", [record.id, record.endpoint, record.requested_model && `model ${record.requested_model}`].filter(Boolean).join(" · "))),
  ];
}

function planOf(steps, acceptFrom = null, fallbacks = []) {
  const step = (each, at) =>
    h(
      "li",
      at ? "Otherwise ask " : "Ask ",
      h("strong", each.backend),
      each.max_output_tokens != null && `, for at most ${count(each.max_output_tokens)} tokens`,
      each.check && ", and check its draft",
      at === 0 && acceptFrom != null && `. Keep it if its chance of being right is about ${percent(acceptFrom)} or more`,
      ".",
    );
  return [h("h3", "Plan"), h("ol.plan", steps.map(step)), fallbacks.length > 0 && h("small", `If a call fails: ${fallbacks.join(", then ")}.`)];
}

function chances(candidates) {
  const rows = candidates.map((each) => [h("bdi", each.name), [percent(each.p_success), meter(each.p_success)], dollars(each.cost_usd)]);
  return rows.length > 0 && h("div", h("h3", "What the probe expected"), table(["Backend", "Chance of success", "Cost"], rows));
}

const text = (words) => h("pre.text", words);
