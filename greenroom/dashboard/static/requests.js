import { h } from "./dom.js";
import { ago, hue, sum, time, words } from "./format.js";
import { card, empty, link, outcome, pill, share, stack, table } from "./parts.js";

export const query = ({ model }) => (model ? { model } : {});

export function detail({ key, id }) {
  return key != null ? ["request", { key }] : id != null && ["request", { id }];
}

export function render(data, { parameters, detail }) {
  const filter = query(parameters);
  const choice = (text, model) =>
    h("a", { href: link("requests", model ? { model } : {}), "aria-current": model === filter.model && "true" }, text);
  const list = (title, rows, none) =>
    card(title, null, rows.length ? rowsTable(rows, filter, detail?.key) : h("p.quiet.padded", null, none));
  return [
    h("div.choices", null, choice("All models"), Object.entries(data.models).map(([key, name]) => choice(name, key))),
    h("div.split", null,
      h("div.lists", null,
        list("Slowest", data.slowest, "No request has ended yet."),
        list("Failed or refused", data.failed, "None."),
        list("Live the longest", data.live, "No request is live.")),
      h("div.detail", null, waterfall(detail, filter))),
  ];
}

function rowsTable(rows, filter, chosen) {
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
      h("td.number.quiet", null, ago(row.ago)),
    );
  }));
}

function waterfall(request, filter) {
  if (!request) return empty("Why did it wait?", "Choose a request, or press / and type its id, to see each wait and its reason.");
  if (request.error) return empty("It cannot be opened", request.error);
  const whole = request.seconds || 1;
  const step = (part) => {
    const colour = part.kind === "wait" ? hue(part.reason) : part.failure ? "red" : { run: "blue", tokens: "green", step: "teal" }[part.kind];
    const more = part.batch != null ? h("a", { href: link("timeline", { batch: part.batch }) }, "Open the batch")
      : part.key != null && h("a", { href: link("requests", { ...filter, key: part.key }) }, "Open the step");
    return h(
      "li", { class: part.kind === "wait" && part.seconds < whole / 100 && "slight" },
      h("p", null, part.words, " ", more),
      h("div.track", null, h(`i.${colour}`, { style: `left:min(${share(part.start / whole)},100% - 3px);width:${share(part.seconds / whole)}` })),
    );
  };
  const about = [request.model, request.priority > 0 && `priority ${request.priority}`, request.shapes].filter(Boolean).join(" · ");
  return card(
    `Request ${request.id || "with no id"}`,
    [outcome(request.outcome), request.failure && pill(request.failure, "red"), h("b.total", null, request.outcome !== "refused" && time(request.seconds))],
    h("div.padded", null,
      h("p.quiet", null, about),
      request.outcome === "refused"
        ? h("p", null, `It was refused on arrival (${request.failure}), so it never waited.`)
        : [h("ol.waterfall", null, request.parts.map(step)), h("div.axis", null, [0, 0.25, 0.5, 0.75, 1].map((at) => h("span", null, time(at * request.seconds))))]),
  );
}
