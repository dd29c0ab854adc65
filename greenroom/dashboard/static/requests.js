import { h } from "./dom.js";
import { ago, clock, hue, sum, time, words } from "./format.js";
import { card, empty, link, outcome, pill, share, stack, table } from "./parts.js";

let namesakes = null;

export const query = ({ model }) => (model ? { model } : {});

export function detail({ key, id }) {
  return key != null ? ["request", { key }] : id != null && ["request", { id }];
}

export function render(data, { parameters, detail }) {
  const filter = query(parameters);
  const choice = (text, model) =>
    h("a", { href: link("requests", model ? { model } : {}), "aria-current": model === filter.model && "true" }, text);
  const list = (title, rows, none) =>
    card(title, null, rows.length ? rowsTable(rows, filter, detail?.key, data.time) : h("p.quiet.padded", null, none));
  const ended = (none) => (data.tracing ? none : "The trace is off, so requests that have ended are not kept.");
  // The list of namesakes stays while one of them is open.
  if (parameters.id != null) namesakes = detail?.others?.length ? detail : null;
  else if (![namesakes, ...(namesakes?.others ?? [])].some((each) => each?.key === parameters.key)) namesakes = null;
  return [
    h("div.choices", null, choice("All models"), Object.entries(data.models).map(([key, name]) => choice(name, key))),
    h("div.split", null,
      h("div.lists", null,
        list("Slowest", data.slowest, ended("No request has ended yet.")),
        list("Failed or refused", data.failed, ended("None.")),
        list("Live the longest", data.live, "No request is live.")),
      h("div.detail", null, waterfall(detail, filter), sameId(filter, detail?.key))),
  ];
}

function rowsTable(rows, filter, chosen, now) {
  const longest = Math.max(...rows.map((row) => row.seconds));
  return table(["Request", "Model", "Took#", "Waits and run", "Longest wait", "When#"], rows.map((row) => {
    const waits = row.waits.map((wait) => ({ value: wait.seconds, hue: hue(wait.reason), title: `Waited ${time(wait.seconds)} ${wait.words}` }));
    const ran = row.seconds - sum(waits.map((wait) => wait.value));
    const parts = [...waits, { value: ran, hue: "blue", title: `Ran ${time(ran)}` }].filter((part) => part.value > row.seconds / 50);
    const [most] = row.waits;
    return h(
      "tr.opens", { class: row.key === chosen && "chosen" },
      h("td.name", null, h("a", { href: link("requests", { ...filter, key: row.key }), title: row.id }, row.id || "no id")),
      h("td.name", { title: row.model }, row.model),
      h("td.number", null, row.outcome === "refused" ? "refused" : time(row.seconds)),
      h("td", null, row.failure ? outcome(row.outcome, row.failure) : stack(parts, longest)),
      h("td.quiet", null, most && words(most.reason)),
      h("td.number.quiet", { title: clock(now - row.ago) }, ago(row.ago)),
    );
  }));
}

function sameId(filter, chosen) {
  if (!namesakes) return null;
  const others = namesakes.others.map((each) => ({ ...each, arrived: namesakes.time - each.ago - each.seconds }));
  const row = (each) => h("tr.opens", { class: each.key === chosen && "chosen" },
    h("td", null, h("a", { href: link("requests", { ...filter, key: each.key }) }, clock(each.arrived))),
    h("td.name", { title: each.model }, each.model),
    h("td", null, outcome(each.outcome)),
    h("td.number", null, time(each.seconds)));
  return card(`The latest ${others.length + 1} requests with this id`, null, table(["Arrived", "Model", "Outcome", "Took#"], [namesakes, ...others].map(row)));
}

function waterfall(request, filter) {
  if (!request) return empty("Why did it wait?", "Choose a request, or press / and type its id, to see each wait and its reason.");
  if (request.error) return empty("It cannot be opened", request.error);
  const whole = request.seconds || 1;
  const step = (part) => {
    const colour = part.kind === "wait" ? hue(part.reason) : part.failure ? "red" : ({ run: "blue", tokens: "green" }[part.kind] ?? "teal");
    const more = part.batch != null ? h("a", { href: link("timeline", { batch: part.batch }) }, "Open the batch")
      : part.key != null && h("a", { href: link("requests", { ...filter, key: part.key }) }, "Open the step");
    return h(
      "li", { class: part.kind === "wait" && part.seconds < whole / 100 && "slight" },
      h("p", null, part.words, " ", more),
      h("div.track", null, h(`i.${colour}`, { style: `left:min(${share(part.start / whole)},100% - 3px);width:${share(part.seconds / whole)}` })),
    );
  };
  const about = [`Arrived ${clock(request.arrived)}`, request.model, request.priority > 0 && `priority ${request.priority}`, request.shapes].filter(Boolean).join(" · ");
  return card(
    `Request ${request.id || "with no id"}`,
    [outcome(request.outcome), request.failure && pill(request.failure, "red"), request.cached && pill("cache hit", "teal"), h("b.total", null, request.outcome !== "refused" && time(request.seconds))],
    h("div.padded", null,
      h("p.quiet", null, about),
      request.outcome === "refused"
        ? h("p", null, `It was refused on arrival (${request.failure}), so it never waited.`)
        : [h("ol.waterfall", null, request.parts.map(step)),
          h("div.axis", null, [0, 0.25, 0.5, 0.75, 1].map((at) => h("span", null, time(at * request.seconds)))),
          request.summary && h("p.summary", null, request.summary),
          request.steps.length > 0 && [h("h3.summary", null, "Its steps"), h("ol.waterfall", null, request.steps.map(step))]]),
  );
}
