// The panel under the timeline: one batch, its members, and the request that it left out.

import { h } from "./dom.js";
import { count, hue, percent, plural, time, words } from "./format.js";
import { card, empty, fact, key, link, outcome, panel, pill, stack, table } from "./parts.js";

const STAGES = { collect: "teal", compute: "blue", split: "grey" };

const open = (request, text) => h("a", { href: link("requests", { key: request.key }), title: request.id }, text);

export function batchCard(batch) {
  if (!batch) return empty("Why did it leave then?", "Click a batch, or use the arrow keys, to see who was in it and who was left out.");
  if (batch.error) return empty("It cannot be opened", batch.error);
  const stages = Object.entries(batch.stages).filter(([, seconds]) => seconds != null);
  const sequences = batch.members.some((member) => member.sequence != null);
  const shaped = batch.members.some((member) => member.shapes);
  const member = (each) => h(
    "tr.opens", null,
    h("td.name", null, open(each, each.id)),
    sequences && h("td.name.quiet", { title: each.sequence }, each.sequence),
    h("td.number", null, count(each.rows)),
    shaped && h("td.name.long.quiet", { title: each.shapes }, each.shapes),
    h("td.number", null, time(each.age)),
    h("td", null, outcome(each.outcome)),
  );
  const unlisted = batch.requests - batch.members.length;
  return card(
    `Batch ${batch.number}`,
    [pill(words(batch.reason), hue(batch.reason)), batch.failure && pill(batch.failure, "red"),
      h("span.quiet", null, `${batch.model}, instance ${batch.instance}`),
      h("dl.facts", null,
        fact("Requests", count(batch.requests)), fact("Rows", count(batch.rows)),
        batch.padding_share != null && fact("Padding", percent(batch.padding_share)),
        fact("Left waiting", count(batch.left_waiting)), fact(batch.running ? "Running for" : "Ran", time(batch.seconds)))],
    h("div.panels.two", null,
      h("div.answers", { role: "status" },
        panel("Why it left then", h("p", null, batch.why, " ", batch.retry_of != null && h("a", { href: link("timeline", { batch: batch.retry_of }) }, "Open the batch that failed"))),
        panel("Why the next was left out", h("p", null, batch.why_not_next, " ", batch.next && open(batch.next, "Open it"))),
        panel("Its run",
          stack(stages.map(([stage, value]) => ({ value, hue: STAGES[stage] }))),
          h("p.keys", null, stages.map(([stage, seconds]) => key(STAGES[stage], `${stage} ${time(seconds)}`))))),
      h("div.members", null,
        table(["Who was in it", ...(sequences ? ["Sequence"] : []), "Rows#", ...(shaped ? ["Inputs"] : []), "Age on leaving#", "Outcome"], batch.members.map(member)),
        unlisted > 0 && h("p.quiet.padded", null, `${plural(unlisted, "more request is", "more requests are")} not listed, or no longer in the trace.`))),
  );
}
