// The pieces that several views share.

import { h, svg } from "./dom.js";
import { ago, clock, roundUp, sum, words } from "./format.js";

let run = null;

/** Batches are numbered afresh in each run of an engine, so a link to one names its run. */
export const setRun = (value) => void (run = value);

export function link(view, parameters) {
  const numbered = run && ["batch", "before", "around"].some((name) => name in parameters);
  return `#${view}?${new URLSearchParams(numbered ? { ...parameters, run } : parameters)}`;
}

export const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", null, part) : part));
export const pill = (text, hue = "grey") => h(`span.pill.${hue}`, null, text);
export const key = (hue, ...text) => h("span.key", null, h(`i.${hue}`), h("span", null, text));
export const empty = (title, text) => h("div.card.empty", null, h("h2", null, title), h("p", null, text));
export const fact = (name, value, hue) => h("div.fact", null, h("dt", null, name), h("dd", { class: hue }, value));
export const share = (part) => `${(100 * Math.min(Math.max(part, 0), 1)).toFixed(2)}%`;

const OUTCOMES = { succeeded: "green", failed: "red", refused: "red", running: "blue", waiting: "amber" };
export const outcome = (name, text = name) => pill(text, OUTCOMES[name]);

export const card = (title, extras, ...body) =>
  h("section.card", null, h("div.head", null, h("h2", { title }, title), extras), body);

export const figure = (value, unit) => h("p.figure", null, h("b", null, value), h("span", null, unit));

export const panel = (title, ...body) => h("div.panel", null, h("h3", null, title), body);

/** A panel's title, with the time that its figures cover. */
export const covering = (title, period) => [title, h("span.period", null, period)];

/** Restarts and their causes. `now` is the Unix time that `ago` counts back from. */
export function incidents(rows, now) {
  const row = (each) => h("li", null,
    h("time.quiet", { title: ago(each.ago) }, clock(now - each.ago, 0)),
    h("span", null, pill(words(each.kind) + (each.times > 1 ? ` ${each.times} times` : ""), "red")),
    h("span", null, h("b", { title: each.actor }, [each.model, each.actor.split(/\/load \d+\/?/).slice(1).at(-1)].filter(Boolean).join(", ")), " ", each.cause));
  return h("ul.incidents", null, rows.map(row));
}

/** A heading that ends in # is for numbers, and is set to the right. */
export function table(headings, rows) {
  const cell = (text) => h("th", { scope: "col", class: text.endsWith("#") && "number" }, text.replace(/#$/, ""));
  return h("div.scroll", null, h("table", null, h("thead", null, h("tr", null, headings.map(cell))), h("tbody", null, rows)));
}

/** Parts, each { value, hue, title }, side by side in a track that stands for `total`. */
export function stack(parts, total = sum(parts.map((part) => part.value))) {
  const drawn = parts.filter((part) => part.value > 0 && total > 0);
  return h("div.stack", null, drawn.map(({ value, hue, title }) => h(`i.${hue}`, { style: `width:${share(value / total)}`, title })));
}

/** The last minute. Each of `series` is { name, values, hue, filled, bridged }; unbridged, a null is a gap. */
export function history(series, format, label) {
  const values = series.flatMap((each) => each.values);
  if (!values.length) return h("div.chart.blank", null, "The first second is not over yet.");
  const top = roundUp(Math.max(...values) || 1, [1, 2, 3, 4, 6, 8, 10]);
  const steps = Math.max(series[0].values.length - 1, 1);
  const paths = series.map(({ values, hue, filled, bridged }) => {
    let line = "";
    values.forEach((value, index) => {
      if (value == null) return;
      const point = `${((100 * index) / steps).toFixed(2)} ${(100 - (100 * value) / top).toFixed(2)}`;
      line += line && (bridged || values[index - 1] != null) ? `L${point}` : `M${point}h0`;
    });
    return [filled && svg("path", { class: `area ${hue}`, d: `${line}V100H0Z` }), svg("path", { class: `line ${hue}`, d: line })];
  });
  const readings = series[0].values.map((_, index, all) => {
    const known = series.filter(({ values }) => values[index] != null);
    return [`${all.length - index} s ago`, ...known.map(({ name, values }) => `${name} ${format(values[index])}`)].join(" · ");
  });
  return h(
    "div.chart", { role: "img", "aria-label": `${label}. ${readings.at(-1)}`, "data-readings": readings.join("\n") },
    svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, paths),
    h("span.top", null, format(top)),
    h("div.axis", null, h("span", null, `${series[0].values.length} s ago`), h("span", null, "now")),
  );
}
