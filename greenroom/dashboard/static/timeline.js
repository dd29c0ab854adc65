import { batchCard } from "./batch.js";
import { h, svg } from "./dom.js";
import { clock, count, hue, plural, roundUp, time, words } from "./format.js";
import { card, empty, key, link, pill } from "./parts.js";

const GUTTER = 168;
const MAP = 34;
const RULER = MAP + 32;
const MAP_BARS = 200;
const NEAR_PIXELS = 8;
const FEWEST = 12;
const TITLE = 28;
const HEIGHTS = { queue: 14, batch: 24, request: 14 };

// What is in sight: `span` seconds that end `back` before the data do. Null fits the batches.
const sight = { span: null, back: 0, drawn: 1, pixels: 1, seconds: 1, chosen: null, entry: null };
let drag = null;

const ofRun = (run) => (run == null ? {} : { run });

export const query = ({ before, around, run }) => (before ? { before, ...ofRun(run) } : around ? { around, ...ofRun(run) } : {});
export const detail = ({ batch, run }) => batch != null && ["batch", { number: batch, ...ofRun(run) }];
export const holds = ({ batch, before, around }) => (batch ?? before ?? around) != null || sight.back > 0 || drag != null;
export const resume = () => void (sight.back = 0);

const batchLanes = (data) => data.models.flatMap((model) => model.lanes).filter((lane) => lane.kind === "batch" && lane.spans.length);
const spanOf = (data, number) => batchLanes(data).flatMap((lane) => lane.spans).find((span) => String(span.number) === number);
const middle = (span) => (span.start + span.end) / 2;

/** Where to go instead, if the batch that a link opens is in another part of the trace. */
export function redirect({ data, detail, parameters: { batch, around } }) {
  return detail?.number != null && !spanOf(data, batch) && around !== batch && link("timeline", { around: batch, batch });
}

/** Where each of the buttons that change the part leads, if anywhere. */
function parts(data, { before, around }) {
  const latest = (before ?? around) != null && "#timeline";
  return {
    earlier: data.earlier != null && link("timeline", { before: data.earlier }),
    later: data.later != null ? link("timeline", { around: data.later }) : latest,
    latest,
  };
}

export function render(data, { parameters, detail }) {
  if (!data.tracing) return empty("The trace is off", "Make the engine with a trace_capacity above 0.");
  // A button that came and went, or was disabled, would take the focus with it.
  const leads = parts(data, parameters);
  const button = (action, text, title) =>
    h("button", { type: "button", "data-action": action, title, "aria-label": title, "aria-disabled": leads[action] === false && "true" }, text);
  const legend = (title, reasons, lead) => Object.keys(reasons).length > 0 &&
    h("p.keys", { class: reasons === data.waited && "waits" }, h("b", null, title), Object.keys(reasons).sort().map((reason) => h("span", { title: `${lead} ${reasons[reason]}` }, key(hue(reason), words(reason)))));
  return [
    card(
      "Timeline",
      [h("span.quiet", null, `${time(data.seconds)} of the trace, until ${clock(data.time - data.ago)}`),
        h("span", null, data.partial && pill("The trace has moved on, so only some batches are left", "amber")),
        h("div.tools", null,
          button("earlier", "Earlier"), button("later", "Later"), button("latest", "Latest"),
          button("s", "−", "Zoom out (s)"), button("w", "+", "Zoom in (w)"), button("all", "All", "Show all"))],
      drawing(data, parameters),
      h("div.legends", null, legend("Batch left", data.left_because, "Left because"), legend("Queue waited", data.waited, "Waited")),
    ),
    h("div", { class: detail && "drawer" }, batchCard(detail)),
  ];
}

const median = (values) => values.sort((a, b) => a - b)[values.length >> 1];

function fittingSpan(data) {
  const lanes = batchLanes(data);
  const usual = median(lanes.map((lane) => median(lane.spans.map((span) => span.end - span.start))));
  const starts = lanes.flatMap((lane) => lane.spans.slice(-FEWEST).map((span) => span.start));
  const latest = data.seconds - (starts.sort((a, b) => a - b).slice(-FEWEST)[0] ?? 0);
  // The usual batch has room for its size, and the latest few stay in sight.
  return roundUp(Math.max((usual * sight.pixels) / 32 || data.seconds, latest, 1e-4));
}

