import { h } from "./dom.js";
import { count, hue, percent, plural, rate, sum, time, words } from "./format.js";
import { card, covering, empty, fact, figure, history, incidents, key, link, panel, pill, share, stack, table, withCode } from "./parts.js";

const STAGES = { queue: "violet", collect: "teal", compute: "blue", reply: "grey" };
const SCHEDULERS = { dynamic: "dynamic batching", sequence: "sequences", generation: "generation" };
const STATES = { busy: "green", idle: "grey", loading: "amber", retiring: "amber" };
const SINCE_LOAD = "since load";
const INCIDENTS_SHOWN = 3;

export function render({ models, period, time: now }) {
  if (!models.length) return empty("No model is loaded", "A @batched function shows here once engine.load has adopted it.");
  const lately = `last ${period} s`;
  return models.map((model) =>
    card(
      model.name,
      [pill(SCHEDULERS[model.scheduler] ?? model.scheduler), !model.ready && pill("not ready", "red"), instances(model), present(model)],
      troubles(model, now),
      h("div.panels.five", null, throughput(model, lately), latency(model, lately), stages(model, lately), sizes(model), reasons(model)),
      priorities(model, lately),
      totals(model),
    ),
  );
}

function instances({ instances, findings }) {
  const dot = ({ index, device, state, last_error }) => {
    const stuck = findings.some((finding) => finding.instances.includes(index));
    const down = state === "loading" && last_error != null;
    return h(`i.${stuck || down ? "red" : (STATES[state] ?? "grey")}`, { title: `Instance ${index} on ${device}: ${stuck ? "stuck" : state}` });
  };
  return instances.length > 0 && h("span.dots", null, instances.slice(0, 16).map(dot), plural(instances.length, "instance"));
}

const present = (model) =>
  h("dl.facts", null, fact("Queued", count(model.pending)), fact("Running", count(model.running)), fact("Oldest", time(model.oldest)));

function troubles({ findings, not_ready, incidents: restarts }, now) {
  const line = ({ title, evidence, grave }) =>
    h(`li.${grave ? "red" : "amber"}`, null, h("a", { href: "#findings" }, title), " ", withCode(evidence));
  const unexplained = not_ready && !findings.some(({ rule }) => rule === "not_ready");
  const restarted = findings.some(({ rule }) => ["not_ready", "lost_instance", "crashed_actor"].includes(rule));
  return h("div.troubles", null,
    h("ul", null, unexplained && h("li.amber", null, not_ready), findings.map(line)),
    restarted && restarts.length > 0 && incidents(restarts.slice(0, INCIDENTS_SHOWN), now));
}

function totals(model) {
  const errors = (name, byClass) => {
    const total = sum(Object.values(byClass));
    const title = Object.entries(byClass).map(([error, times]) => `${error}: ${count(times)}`).join("\n");
    return fact(name, total ? h("a", { href: link("requests", { model: model.key }), title }, count(total)) : "0", total > 0 && "red");
  };
  return h(
    "div.totals", null, h("h3", null, "Since load"),
    h("dl.facts", null,
      fact("Succeeded", count(model.succeeded)),
      fact("Cancelled", count(model.cancelled)),
      errors("Failed", model.failed),
      errors("Refused", model.refused),
      fact("Restarts", model.restarts ? h("a", { href: "#actors" }, count(model.restarts)) : "0", model.restarts > 0 && "red"),
      model.padding_share != null && fact("Padding", percent(model.padding_share)),
      model.cache_hit_share != null && fact("Cache hits", percent(model.cache_hit_share))),
  );
}

function throughput(model, lately) {
  if (!model.history) return panel("Throughput", h("p.quiet", null, "Not measured."));
  const { succeeded, cancelled, failed } = model.history;
  const others = [{ name: "cancelled", values: cancelled, hue: "amber" }, { name: "failed or refused", values: failed, hue: "red" }]
    .filter(({ values }) => values.some(Boolean))
    .map((each) => ({ ...each, values: each.values.map((value) => value || null) }));
  return panel(
    covering("Throughput", lately),
    h("div.figures", null,
      figure(rate(model.success_rate), key("green", "succeeded/s")),
      model.cancel_rate > 0 && figure(rate(model.cancel_rate), key("amber", "cancelled/s")),
      model.failure_rate > 0 && figure(rate(model.failure_rate), key("red", "failed/s"))),
    history([{ name: "succeeded", values: succeeded, hue: "green", filled: true }, ...others], count, "Requests in each second"),
  );
}

/** Where too few requests have had an answer, only a lower bound is known. */
const took = (latency, name) => `${latency?.at_least.includes(name) ? "≥ " : ""}${time(latency?.total[name])}`;

function latency({ latency, history: past }, lately) {
  if (!past) return panel("Latency", h("p.quiet", null, "Not measured."));
  const { p50, p99 } = past;
  return panel(
    covering("Latency", lately),
    h("div.figures", null, figure(took(latency, "p50"), key("blue", "p50")), figure(took(latency, "p99"), key("amber", "p99"))),
    history([{ name: "p99", values: p99, hue: "amber", bridged: true }, { name: "p50", values: p50, hue: "blue", bridged: true }], time, "Latency of the requests that ended in each second"),
  );
}

function priorities({ priorities }, lately) {
  const row = (each) => h("tr", null, h("th", { scope: "row" }, each.priority),
    [rate(each.success_rate), count(each.live), ...["p50", "p90", "p99"].map((name) => took(each.latency, name))].map((text) => h("td.number", null, text)));
  return h("div.priorities", null, priorities.length > 1 && table([`Priority, ${lately}`, "Succeeded/s#", "Live#", "p50#", "p90#", "p99#"], priorities.map(row)));
}

function stages({ latency, samples, history: past }, lately) {
  if (!past) return panel("Where the time goes", h("p.quiet", null, "Not measured."));
  const title = covering("Where the time goes", lately);
  if (!latency?.queue) return panel(title, h("p.quiet", null, "No request has had its answer from a batch."));
  const longest = Math.max(...Object.keys(STAGES).map((stage) => latency[stage].p99)) || 1;
  const row = ([stage, hue]) => {
    const { p50, p99 } = latency[stage];
    const bars = [{ value: p50, hue }, { value: p99 - p50, hue: `${hue}.faint` }];
    return [h("span", null, stage), stack(bars, longest), h("b", null, time(p50)), h("span.number", null, time(p99))];
  };
  return panel(
    title,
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
    covering(scheduler === "generation" ? "Step size" : "Batch size", SINCE_LOAD),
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
    covering("Why batches left", SINCE_LOAD),
    stack(reasons.map((each) => ({ value: each.batches, hue: hue(each.reason), title: words(each.reason) }))),
    h("ul.legend", null, reasons.map(line)),
  );
}
