import { h } from "./dom.js";
import { count, percent, plural, rate, sum } from "./format.js";
import { card, incidents, pill, stack, table } from "./parts.js";

const HEADINGS = ["Actor", "Kind", "Mailbox#", "Messages/s#", "From", "Event loop", "Model running", "Restarts#"];

export function render({ actors, left_out, incidents: restarts, time }) {
  const about = h("span.quiet", null, `${plural(actors.length, "actor")}${left_out ? `, and ${count(left_out)} not shown` : ""}`);
  return [
    restarts.length > 0 && card("Restarts and their causes", null, incidents(restarts, time)),
    card("Supervision tree", about, table(HEADINGS, actors.map(row))),
  ];
}

function within(name, parent) {
  if (!parent || !name.startsWith(`${parent}/`)) return name;
  return name.slice(parent.length + 1).replace(/^(instance \d+)\.\d+\/batcher$/, "batcher of $1");
}

function meter(part, hue) {
  return part != null && h("div.meter", null, stack([{ value: part, hue }], 1), h("span", null, percent(part)));
}

function row(actor) {
  const senders = Object.entries(actor.senders).map(([name, each]) => [within(name, actor.parent), each]);
  const outside = actor.message_rate - sum(senders.map(([, each]) => each));
  if (outside > 0.05 + 0.02 * actor.message_rate) senders.push([actor.state ? "its model" : "callers and timers", outside]);
  if (actor.request_rate) senders.unshift(["requests, as direct calls", actor.request_rate]);
  const cells = h(
    "tr", { class: actor.depth === 0 && "root" },
    h("th.tree", { scope: "row", title: actor.name, style: `--depth:${actor.depth}` }, within(actor.name, actor.parent)),
    h("td.quiet", null, actor.kind, actor.state && pill(`${actor.device}, ${actor.state}`, actor.state === "busy" ? "green" : "grey")),
    h("td.number", { class: !actor.mailbox && "quiet" }, count(actor.mailbox)),
    h("td.number", { class: !actor.message_rate && "quiet" }, rate(actor.message_rate)),
    h("td.wraps", null, senders.map(([name, each]) => h("span.edge", null, name, h("b", null, `${rate(each)}/s`)))),
    h("td", null, meter(actor.loop_share, "violet")),
    h("td", null, meter(actor.busy_share, "green")),
    h("td.number", { class: !actor.restarts && "quiet" }, actor.restarts ? pill(count(actor.restarts), "red") : "0"),
  );
  const error = h("td.error", { colspan: HEADINGS.length, style: `--depth:${actor.depth}` }, actor.last_error);
  return [cells, actor.last_error != null && h("tr", null, error)];
}
