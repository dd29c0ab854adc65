import { h } from "./dom.js";
import { count, percent, plural, sum, time, words } from "./format.js";
import { card, empty, fact, figure, key, panel, pill, stack } from "./parts.js";

const SEATS = { running: "green", waiting: "amber", idle: "violet" };
const ENDINGS = { ended: "green", closed: "teal", expired: "amber", lost: "red", timed_out: "pink" };
const MOST_CELLS = 256;

export function render({ sequences, generation, caches }) {
  const cards = [...sequences.map(sequenceCard), ...generation.map(generationCard), ...caches.map(cacheCard)];
  return cards.length ? cards : empty("Nothing holds state", "Sequence slots, KV caches and response caches show here.");
}

const ratio = (title, part, unit, hue, note) =>
  panel(title, figure(percent(part), unit), stack([{ value: part ?? 0, hue }], 1), h("p.quiet", null, note));

function sequenceCard(model) {
  const each = Math.min(model.slots / (model.instances.length || 1), MOST_CELLS);
  const rows = model.instances.slice(0, 16).map((index) => {
    const seats = model.seats.filter((seat) => seat.instance === index);
    // A row with room for thousands shows only the slots that are taken.
    const slots = each < MOST_CELLS ? Array.from({ length: each }, (_, slot) => seats.find((seat) => seat.slot === slot)) : seats;
    const cell = (seat) => seat
      ? h(`i.${SEATS[seat.state] ?? "grey"}`, { title: `Slot ${seat.slot}: sequence ${seat.sequence}, ${seat.state}${seat.idle ? ` for ${time(seat.idle)}` : ""}` })
      : h("i.free");
    return h("div.seats", null, h("span.quiet", null, `instance ${index}`), h("div.cells", null, slots.map(cell)));
  });
  const endings = Object.entries(model.endings);
  const ended = sum(endings.map(([, times]) => times));
  const unseen = model.slots_in_use - model.seats.length;
  return card(
    model.name,
    [pill(`sequences, ${model.strategy}`), h("dl.facts", null, fact("Live sequences", count(model.live)))],
    h("div.panels.three", null,
      panel("Slots", figure(count(model.slots_in_use), `of ${count(model.slots)} in use`), rows,
        h("p.keys", null, Object.entries(SEATS).map(([state, hue]) => key(hue, state)), key("free", "free"), unseen > 0 && `${count(unseen)} not shown`)),
      panel("Backlog", figure(count(model.backlog), "waiting for a slot"),
        h("div.cells", null, Array.from({ length: Math.min(model.backlog, 64) }, () => h("i.pink")))),
      panel("How the latest ended",
        stack(endings.map(([why, value]) => ({ value, hue: ENDINGS[why] ?? "grey" }))),
        h("ul.legend", null, endings.map(([why, times]) => h("li", null, key(ENDINGS[why] ?? "grey", words(why)), h("b", null, percent(times / ended))))))),
  );
}

function pool({ kind, window, blocks, used, cached }, tokens) {
  const each = Math.max(Math.ceil(blocks / MOST_CELLS), 1);
  const cell = (_, index) => h(`i.${index * each < used ? "blue" : index * each < used + cached ? "teal" : "free"}`);
  const name = `${kind === "cross" ? "cross-attention " : ""}blocks of ${tokens} tokens${window ? `, for a window of ${count(window)}` : ""}`;
  return [
    figure(count(used), `of ${count(blocks)} ${name}`),
    h("div.cells.small", null, Array.from({ length: Math.ceil(blocks / each) }, cell)),
    h("p.keys", null, key("blue", `${count(used)} in use`), key("teal", `${count(cached)} kept as prefixes`),
      key("free", `${count(blocks - used - cached)} free`), each > 1 && `A square is ${each} blocks.`),
  ];
}

function generationCard(model) {
  const drafts = model.draft_tokens
    ? `${count(model.accepted_tokens)} of ${count(model.draft_tokens)}, in ${plural(model.draft_steps, "check")}`
    : "No draft has been checked.";
  return card(
    model.name,
    [pill("generation"), h("dl.facts", null,
      fact("Slots", `${count(model.slots_in_use)} of ${count(model.slots)}`),
      fact("Queued", count(model.pending)),
      fact("Tokens made", count(model.generated_tokens)),
      fact("Pre-emptions", count(model.preemptions), model.preemptions > 0 && "red"))],
    h("div.panels.three", null,
      panel("KV cache", model.pools.map((each) => pool(each, model.tokens_per_block))),
      ratio("Prefix hits", model.prefix_hit_share, "of prompt tokens", "teal", `${count(model.cached_tokens)} of ${count(model.prompt_tokens)} were found in the cache`),
      ratio("Draft acceptance", model.acceptance_share, "of draft tokens", "green", drafts)),
  );
}

function cacheCard({ name, hits, misses }) {
  const part = hits + misses ? hits / (hits + misses) : null;
  return card(name, pill("response cache"),
    h("div.panels", null, ratio("Hits", part, "of requests", "teal", `${plural(hits, "hit")} and ${plural(misses, "miss", "misses")}`)));
}