function drawing(data, parameters) {
  const width = Math.max(document.querySelector("main").clientWidth - 2, GUTTER + 116);
  sight.pixels = width - GUTTER - 16;
  sight.seconds = Math.max(data.seconds, 1e-6);
  const span = (sight.drawn = Math.min(sight.span ?? fittingSpan(data), sight.seconds));
  [sight.back, sight.entry] = [sight.entry ?? sight.back, null];
  const chosen = spanOf(data, parameters.batch);
  if (chosen && chosen !== sight.chosen) {
    const edge = sight.seconds - sight.back;
    if (chosen.start > edge || chosen.end < edge - span) sight.back = sight.seconds - middle(chosen) - span / 2;
  }
  sight.chosen = chosen;
  sight.back = Math.min(Math.max(sight.back, 0), sight.seconds - span);
  const right = sight.seconds - sight.back;
  const x = (seconds) => GUTTER + sight.pixels * Math.min(Math.max(1 - (right - seconds) / span, 0), 1);
  const shapes = [];
  let y = RULER;
  for (const model of data.models) {
    shapes.push(svg("line", { class: "rule", x1: 0, x2: width, y1: y + 0.5, y2: y + 0.5 }), svg("text", { class: "title", x: 16, y: y + 19 }, model.name));
    y += TITLE;
    for (const lane of model.lanes) {
      const height = HEIGHTS[lane.kind];
      const name = lane.device && lane.device !== "cpu" ? `${lane.name} (${lane.device})` : lane.name;
      const inSight = lane.spans.filter((each) => each.end >= right - span && each.start <= right);
      shapes.push(
        svg("text", { x: 28, y: y + height / 2 + 4 }, name),
        svg("rect", { class: "lane", x: GUTTER, y, width: sight.pixels, height, rx: 3 }),
        svg("g", null, inSight.map((each) => bar(data, lane.kind, each, x, y, height, parameters))),
      );
      y += height + 4;
    }
    y += 6;
  }
  const step = roundUp(span / Math.max(sight.pixels / 130, 1));
  const ticks = [];
  for (let at = Math.ceil((sight.back + data.ago) / step) * step; at <= sight.back + data.ago + span; at += step) {
    const left = x(sight.seconds + data.ago - at);
    const [scale, unit] = step >= 1 || sight.back + data.ago + span > 1.5 ? [1, "s"] : [1e3, "ms"];
    ticks.push(
      svg("line", { class: "tick", x1: left, x2: left, y1: RULER - 4, y2: y }),
      svg("text", { x: left, y: RULER - 10, "text-anchor": left > width - 50 ? "end" : "middle" }, at ? `−${Number((at * scale).toPrecision(8))} ${unit}` : "now"),
    );
  }
  const label = "Timeline. The arrow keys choose a batch.";
  return svg("svg", { class: "timeline", width, height: y, tabindex: 0, role: "application", "aria-label": label }, map(data, right - span, right), svg("g", null, ticks), shapes);
}

/** Requests run over the whole of the data, and a frame round the part that is in sight. */
function map(data, since, until) {
  const x = (seconds) => GUTTER + (sight.pixels * seconds) / sight.seconds;
  const counts = new Array(MAP_BARS).fill(0);
  for (const span of batchLanes(data).flatMap((lane) => lane.spans)) {
    counts[Math.min(Math.max(Math.floor((MAP_BARS * span.start) / sight.seconds), 0), MAP_BARS - 1)] += span.requests;
  }
  const [most, each, floor] = [Math.max(...counts, 1), sight.pixels / MAP_BARS, MAP - 2];
  const bars = counts.map((requests, index) =>
    requests ? `M${(GUTTER + index * each).toFixed(1)} ${floor}v${(-1 - (20 * requests) / most).toFixed(1)}h${(0.8 * each).toFixed(1)}V${floor}Z` : "");
  return svg(
    "g", { class: "map" },
    svg("text", { x: 16, y: 24 }, "requests run"),
    svg("rect", { class: "lane", x: GUTTER, y: 8, width: sight.pixels, height: floor - 8, rx: 3 }),
    svg("path", { d: bars.join("") }),
    svg("line", { x1: 0, x2: "100%", y1: MAP + 6.5, y2: MAP + 6.5 }),
    svg("rect", { class: "frame", x: x(since).toFixed(1), y: 7, width: Math.max(x(until) - x(since), 2).toFixed(1), height: floor - 6, rx: 3 }),
  );
}

function bar(data, kind, span, x, y, height, parameters) {
  const left = x(span.start);
  const full = x(span.end) - left;
  const width = full > 4 ? full - 1 : Math.max(full, 1.5);
  const took = time(span.end - span.start);
  const { title, text, ...attributes } = {
    queue: () => ({ class: `wait ${hue(span.reason)}`, text: words(span.reason), title: `The queue waited ${took} ${data.waited[span.reason]}` }),
    batch: () => ({
      class: `${span.failure ? "red" : hue(span.reason)}${String(span.number) === parameters.batch ? " chosen" : ""}`,
      "data-batch": span.number,
      text: count(span.requests),
      title: `${plural(span.requests, "request")} in ${took}. It left because ${data.left_because[span.reason]}.`,
    }),
    request: () => ({ class: `stream ${span.outcome === "failed" ? "red" : "teal"}`, "data-key": span.key, text: span.id, title: `${span.id}: ${plural(span.tokens, "token")} in ${took}` }),
  }[kind]();
  return [
    svg("rect", { ...attributes, x: left.toFixed(1), y, width: width.toFixed(1), height, rx: width > 6 ? 3 : 0 }, svg("title", null, title)),
    width > 7 * text.length + 4 && svg("text", { class: `inside ${kind}`, x: (left + width / 2).toFixed(1), y: y + height / 2 + 3.7 }, text),
  ];
}

