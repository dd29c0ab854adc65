import { h } from "./dom.js";
import { card, empty, pill } from "./parts.js";

const GRAVE = ["crashed_actor", "blocked_loop", "overload"];

const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", null, part) : part));

export function render({ findings }) {
  if (!findings.length) {
    return empty("Nothing to report", "The latest requests show no split batches, useless delay, blocked loop, starved instance, endless sequence or overload.");
  }
  return findings.map(({ title, model, evidence, remedy, rule }) =>
    h(`div.finding.${GRAVE.includes(rule) ? "red" : "amber"}`, null,
      card(title, pill(model),
        h("dl.padded", null, h("dt", null, "Evidence"), h("dd", null, evidence), h("dt", null, "Remedy"), h("dd", null, withCode(remedy))))));
}
