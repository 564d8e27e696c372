// Small pieces that the sections are made of. Text only ever becomes a text node, never markup.

// h("p.about", {title: "..."}, "text", child, [children]). Null and false children are left out.
export function h(name, ...contents) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  if (contents[0]?.constructor === Object) {
    const { style, ...properties } = contents.shift();
    Object.assign(element.style, style);
    Object.assign(element, properties);
  }
  element.append(...contents.flat(Infinity).filter((each) => each || each === 0));
  return element;
}

export function table(headings, rows) {
  const head = h("tr", headings.map((each) => h("th", { scope: "col" }, each)));
  const body = rows.map(([name, ...cells]) => h("tr", h("th", { scope: "row" }, name), cells.map((each) => h("td", each))));
  return h("div.scroll", h("table", h("thead", head), h("tbody", body)));
}

export const meter = (share, tone = "") => h(`span.meter.${tone}`, h("i", { style: { width: cssShare(share) } }));
export const cssShare = (share) => `${100 * Math.min(Math.max(share, 0), 1)}%`;

// For the gateway's own sentences, which put `code` in backticks.
export const withCode = (sentence) => sentence.split("`").map((part, at) => (at % 2 ? h("code", part) : part));

const number = (value, options) => value.toLocaleString("en-US", { signDisplay: "negative", ...options }).replace("-", "−");
export const count = (value) => number(value);
export const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => (share == null ? "–" : number(share, { style: "percent" }));
export const points = (loss) => number(100 * loss, { minimumFractionDigits: 1, maximumFractionDigits: 1 });
export const limitOf = (loss) => counted(Number((100 * loss).toFixed(3)), "point");
export const seconds = (value) => (value < 1 ? `${Math.round(1000 * value)} ms` : `${value.toFixed(1)} s`);

export function dollars(usd) {
  if (usd == null) return "no price";
  const size = Math.abs(usd) < 1e-9 ? 0 : Math.abs(usd);
  const digits = size && size < 0.1 ? { maximumSignificantDigits: 2 } : size >= 100 || !size ? { maximumFractionDigits: 0 } : {};
  return number(size && usd, { style: "currency", currency: "USD", ...digits });
}

export function duration(totalS) {
  const [size, unit] = [[86400, "day"], [3600, "hour"]].find(([size]) => totalS >= 2 * size) ?? [60, "minute"];
  return counted(Math.max(Math.round(totalS / size), 1), unit);
}

const DAY = { month: "short", day: "numeric" };
const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
export const day = (time) => new Date(time).toLocaleDateString("en-US", { ...DAY, timeZone: "UTC" });
export const clock = (time) => new Date(time).toLocaleTimeString("en-US", CLOCK);

const isToday = (time) => new Date(time).toDateString() === new Date().toDateString();
export const dayOrClock = (time) => (isToday(time) ? clock(time) : day(time));
export const moment = (time) => new Date(time).toLocaleString("en-US", { ...CLOCK, ...(isToday(time) ? { second: "2-digit" } : DAY) });
