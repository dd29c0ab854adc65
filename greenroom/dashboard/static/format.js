// Numbers, times and reasons, as people read them.

const NONE = "–";
const whole = new Intl.NumberFormat("en-US", { maximumFractionDigits: 0 });
const three = (value) => String(Number(value.toPrecision(3)));

export const count = (value) => (value == null ? NONE : whole.format(value));
export const rate = (value) => (value == null ? NONE : value >= 100 ? count(value) : String(Number(value.toFixed(1))));
export const plural = (value, one, many = `${one}s`) => `${count(value)} ${value === 1 ? one : many}`;
export const words = (reason) => reason.replaceAll("_", " ");
export const sum = (values) => values.reduce((total, value) => total + value, 0);

export function percent(share) {
  if (share == null) return NONE;
  if (share > 0 && share < 0.0005) return "<0.1%";
  const nearAnEnd = share > 0 && share < 1 && (share < 0.0995 || share >= 0.995);
  return `${nearAnEnd ? Math.min(share * 100, 99.9).toFixed(1) : Math.round(share * 100)}%`;
}

export function time(seconds) {
  if (seconds == null) return NONE;
  if (seconds <= 0) return "0";
  if (seconds >= 120) return `${three(seconds / 60)} min`;
  if (seconds >= 0.9995) return `${three(seconds)} s`;
  return seconds >= 0.0009995 ? `${three(seconds * 1e3)} ms` : `${three(seconds * 1e6)} µs`;
}

export function ago(seconds) {
  if (seconds < 1) return "now";
  if (seconds < 120) return `${Math.floor(seconds)} s ago`;
  return seconds < 7200 ? `${Math.floor(seconds / 60)} min ago` : `${count(seconds / 3600)} h ago`;
}

/** The time of day, with the date unless that is today's. */
export function clock(unix, digits = 3) {
  const date = new Date(unix * 1000);
  const day = date.toDateString() === new Date().toDateString() ? "" : `${date.toLocaleDateString()} `;
  return day + date.toLocaleTimeString([], { hour: "2-digit", minute: "2-digit", second: "2-digit", fractionalSecondDigits: digits || undefined, hourCycle: "h23" });
}

// Reasons that are alike share a colour, and no two that usually meet in one model do.
const HUES = {
  green: "full slots_ready",
  teal: "preferred_size latency_target previous_step iterating ordering identical_request ensemble_steps cache_hit late_result",
  blue: "no_delay next_step unbatched",
  amber: "delay_expired filling slot_utilization token_budget lower_priority",
  violet: "instance_busy instance_loading padding_limit next_too_large",
  pink: "shape_change cost_budget hook no_free_slot candidate_limit kv_blocks rate_limited higher_priority",
  red: "isolation worker_lost preempted",
};
const HUE_OF = new Map(
  Object.entries(HUES).flatMap(([hue, reasons]) => reasons.split(" ").map((reason) => [reason, hue])),
);

export const hue = (reason) => HUE_OF.get(reason) ?? "grey";

/** One of `steps` times a power of ten, and no less than `value`. */
export function roundUp(value, steps = [1, 2, 5, 10]) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * steps.find((step) => step * power >= value * 0.999999);
}
