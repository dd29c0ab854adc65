// Routes, polls and keys. A view exports `render`, and may export `query`, `detail`, `holds`,
// `resume`, `redirect`, `act` and `point`.

import * as actors from "./actors.js";
import { h, patch } from "./dom.js";
import * as findings from "./findings.js";
import * as overview from "./overview.js";
import { empty, link, setRun } from "./parts.js";
import { showReading } from "./reading.js";
import * as requests from "./requests.js";
import * as slots from "./slots.js";
import * as timeline from "./timeline.js";

const VIEWS = { overview, actors, timeline, requests, slots, findings };
const POLL_MS = 1000;
const BADGE_MS = 5000;
const PATIENCE_MS = 15000;

const $ = (selector) => document.querySelector(selector);
const page = { name: "", parameters: {}, address: "", data: null, detail: null, hash: null, go };
let paused = false;
let refusal = null;
let turn = 0; // An answer from an earlier turn is dropped.
let timer = 0;
let badgeAt = -Infinity;

const view = () => VIEWS[page.name];
const address = (name, query = {}) => `api/${name}?${new URLSearchParams(query)}`.replace(/\?$/, "");

/** Gives the answer, or { error }, which is `refused` if the server is well and the question is not. */
async function get(url) {
  try {
    const response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS) });
    const body = await response.json().catch(() => ({}));
    if (response.ok && body.version) return body;
    return { error: body.error ?? `The server answered with status ${response.status}.`, refused: body.error != null && [400, 404].includes(response.status) };
  } catch {
    return { error: "The server cannot be reached. Trying again…" };
  }
}

// What a person is reading or choosing from must not move under them.
const held = () =>
  paused || Boolean(view().holds?.(page.parameters) || $("main tr a:focus-visible") || !getSelection().isCollapsed);

function draw() {
  const { data, name } = page;
  if (data) patch($("main"), view().render(data, page));
  else if (refusal) patch($("main"), empty("It cannot be opened", [refusal, " ", h("a", { href: `#${name}` }, "Show the latest")]));
  $("main").dataset.view = data ? name : "";
  showStatus();
  showReading();
}

/** Scrolls to what has just been opened, which a header or a drawer may be covering. */
function reveal() {
  const opened = page.detail && $("rect.chosen, .detail");
  if (!opened) return;
  const { top, bottom } = opened.getBoundingClientRect();
  const above = top - Math.max($("header").getBoundingClientRect().bottom, 0) - 8;
  const below = bottom + 8 - ($(".drawer")?.getBoundingClientRect().top ?? Infinity);
  scrollBy(0, above < 0 ? above : Math.max(below, 0));
}

function showStatus() {
  const [text, hue] = !$("#problem").hidden ? ["Offline", "red"] : held() ? ["Paused", "amber"] : ["Live", "green"];
  $("#pause").className = hue;
  patch($("#pause span"), text);
  if (!page.data) return;
  const { file, time, tracing } = page.data;
  $("#untraced").hidden = tracing;
  for (const download of document.querySelectorAll("footer [download]")) download.hidden = !tracing;
  $("#pause").hidden = file != null;
  patch($("#source"), `${file == null ? "Updated" : `${file}, saved`} ${new Date(time * 1000).toLocaleString()}`);
}

function showBadge(found) {
  if (found.error) return;
  $("#badge").hidden = !found.findings.length;
  $("#badge").textContent = findings.faults(found.findings).length;
}

async function refresh({ moved = false } = {}) {
  clearTimeout(timer);
  const mine = ++turn;
  const began = performance.now();
  const live = page.data?.file == null && !held() && !document.hidden;
  const opened = view().detail?.(page.parameters);
  const unfinished = ["waiting", "running"].includes(page.detail?.outcome);
  const [data, detail] = await Promise.all([
    (live || !page.data) && get(page.address),
    opened && (moved || (live && unfinished)) && get(address(...opened)),
  ]);
  if (mine !== turn) return;
  if (detail) page.detail = detail;
  if (data) {
    refusal = data.refused ? data.error : null;
    $("#problem").hidden = !data.error || data.refused;
    patch($("#problem"), data.error);
    if (refusal) page.data = null;
    // The person may have chosen something while the answer was on its way.
    if (!data.error && !(page.data && held())) page.data = data;
    if (page.data) setRun(page.data.run);
  }
  const elsewhere = moved && page.data && view().redirect?.(page);
  if (elsewhere) return go(elsewhere, { replace: true });
  if (data || detail || moved) draw();
  else showStatus();
  if (moved) reveal();
  timer = setTimeout(refresh, Math.max(began + POLL_MS - performance.now(), POLL_MS / 2));
  if (data && page.name === "findings") showBadge(data);
  else if (data && performance.now() - badgeAt > BADGE_MS) {
    badgeAt = performance.now();
    showBadge(await get(address("findings")));
  }
}

