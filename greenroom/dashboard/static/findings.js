import { h } from "./dom.js";
import { card, empty, key, pill } from "./parts.js";

const GRAVE = ["crashed_actor", "blocked_loop", "overload"];

const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", null, part) : part));

const finding = ({ title, model, evidence, remedy, rule }) =>
  h(`div.finding.${GRAVE.includes(rule) ? "red" : "amber"}`, null,
    card(title, pill(model),
      h("dl.padded", null, h("dt", null, "Evidence"), h("dd", null, evidence), h("dt", null, "Remedy"), h("dd", null, withCode(remedy)))));

export function render({ findings, rules }) {
  const quiet = Object.entries(rules).filter(([rule]) => !findings.some((found) => found.rule === rule));
  return [
    findings.length ? findings.map(finding) : empty("Nothing to report", "No rule finds a fault in the latest requests."),
    card("Looked for, and not seen", null, h("ul.rules.padded", null, quiet.map(([, title]) => h("li", null, key("green", title))))),
  ];
}
