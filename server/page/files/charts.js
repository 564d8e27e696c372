// Charts of plain elements, so that they fit any width and their text keeps its size.
import { cssShare, h } from "./parts.js";

const LABELS = 8;

// A bar is {label, parts: {class: size}, readout}. The pointer, a finger or the arrow keys choose one to read.
export function barChart(name, bars, format, kind = "") {
  const tallest = Math.max(...bars.map((bar) => Object.values(bar.parts).reduce((sum, size) => sum + size, 0)));
  const step = roundStep((tallest || 1) / (kind === "low" ? 2 : 4));
  const ticks = Array.from({ length: Math.ceil((tallest || 1) / step) + 1 }, (_, at) => at * step);
  const top = ticks.at(-1);
  const every = Math.ceil(bars.length / (kind === "low" ? 3 : LABELS));
  const readout = h("p.readout", { ariaLive: "polite" });

  let chosen = bars.length - 1;
  function choose(at) {
    chosen = Math.min(Math.max(at, 0), bars.length - 1);
    columns.forEach((column, each) => column.classList.toggle("chosen", each === chosen));
    readout.textContent = bars[chosen].readout;
  }
  function onkeydown(event) {
    const to = { ArrowLeft: chosen - 1, ArrowRight: chosen + 1, Home: 0, End: bars.length }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    choose(to);
  }

  const columns = bars.map((bar, at) => {
    const fromEnd = (bars.length - 1 - at) / every;
    return h(
      "div.bar",
      { onpointerenter: () => choose(at) },
      Object.entries(bar.parts).map(([part, size]) => h(`i.${part}`, { style: { height: cssShare(size / top) } })),
      Number.isInteger(fromEnd) && h(fromEnd % 2 ? "span.minor" : "span", bar.label),
    );
  });
  readout.textContent = bars[chosen].readout;
  const lines = ticks.map((tick) => h("div.line", { style: { bottom: cssShare(tick / top) } }, h("span", format(tick))));
  const chart = { tabIndex: 0, role: "group", ariaLabel: `${name}. The arrow keys read each bar.`, onkeydown };
  return [h(`div.chart.${kind}`, chart, lines, h("div.bars", columns)), readout];
}

// A measured loss and its interval, on a line with zero and the limit.
export function intervalChart(loss, limit, tone) {
  const [low, high] = [Math.min(loss.low, 0), Math.max(loss.high, limit ?? 0, 0.001)];
  const place = (value) => 0.06 + (0.88 * (value - low)) / (high - low);
  const tick = (value, label) => h("i.tick", { style: { left: cssShare(place(value)) } }, h("span", label));
  return h(
    "div.interval",
    { ariaHidden: "true" },
    h("i.axis"),
    h(`i.range.${tone}`, { style: { left: cssShare(place(loss.low)), width: cssShare(place(loss.high) - place(loss.low)) } }),
    (limit == null || place(limit) - place(0) > 0.08) && tick(0, "0"),
    limit != null && tick(limit, "limit"),
    h(`i.dot.${tone}`, { style: { left: cssShare(place(loss.estimate)) } }),
  );
}

function roundStep(size) {
  const power = 10 ** Math.floor(Math.log10(size));
  return power * [1, 2, 5, 10].find((times) => times * power >= size);
}