function zoom(factor, at) {
  const span = Math.min(Math.max(sight.drawn * factor, 1e-5), sight.seconds);
  sight.back += (sight.drawn - span) * (1 - at);
  sight.span = span;
}

function neighbour(data, number, key) {
  const lanes = batchLanes(data);
  const row = lanes.findIndex((lane) => lane.spans.some((span) => String(span.number) === number));
  if (row < 0) return lanes[0]?.spans.at(-1);
  const { spans } = lanes[row];
  const index = spans.findIndex((span) => String(span.number) === number);
  if (key === "ArrowLeft" || key === "ArrowRight") return spans[index + (key === "ArrowLeft" ? -1 : 1)];
  const distance = (span) => Math.abs(middle(span) - middle(spans[index]));
  return lanes[row + (key === "ArrowUp" ? -1 : 1)]?.spans.reduce((best, span) => (distance(span) < distance(best) ? span : best));
}

/** A key or a button. Says whether it meant anything here. */
export function act(action, { data, parameters, go }) {
  const leads = parts(data, parameters);
  if (Object.hasOwn(leads, action)) {
    // A later part is entered at its start, and an earlier one at its end.
    if (leads[action]) sight.entry = leads[action] !== "#timeline" && action === "later" ? Infinity : 0;
    if (leads[action]) go(leads[action]);
    return false;
  } else if (action === "w" || action === "s") {
    zoom(action === "w" ? 0.5 : 2, sight.back ? 0.5 : 1);
    const chosen = spanOf(data, parameters.batch);
    if (chosen) sight.back = sight.seconds - middle(chosen) - sight.span / 2;
  } else if (action === "a" || action === "d") sight.back += ((action === "a" ? 1 : -1) * sight.drawn) / 4;
  else if (action === "all") sight.span = Infinity;
  else if (action.startsWith("Arrow") && document.activeElement.matches("body, .timeline, nav a, .tools button")) {
    const next = neighbour(data, parameters.batch, action);
    if (next) go(link("timeline", { ...query(parameters), batch: next.number }), { replace: true });
  } else return false;
  return true;
}

/** A short batch is a hairline, so a click beside it counts. */
function nearest(surface, { clientX: x, clientY: y }) {
  let [best, least] = [{}, NEAR_PIXELS];
  for (const bar of surface.querySelectorAll("[data-batch], [data-key]")) {
    const { left, right, top, bottom } = bar.getBoundingClientRect();
    const distance = Math.max(left - x, x - right, 0);
    if (top <= y && y <= bottom && distance <= least) [best, least] = [{ ...bar.dataset }, distance];
  }
  return best;
}

/** Says whether the drawing has changed. */
export function point(event, { parameters, go }) {
  const surface = event.target.closest?.(".timeline");
  if (event.type === "wheel" && surface && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    zoom(Math.exp(event.deltaY / 300), (event.clientX - surface.getBoundingClientRect().left - GUTTER) / sight.pixels);
    return true;
  }
  if (event.type === "pointerdown" && surface && event.button === 0) {
    const onMap = event.target.closest(".map") != null;
    const along = (event.clientX - surface.getBoundingClientRect().left - GUTTER) / sight.pixels;
    if (onMap) sight.back = (1 - along) * sight.seconds - sight.drawn / 2;
    const scale = (onMap ? -sight.seconds : sight.drawn) / sight.pixels;
    drag = { x: event.clientX, back: sight.back, scale, moved: false, on: nearest(surface, event) };
    return onMap;
  } else if (event.type === "pointermove" && drag && (drag.moved || Math.abs(event.clientX - drag.x) > 4)) {
    drag.moved = true;
    sight.back = drag.back + (event.clientX - drag.x) * drag.scale;
    return true;
  } else if (drag && (event.type === "pointerup" || event.type === "pointercancel")) {
    const { batch, key } = drag.moved || event.type === "pointercancel" ? {} : drag.on;
    drag = null;
    if (batch) go(link("timeline", { ...query(parameters), batch }));
    else if (key) go(link("requests", { key }));
  }
  return false;
}
