// The measured loss, and what each route has learned.
import { barChart, intervalChart } from "./charts.js";
import { clock, count, counted, day, dayOrClock, h, limitOf, meter, moment, percent, points, withCode } from "./parts.js";

const HISTORY_BARS = 48;
const MOST_EVENTS = 4;

// How a route's loss stands against its limit: a tone, and words.
function verdict({ loss, limit, is_broken, is_retreating }) {
  if (is_broken) return ["bad", is_retreating ? "Retreated" : "Over the limit"];
  if (!loss) return ["", "Loss not measured"];
  if (limit == null) return ["", "No limit is set"];
  if (loss.high <= limit) return ["good", "Within the limit"];
  if (loss.low > limit) return ["bad", "Over the limit"];
  return loss.estimate <= limit ? ["likely", "Probably within the limit"] : ["warn", "May be over the limit"];
}

function interval({ loss, limit, checks }) {
  const against = limit == null ? "" : ` The limit is ${limitOf(limit)}.`;
  return `95% interval: ${points(loss.low)} to ${points(loss.high)}${checks ? `, from ${counted(checks, "check")}` : ""}.${against}`;
}

// Of several routes, the one that is worst off: a mean would hide it.
export function loss({ routes }) {
  const excess = ([, route]) => route.is_broken + route.loss.estimate - (route.limit ?? 0);
  const all = Object.entries(routes);
  const measured = all.filter(([, route]) => route.loss).sort((one, other) => excess(other) - excess(one));
  if (!measured.length) {
    const isOn = all.some(([, route]) => route.is_checked);
    const how = isOn ? "No cheap answer has been judged yet." : "No answers are being compared with the reference's. `serve --learn USD` measures the loss, within that many dollars a day.";
    return h("div", h("h2", "Accuracy lost"), h("p.figure", "Not measured"), h("p.about", withCode(how)));
  }
  const [name, route] = measured[0];
  const [tone, words] = verdict(route);
  const unmeasured = all.length - measured.length;
  return h(
    "div",
    h("div.spread", h("h2", "Accuracy lost"), h(`span.badge.${tone}`, words)),
    h("p.figure", points(route.loss.estimate), h("span.unit", " points")),
    intervalChart(route.loss, route.limit, tone),
    h(
      "p.about",
      all.length > 1 && `On ${name}${measured.length > 1 ? ", the worst route" : ""}. `,
      interval(route),
      unmeasured > 0 && ` Not measured on ${counted(unmeasured, "route")}.`,
    ),
  );
}

export function quality({ routes, time }) {
  const section = ([name, route]) => {
    const [tone, words] = verdict(route);
    return h(
      "div.route",
      h("h3", h("bdi", name === "auto" && Object.keys(routes).length === 1 ? "" : `${name} `), h(`span.badge.${tone}`, words)),
      route.loss && h("p", `The measured loss is ${points(route.loss.estimate)} points against ${route.reference}. ${interval(route)}`),
      h("p.about", withCode(route.summary)),
      h("div.thirds", route.learning && learning(route.learning, time), limits(route)),
    );
  };
  return [h("h2", "Quality and learning"), Object.entries(routes).map(section)];
}

function learning({ labels, proven_saving, events }, now) {
  const event = (each) => h("li", h("small", { title: moment(each.time) }, dayOrClock(each.time)), h(each.kind === "retreat" ? "span.bad" : "span", each.what));
  return [
    h(
      "div",
      h("h3", `Proven saving: ${percent(proven_saving)}`, labels != null && h("span.about", ` · ${counted(labels, "label")} so far`)),
      events.length > 0 && history(events, Date.parse(now)),
    ),
    events.length > 0 && h("div", h("h3", "Versions and retreats"), h("ul.events", events.slice(-MOST_EVENTS).reverse().map(event)),
      events.length > MOST_EVENTS && h("small", `And ${count(events.length - MOST_EVENTS)} earlier.`)),
  ];
}

// The saving that was proven at each time. A bar shows its lowest, so that a short retreat is seen.
function history(events, now) {
  const times = events.map((each) => Date.parse(each.time));
  const width = Math.max(now - times[0], 60_000) / (HISTORY_BARS - 2);
  const label = now - times[0] > 2 * 86_400_000 ? day : clock;
  const bars = Array.from({ length: HISTORY_BARS }, (_, at) => {
    const end = now - (HISTORY_BARS - 1 - at) * width;
    const isBroken = at < HISTORY_BARS - 1 && events.some((each, n) => each.kind === "retreat" && end - width < times[n] && times[n] <= end);
    const saving = isBroken ? 0 : (events[times.findLastIndex((time) => time <= end)]?.saving ?? 0);
    return { label: label(end), parts: { saved: Math.max(saving, 0) }, readout: `${end === now ? "Now" : moment(end)}: ${percent(saving)}` };
  });
  return barChart("The proven saving over time", bars, percent, "low");
}

function limits({ saving_by_limit, limit }) {
  const row = (each) =>
    h(
      "div",
      h("div.spread", h(each.limit === limit ? "strong" : "span", limitOf(each.limit), each.limit === limit && " (yours)"), percent(each.saving)),
      meter(each.saving, "good"),
    );
  return saving_by_limit.length > 0 && h("div.limits", h("h3", "What another limit would save"), saving_by_limit.map(row));
}