/** Routes at once: a poll that ended before `hashchange` would move what has just been chosen. */
function go(hash, { replace = false } = {}) {
  if (replace) location.replace(hash);
  else location.hash = hash;
  route();
}

function route() {
  const [, asked, query] = location.hash.match(/^#?([^?]*)\??(.*)$/);
  const name = Object.hasOwn(VIEWS, asked) ? asked : "overview";
  const parameters = Object.fromEntries(new URLSearchParams(query));
  const url = address(name, VIEWS[name].query?.(parameters));
  if (name !== page.name) {
    VIEWS[name].resume?.();
    $("main").replaceChildren();
    page.detail = null;
  }
  if (url !== page.address) [page.data, refusal] = [null, null];
  if (!VIEWS[name].detail?.(parameters)) page.detail = null;
  Object.assign(page, { name, parameters, address: url, hash: location.hash });
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.hash === `#${name}` ? "page" : null;
    if (tab.ariaCurrent) document.title = `${tab.firstChild.data} · greenroom`;
  }
  $("#json").href = url;
  refresh({ moved: true });
}

function togglePause() {
  paused = !held();
  if (!paused) {
    view().resume?.();
    getSelection().removeAllRanges();
    $("main tr a:focus-visible")?.blur();
    if (view().holds?.(page.parameters)) return go(`#${page.name}`);
  }
  refresh();
}

function remembered(theme) {
  try {
    if (theme) localStorage.setItem("greenroom-theme", theme);
    return localStorage.getItem("greenroom-theme");
  } catch {
    return theme; // The browser forbids storage.
  }
}

function toggleTheme() {
  const now = document.documentElement.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  document.documentElement.dataset.theme = remembered(now === "dark" ? "light" : "dark");
}

function moveInList(step) {
  const links = [...document.querySelectorAll("main tr.opens a")];
  links[Math.max(links.indexOf(document.activeElement) + step, 0)]?.focus({ focusVisible: true });
}

const KEYS = {
  "/": () => {
    $("#search").focus();
    $("#search").select();
  },
  "?": () => $("#keys").showModal(),
  p: togglePause,
  t: toggleTheme,
  j: () => moveInList(1),
  k: () => moveInList(-1),
  Escape: () => go(link(page.name, view().query?.(page.parameters) ?? {})),
  ...Object.fromEntries(Object.keys(VIEWS).map((name, index) => [index + 1, () => go(`#${name}`)])),
};

function act(action) {
  const acted = page.data && view().act?.(action, page);
  if (acted) draw();
  return acted;
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || $("#keys").open) return;
  const search = $("#search");
  if (event.target === search) {
    if (event.key === "Enter" && search.value.trim()) go(link("requests", { id: search.value.trim() }));
    if (event.key === "Enter" || event.key === "Escape") search.blur();
  } else if (Object.hasOwn(KEYS, event.key)) {
    event.preventDefault();
    KEYS[event.key]();
  } else if (act(event.key)) event.preventDefault();
});

for (const type of ["pointerdown", "pointermove", "pointerup", "pointercancel", "wheel"]) {
  addEventListener(type, (event) => page.data && view().point?.(event, page) && draw(), { passive: false });
}

$("main").addEventListener("click", ({ target }) => {
  const action = target.closest("[data-action]")?.dataset.action;
  if (action) act(action);
  else if (!target.closest("a") && getSelection().isCollapsed) target.closest("tr.opens")?.querySelector("a").click();
});
$("#pause").addEventListener("click", togglePause);
$("#theme").addEventListener("click", toggleTheme);
$("#help").addEventListener("click", KEYS["?"]);
$("#keys").addEventListener("click", () => $("#keys").close());
addEventListener("hashchange", () => location.hash !== page.hash && route());
addEventListener("resize", draw);

if (remembered()) document.documentElement.dataset.theme = remembered();
route();
