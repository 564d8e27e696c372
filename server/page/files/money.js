// The sections on what was spent and saved. `mode` is the live or the shadow part of /v1/usage.
import { barChart } from "./charts.js";
import { clock, count, counted, day, dayOrClock, dollars, duration, h, meter, percent, table, withCode } from "./parts.js";

const MOST_ROWS = 12;
const FEWEST_HOURS = 12;

export function saved(mode, isShadow, period, { routes }) {
  const { saving_usd, saving, reference_cost_usd, requests, spot_checks } = mode.total;
  const isLoss = saving_usd < -1e-9;
  const verb = isShadow ? (isLoss ? "Would have cost extra" : "Would have saved") : isLoss ? "Extra cost" : "Saved";
  const fillsPeriod = Date.now() - Date.parse(mode.first) > (period.steps - 2) * period.stepMs;
  const references = new Set(Object.values(routes).map((route) => route.reference));
  const reference = references.size === 1 ? `${[...references][0]}, the reference,` : "the reference models";
  return h(
    "div",
    h("h2", `${verb} ${fillsPeriod ? `in the last ${period.name}` : `since ${dayOrClock(mode.first)}`}`),
    h(`p.figure.${isLoss ? "warn" : "good"}`, dollars(Math.abs(saving_usd))),
    h(
      "p.about",
      saving == null
        ? `On ${counted(requests, "request")}. `
        : `${percent(Math.abs(saving))} ${isLoss ? "over" : "of"} the ${dollars(reference_cost_usd)} that ${reference} ` +
            `would cost for ${counted(requests, "request")}. `,
      spot_checks && `That is after ${dollars(spot_checks.cost_usd)} for checking and learning. `,
      mode.unpriced > 0 && `It leaves out ${count(mode.unpriced)} with no known price.`,
    ),
  );
}

export function month({ month, total }) {
  const bill = month.reference_cost_usd - month.saving_usd;
  const basis = duration(Math.max(month.measured_s, 3600)).replace("60 minutes", "hour");
  return h(
    "div",
    h("h2", "A month at this pace"),
    h("p.figure", dollars(Math.abs(month.saving_usd)), h("span.unit", month.saving_usd < -1e-9 ? " more" : " saved")),
    h(
      "p.about",
      `A bill of ${dollars(bill)} in place of ${dollars(month.reference_cost_usd)}, going by the last ${basis}.`,
      total.spot_checks && " Checking and learning count for at most their daily cap.",
      month.measured_s < 86400 && " That is a rough guide, so early.",
    ),
  );
}

export function timeline(mode, { step_s, time }) {
  const byStart = new Map(mode.timeline.map((each) => [Date.parse(each.start), each]));
  const step = 1000 * step_s;
  const isHourly = step_s === 3600;
  const last = Math.max(Math.floor(Date.parse(time) / step) * step, ...byStart.keys());
  const first = Math.min(last - (isHourly ? FEWEST_HOURS - 1 : 0) * step, ...byStart.keys());
  const end = Math.min(last, Math.max(...byStart.keys()) + 48 * step); // a long silence is not drawn
  const bars = [];
  for (let start = first; start <= end; start += step) {
    const { requests = 0, reference_cost_usd = 0, saving_usd = 0 } = byStart.get(start) ?? {};
    const [saved, over] = [Math.max(saving_usd, 0), Math.max(-saving_usd, 0)];
    const change = over > 1e-9 ? `${dollars(over)} more than the reference` : `${dollars(saved)} saved`;
    const sums = `${counted(requests, "request")}, ${dollars(reference_cost_usd - saving_usd)} spent, ${change}`;
    const label = isHourly ? clock(start) : day(start);
    bars.push({ label, parts: { spent: reference_cost_usd - saved, saved, over }, readout: `${label}: ${sums}` });
  }
  const names = { spent: "Spent", saved: "Saved", over: "Spent beyond the reference's bill" };
  const shown = Object.keys(names).filter((part) => part !== "over" || bars.some((bar) => bar.parts.over > 1e-9));
  const title = `Spent and saved each ${isHourly ? "hour" : "day"}`;
  return [
    h("div.spread", h("h2", title), h("div.legend", shown.map((part) => h("span", h(`i.swatch.${part}`), names[part])))),
    barChart(title, bars, (usd) => dollars(usd).replace(/\.00$/, "")),
  ];
}

export function shares(mode) {
  const checksUsd = mode.total.spot_checks?.cost_usd;
  const tells = (lines, onlyOne) => Object.keys(lines).some((name) => name !== onlyOne);
  return [
    h("h2", "Where the money goes"),
    tells(mode.by_route, "auto") && shareTable("Route", mode.by_route),
    tells(mode.by_client, "no key") && shareTable("Key", mode.by_client),
    // Routes and keys include their checks. With this row, the backends add up to the same.
    shareTable("Backend", mode.by_backend, checksUsd ? [["Checks, learning", "", dollars(checksUsd), dollars(-checksUsd), ""]] : []),
  ];
}

function shareTable(heading, linesByName, lastRows = []) {
  const lines = Object.entries(linesByName);
  const rows = lines.slice(0, MOST_ROWS).map(([name, line]) => [
    h("bdi", name),
    count(line.requests),
    dollars(line.reference_cost_usd - line.saving_usd),
    dollars(line.saving_usd),
    [percent(line.saving), meter(line.saving ?? 0, "good")],
  ]);
  return [
    table([heading, "Requests", "Spent", "Saved", "Saving"], [...rows, ...lastRows]),
    lines.length > MOST_ROWS && h("small", `And ${count(lines.length - MOST_ROWS)} smaller ones, which /v1/usage lists.`),
  ];
}

export function causes(mode, { passed_through }) {
  const found = Object.values(mode.to_reference);
  const most = Math.max(...found.map((each) => each.cost_usd));
  const item = (name, { requests, cost_usd }, ...rest) =>
    h("div.item", h("div.spread", h("strong", name), h("span", `${counted(requests, "request")} · ${dollars(cost_usd)}`)), rest);
  return [
    h("h2", "Why requests went to the reference"),
    found.length
      ? h("div", found.map((each) => item(each.why, each, meter(each.cost_usd / (most || 1)), h("small", withCode(each.remedy)))))
      : h("p.about", "None did."),
    passed_through.length > 0 && [
      h("h3", "Models that were not routed"),
      h(
        "div",
        passed_through.slice(0, MOST_ROWS).map((each) =>
          item(h("bdi", each.model), each, h("small", each.config_line ? ["To route it, add to router.yaml: ", h("code", each.config_line)] : "It is routed now.")),
        ),
      ),
    ],
  ];
}
