// What needs attention now, and the caps, failures and waits behind it.
import { count, counted, dollars, h, meter, moment, seconds, withCode } from "./parts.js";

const LATELY_MS = 5 * 60 * 1000;
const NEARLY_FULL = 0.8;
const MOST_CAPS = 8;

const used = (cap) => (cap.usd ? cap.spent_usd / cap.usd : 1);
const capName = (cap) => `${cap.key ?? "All keys"}, ${cap.period === "day" ? "today" : "this month"}`;

export function notices(usage, isShadow) {
  const lately = Object.entries(usage.failing).filter(([, each]) => Date.parse(usage.time) - Date.parse(each.last) < LATELY_MS);
  const broken = Object.entries(usage.routes).filter(([, route]) => route.is_broken);
  const isUnproven = (route) => route.learning && !route.learning.events.length;
  return [
    Object.values(usage.routes).every(isUnproven) &&
      h("p.notice", h("strong", "Still learning. "), "The reference answers until a saving is proven, and labels cost extra meanwhile."),
    broken.map(([name, route]) =>
      h(
        "p.notice.bad",
        h("strong", `The route ${name} lost more accuracy than its limit allows. `),
        route.is_retreating && `It has retreated: ${route.reference} answers until a saving is proven again.`,
      ),
    ),
    usage.caps.filter((cap) => used(cap) >= 1).map((cap) =>
      h("p.notice.bad", h("strong", "A spend cap is used up, "), `so requests are refused: ${capName(cap)}, ${dollars(cap.usd)}.`),
    ),
    lately.map(([name]) => h("p.notice.warn", h("strong", `The backend ${name} has failed `), "in the last five minutes.")),
    isShadow && h("p.notice", h("strong", "Shadow mode. "), withCode("The reference answered, and these are the figures that routing would have given. To go live, remove `shadow: true`.")),
  ];
}

export function health(mode, usage) {
  const caps = usage.caps.toSorted((one, other) => used(other) - used(one));
  const failing = Object.entries(usage.failing);
  const item = (name, value, ...rest) => h("div.item", h("div.spread", h("bdi", name), h("span", value)), rest);
  const cap = (each) => {
    const tone = used(each) >= 1 ? "bad" : used(each) >= NEARLY_FULL ? "warn" : "";
    return item(capName(each), `${dollars(each.spent_usd)} of ${dollars(each.usd)}`, meter(used(each), tone));
  };
  return [
    h("h2", "Caps, failures and waits"),
    h(
      "div.thirds",
      h(
        "div",
        h("h3", "Spend caps"),
        caps.length ? caps.slice(0, MOST_CAPS).map(cap) : h("p.about", withCode("None is set. `caps:` in the config sets them.")),
        caps.length > MOST_CAPS && h("small", `And ${count(caps.length - MOST_CAPS)} with more room.`),
      ),
      h(
        "div",
        h("h3", "Failing backends"),
        failing.map(([name, each]) => item(name, counted(each.requests, "failure"), h("small", `Last failed ${moment(each.last)}.`))),
        h(
          "p.about",
          mode.failed
            ? `${counted(mode.failed, "request")} ended in an error, or the client left.`
            : failing.length ? "Another backend answered each time." : "None failed in this period.",
        ),
      ),
      h("div", h("h3", "The wait that plans add"), wait(mode)),
    ),
  ];
}

function wait({ drafts, total }) {
  if (!drafts) return h("p.about", "None: every request was a single call.");
  return h(
    "p.about",
    `${count(drafts.requests)} of ${counted(total.requests, "request")} had a draft checked first, and waited `,
    h("strong", seconds(drafts.mean_added_wait_s)),
    ` longer on average. The spend includes ${dollars(drafts.discarded_usd)} for drafts that were thrown away.`,
  );
}
