// Ask the gateway for its figures, again and again, and put each section in its place.
import { health, notices } from "./health.js";
import { causes, month, saved, shares, timeline } from "./money.js";
import { h, moment } from "./parts.js";
import { loss, quality } from "./quality.js";
import { firstRequest, recent, tried } from "./requests.js";

const REFRESH_MS = 5000;
const KEY = "proberoute-key";
// Periods start on a whole hour or day, which the store has already summed.
const PERIODS = {
  "24h": { name: "24 hours", stepMs: 3_600_000, steps: 24 },
  "7d": { name: "7 days", stepMs: 86_400_000, steps: 7 },
  "30d": { name: "30 days", stepMs: 86_400_000, steps: 30 },
  all: {},
};

const $ = (selector) => document.querySelector(selector);
const period = () => PERIODS[$("#periods :checked").value];
let usage, timer, chosenMode;
let turn = 0; // so that a slow reply cannot overwrite a newer one

async function call(path, body) {
  const key = sessionStorage.getItem(KEY);
  const headers = { ...(key && { authorization: `Bearer ${key}` }), ...(body && { "content-type": "application/json" }) };
  const options = { headers, signal: AbortSignal.timeout(20_000), ...(body && { method: "POST", body: JSON.stringify(body) }) };
  const reply = await fetch(path, options).catch(() => Promise.reject(new Error("the gateway does not answer")));
  const found = await reply.json().catch(() => ({}));
  if (reply.ok) return found;
  throw Object.assign(new Error(found.error?.message ?? `the reply was a ${reply.status}`), { status: reply.status });
}

async function refresh(isAsked = false) {
  clearTimeout(timer);
  const [mine, started, { stepMs, steps }] = [++turn, performance.now(), period()];
  const since = stepMs && new Date((Math.floor(Date.now() / stepMs) - steps + 1) * stepMs).toISOString();
  const found = await call(`v1/usage${since ? `?since=${since}` : ""}`).catch((error) => error);
  if (mine !== turn) return;
  if (found.status === 401) return askForKey();
  // A slow store is asked less often, so that the page never takes much of its time.
  timer = setTimeout(() => document.hidden || refresh(), Math.min(Math.max(REFRESH_MS, 20 * (performance.now() - started)), 60_000));
  const stale = usage ? `These figures are from ${moment(usage.time)}` : "The figures cannot be read";
  show("#problem", found instanceof Error && h("p.notice.warn", `${stale}: ${found.message}. Trying again.`), true);
  if (found instanceof Error) return;
  usage = found;
  draw(isAsked);
}

function draw(isAsked) {
  const latest = usage.shadow?.last > (usage.live?.last ?? "") ? "shadow" : "live";
  const modeName = usage[chosenMode] ? chosenMode : latest;
  const [mode, isShadow, hasKey] = [usage[modeName], modeName === "shadow", KEY in sessionStorage];
  if (mode) chosenMode = modeName; // or a live and a shadow route would take turns
  $(`#modes [value=${modeName}]`).checked = true;
  $("#modes").hidden = !(usage.live && usage.shadow);
  $("#sign-in").hidden = true;
  $("#figures").hidden = false;
  $("#periods").hidden = !mode && !usage.recent.length;
  $("#sign-out").hidden = !hasKey;
  $("#viewer").textContent = usage.key_name ? `Traffic of ${usage.key_name}` : "";
  $("#updated").textContent = `Updated ${moment(usage.time)}.`;
  $("#route").hidden = Object.keys(usage.routes).length < 2;
  const sections = {
    "#notices": notices(usage, isShadow),
    "#first-request": !mode && firstRequest(usage.recent.length > 0, hasKey),
    "#headlines": mode && [saved(mode, isShadow, period(), usage), month(mode), loss(usage)],
    "#timeline": mode && timeline(mode, usage),
    "#shares": mode && shares(mode),
    "#causes": mode && causes(mode, usage),
    "#quality": quality(usage),
    "#health": mode && health(mode, usage),
    "#route": Object.keys(usage.routes).map((name) => h("option", name)),
    "#recent": recent(usage),
  };
  for (const [place, contents] of Object.entries(sections)) show(place, contents, isAsked || !contents);
}

// What someone is reading or stepping through holds still, unless they asked for the change.
function show(place, contents, isAsked) {
  const [element, drawn, selection] = [$(place), h("div", [contents]), getSelection()];
  const isSelected = !selection.isCollapsed && selection.containsNode(element, true);
  const isInUse = isSelected || element.querySelector(":focus-visible, details[open], .chart:hover");
  if (element.innerHTML !== drawn.innerHTML && (isAsked || !isInUse)) element.replaceChildren(...drawn.childNodes);
}

function askForKey() {
  $("#refused").textContent = KEY in sessionStorage ? "The gateway does not know that key." : "";
  sessionStorage.removeItem(KEY);
  usage = undefined;
  for (const place of ["#figures", "#periods", "#sign-out"]) $(place).hidden = true;
  for (const place of ["#viewer", "#problem", "#tried"]) $(place).replaceChildren();
  $("#sign-in").hidden = false;
  $("#key").focus();
}

$("#sign-in form").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY, $("#key").value.trim().replace(/[^ -~]/g, "?")); // a header holds nothing else
  $("#key").value = "";
  refresh(true);
};

$("#sign-out").onclick = () => {
  sessionStorage.removeItem(KEY);
  location.reload();
};

$("#try form").onsubmit = async (event) => {
  event.preventDefault();
  const messages = [{ role: "user", content: $("#prompt").value.trim() || $("#prompt").placeholder }];
  const reply = await call("v1/route", { model: $("#route").value || "auto", messages }).catch((error) => error);
  show("#tried", reply instanceof Error ? h("p.notice.warn", `That failed: ${reply.message}.`) : tried(reply, usage), true);
};

$("#prompt").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("#try form").requestSubmit();
};

$("#periods").onchange = ({ target }) => {
  history.replaceState(null, "", `#${target.value}`);
  refresh(true);
};

$("#modes").onchange = ({ target }) => {
  chosenMode = target.value;
  draw(true);
};

document.onvisibilitychange = () => document.hidden || !$("#sign-in").hidden || refresh();

for (const choice of document.querySelectorAll("#periods input")) choice.checked ||= location.hash === `#${choice.value}`;
refresh(true);
