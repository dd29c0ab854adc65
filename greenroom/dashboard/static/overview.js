import { h } from "./dom.js";
import { count, hue, percent, plural, rate, sum, time, words } from "./format.js";
import { card, empty, fact, figure, history, key, link, panel, pill, share, stack } from "./parts.js";

const STAGES = { queue: "violet", collect: "teal", compute: "blue", reply: "grey" };
const SCHEDULERS = { dynamic: "dynamic batching", sequence: "sequences", generation: "generation" };
const STATES = { busy: "green", idle: "grey", loading: "amber", retiring: "amber" };

export function render({ models }) {
  if (!models.length) return empty("No model is loaded", "A @batched function shows here once engine.load has adopted it.");
  return models.map((model) =>
    card(
      model.name,
      [pill(SCHEDULERS[model.scheduler] ?? model.scheduler), !model.ready && pill("not ready", "red"), instances(model), totals(model)],
      h("div.panels.five", null, throughput(model), latency(model), stages(model), sizes(model), reasons(model)),
    ),
  );
}

function instances({ instances }) {
  const dots = instances.slice(0, 16).map(({ index, device, state }) =>
    h(`i.${STATES[state] ?? "grey"}`, { title: `Instance ${index} on ${device}: ${state}` }));
  return instances.length > 0 && h("span.dots", null, dots, plural(instances.length, "instance"));
}

function totals(model) {
  const errors = (name, byClass) => {
    const total = sum(Object.values(byClass));
    const title = Object.entries(byClass).map(([error, times]) => `${error}: ${count(times)}`).join("\n");
    return fact(name, total ? h("a", { href: link("requests", { model: model.key }), title }, count(total)) : "0", total > 0 && "red");
  };
  return h(
    "dl.facts", null,
    fact("Queued", count(model.pending)),
    fact("Running", count(model.running)),
    model.padding_share != null && fact("Padding", percent(model.padding_share)),
    model.cache_hit_share != null && fact("Cache hits", percent(model.cache_hit_share)),
    fact("Succeeded", count(model.succeeded)),
    errors("Failed", model.failed),
    errors("Refused", model.refused),
  );
}

function throughput(model) {
  if (!model.history) return panel("Throughput", h("p.quiet", null, "Not measured."));
  const { ended, failed } = model.history;
  const series = [{ name: "ended", values: ended, hue: "green", filled: true }];
  if (failed.some(Boolean)) series.push({ name: "failed or refused", values: failed.map((value) => value || null), hue: "red" });
  return panel("Throughput", figure(rate(model.rate), "requests/s"), history(series, count, "Requests in each second"));
}

function latency({ latency, history: past }) {
  if (!past) return panel("Latency", h("p.quiet", null, "Not measured."));
  const { p50, p99 } = past;
  return panel(
    "Latency",
    h("div.figures", null, figure(time(latency?.total.p50), key("blue", "p50")), figure(time(latency?.total.p99), key("amber", "p99"))),
    history([{ name: "p99", values: p99, hue: "amber", bridged: true }, { name: "p50", values: p50, hue: "blue", bridged: true }], time, "Latency in each second"),
  );
}

function stages({ latency, samples }) {
  if (!latency?.queue) return panel("Where the time goes", h("p.quiet", null, "No sampled request ran in a batch."));
  const longest = Math.max(...Object.keys(STAGES).map((stage) => latency[stage].p99)) || 1;
  const row = ([stage, hue]) => {
    const { p50, p99 } = latency[stage];
    const bars = [{ value: p50, hue }, { value: p99 - p50, hue: `${hue}.faint` }];
    return [h("span", null, stage), stack(bars, longest), h("b", null, time(p50)), h("span.number", null, time(p99))];
  };
  return panel(
    "Where the time goes",
    h("div.stages", { title: `From a sample of ${plural(samples, "request")}` },
      h("span"), h("span"), h("small.number", null, "p50"), h("small.number", null, "p99"), Object.entries(STAGES).map(row)),
  );
}

function sizes({ batch_sizes: bars, mean_batch, scheduler }) {
  const unit = scheduler === "generation" ? "tokens" : "rows";
  const tallest = Math.max(...bars.map((bar) => bar.batches), 1);
  const bar = ({ from, to, batches }) =>
    h("span", { title: `${from === to ? from : `${from} to ${to}`} ${unit}: ${plural(batches, "batch", "batches")}` },
      h("i.blue", { style: `height:${batches ? share(Math.max(batches / tallest, 0.03)) : 0}` }));
  return panel(
    scheduler === "generation" ? "Step size" : "Batch size",
    figure(mean_batch?.toFixed(1) ?? rate(null), `${unit} on average`),
    h("div.chart", { role: "img", "aria-label": "Batches of each size" },
      h("div.bars", null, bars.map(bar)),
      h("div.axis", null, h("span", null, 1), h("span", null, count(bars.at(-1).to)))),
  );
}

function reasons({ reasons, batches }) {
  if (!batches) return panel("Why batches left", h("p.quiet", null, "No batch has run."));
  const line = (each) =>
    h("li", { title: `Left because ${each.words}` }, key(hue(each.reason), words(each.reason)), h("b", null, percent(each.batches / batches)));
  return panel(
    "Why batches left",
    stack(reasons.map((each) => ({ value: each.batches, hue: hue(each.reason), title: words(each.reason) }))),
    h("ul.legend", null, reasons.map(line)),
  );
}
