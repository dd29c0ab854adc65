import { h } from "./dom.js";
import { plural } from "./format.js";
import { card, empty, key, pill, withCode } from "./parts.js";

/** One fault, such as a busy event loop, may show in every model. */
function finding(alike) {
  const [{ title, model, remedy, grave }] = alike;
  const one = alike.length === 1;
  const evidence = alike.map((each) => h("p", null, !one && [pill(each.model), " "], withCode(each.evidence)));
  return h(`div.finding.${grave ? "red" : "amber"}`, null,
    card(title, pill(one ? model : plural(alike.length, "model")),
      h("dl.padded", null, h("dt", null, "Evidence"), h("dd", null, evidence), h("dt", null, "Remedy"), h("dd", null, h("p", null, withCode(remedy))))));
}

export const faults = (findings) => [...Map.groupBy(findings, ({ rule, remedy }) => rule + remedy).values()];

export function render({ findings, rules }) {
  const quiet = Object.entries(rules).filter(([rule]) => !findings.some((found) => found.rule === rule));
  return [
    findings.length ? faults(findings).map(finding) : empty("Nothing to report", "No rule finds a fault in the last minute."),
    card("Looked for, and not seen", null, h("ul.rules.padded", null, quiet.map(([, title]) => h("li", null, key("green", title))))),
  ];
}
