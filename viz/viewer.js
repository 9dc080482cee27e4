// The run's text reaches the page only as text nodes. Only the timeline rows in view exist, whatever the run's size.
"use strict";

const ROW_HEIGHT = 26;
const SHOWN_CHARACTERS = 100000;
const MOST_HIGHLIGHTS = 500;

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const state = { selected: null, filter: "all", scope: null, pattern: null, listed: [] };
const FILTERS = { all: () => true, critical: (step) => step.critical, failed: (step) => step.status === "failed" };

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function button(label, action) {
  return Object.assign(element("button", "", label), { onclick: action });
}

function textOf(link) {
  const parts = [];
  for (; link !== null; link = data.links[link][0]) parts.push(data.texts[data.links[link][1]]);
  return parts.reverse().join("");
}

// Search and filters

function matcher(pattern) {
  if (!pattern) return () => true;
  const inText = data.texts.map((text) => pattern.test(text));
  const reach = pattern.source.length;
  const inLink = [];
  const tails = []; // the end of each chain, since a match may cross from one piece of a prompt into the next
  for (const [before, number] of data.links) {
    const [tail, text] = [tails[before] ?? "", data.texts[number]];
    inLink.push(inText[number] || (before !== null && (inLink[before] || pattern.test(tail + text.slice(0, reach)))));
    tails.push((tail + text.slice(-reach)).slice(-reach));
  }
  return (step) =>
    pattern.test(step.name) || step.sections.some(([title, link]) => inLink[link] || pattern.test(title));
}

function relist() {
  const matched = data.steps.map(matcher(state.pattern));
  const numbers = state.scope ? data.boxes[state.scope] : [...data.steps.keys()];
  state.listed = numbers.filter((number) => matched[number] && FILTERS[state.filter](data.steps[number]));
  for (const [id, steps] of Object.entries(data.boxes)) {
    byId(id)?.classList.toggle("unmatched", !steps.some((number) => matched[number]));
  }
  for (const choice of document.querySelectorAll("[data-filter]")) {
    choice.setAttribute("aria-pressed", choice.dataset.filter === state.filter);
  }
  byId("scope").hidden = !state.scope;
  if (state.scope) byId("scope").textContent = `Only ${byId(state.scope).ariaLabel} (clear)`;
  const [listed, all] = [state.listed.length, data.steps.length].map((count) => count.toLocaleString("en"));
  byId("count").textContent = `${listed} of ${all} steps`;
  byId("rows").style.height = `${state.listed.length * ROW_HEIGHT}px`;
  byId("steps").scrollTop = 0;
  drawRows();
}

function narrowTo({ filter = "all", scope = null }) {
  byId("search").value = "";
  Object.assign(state, { filter, scope, pattern: null });
  relist();
}

// The timeline

const percent = (seconds) => `${(100 * seconds) / (data.seconds || 1)}%`;

function rowOf(number, place) {
  const step = data.steps[number];
  const name = element("span", step.status, element("span", "mark", data.marks[step.status]));
  name.append(element("bdi", "", step.name), element("bdi", "hint", step.hint));
  name.style.paddingLeft = `${Math.min(step.depth, 8) * 14}px`;
  const track = element("span", "track");
  if (step.span) {
    const [started, ended] = step.span;
    const bar = track.appendChild(element("span", "bar"));
    Object.assign(bar.style, { left: percent(started), width: percent(ended - started) });
  }
  const row = element("div", `row ${step.kind}`, name, track);
  row.append(element("span", "time", step.time), element("span", "spent", step.spent));
  row.classList.toggle("critical", step.critical);
  row.classList.toggle("broken", step.status === "failed");
  row.style.top = `${place * ROW_HEIGHT}px`;
  return Object.assign(row, {
    id: `step-${number}`,
    role: "option",
    ariaLabel: `${step.name}, ${step.status}`,
    ariaSelected: number === state.selected,
    ariaPosInSet: place + 1,
    ariaSetSize: state.listed.length,
    onclick: () => select(number),
  });
}

function drawRows() {
  const { scrollTop, clientHeight } = byId("steps");
  const first = Math.max(0, Math.floor(scrollTop / ROW_HEIGHT) - 10);
  const inView = state.listed.slice(first, first + Math.ceil(clientHeight / ROW_HEIGHT) + 20);
  byId("rows").replaceChildren(...inView.map((number, offset) => rowOf(number, first + offset)));
  if (!state.listed.length) byId("rows").append(element("p", "empty", "No step matches."));
}

function drawAxis() {
  const rough = (data.seconds || 1) / Math.max(2, byId("ticks").clientWidth / 70);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const [scale, unit] = data.seconds < 1 ? [1000, "ms"] : [1, "s"];
  byId("ticks").replaceChildren();
  for (let time = 0; time < data.seconds; time += gap) {
    const tick = byId("ticks").appendChild(element("span", "", `${Number((time * scale).toPrecision(6))} ${unit}`));
    tick.style.left = percent(time);
  }
}

function select(number) {
  state.selected = number;
  if (number !== null) {
    if (!state.listed.includes(number)) narrowTo({});
    const [list, top] = [byId("steps"), state.listed.indexOf(number) * ROW_HEIGHT];
    list.scrollTop = Math.min(top, Math.max(list.scrollTop, top + ROW_HEIGHT - list.clientHeight));
  }
  byId("steps").setAttribute("aria-activedescendant", number === null ? "" : `step-${number}`);
  for (const [id, steps] of Object.entries(data.boxes)) byId(id)?.classList.toggle("selected", steps.includes(number));
  drawRows();
  drawDetail();
}

function move(by) {
  const { listed, selected } = state;
  if (listed.length) select(listed[Math.max(0, Math.min(listed.length - 1, listed.indexOf(selected) + by))]);
}

// The details

function highlighted(text) {
  if (!state.pattern) return [text];
  const parts = [];
  let end = 0;
  for (const found of text.matchAll(new RegExp(state.pattern, "giu"))) {
    if (parts.length >= 2 * MOST_HIGHLIGHTS) break;
    parts.push(text.slice(end, found.index), element("mark", "", found[0]));
    end = found.index + found[0].length;
  }
  return [...parts, text.slice(end)];
}

function sectionOf([title, link, tone]) {
  const text = textOf(link);
  const shown = Object.assign(element("pre", tone, ...highlighted(text.slice(0, SHOWN_CHARACTERS))), { dir: "auto" });
  const section = element("section", "", element("h3", "", title), shown);
  if (text.length > SHOWN_CHARACTERS) {
    const showAll = (event) => {
      shown.replaceChildren(...highlighted(text));
      event.target.remove();
    };
    section.append(button(`Show all ${text.length.toLocaleString("en")} characters`, showAll));
  }
  return section;
}

function drawDetail() {
  const step = state.selected === null ? data.run : data.steps[state.selected];
  const links = step.related.map(([how, other]) => [how, button(data.steps[other].name, () => select(other))]);
  const facts = [...step.facts, ...links].flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)]);
  const status = element("span", `mark ${step.status}`, `${data.marks[step.status]} ${step.status}`);
  const kind = element("span", "hint", ` · ${step.kind}${step.critical ? " · on the critical path" : ""}`);
  const detail = byId("detail");
  detail.replaceChildren(element("h2", "", step.name), element("p", "", status, kind), element("dl", "", ...facts));
  detail.append(...step.sections.map(sectionOf));
  detail.scrollTop = 0;
  detail.querySelector("mark")?.scrollIntoView({ block: "nearest" });
}

// The graph

function openBox(id) {
  const steps = data.boxes[id];
  narrowTo({ scope: steps.length > 1 ? id : null });
  const first = (filter) => steps.find((number) => filter(data.steps[number]));
  select(first(FILTERS.failed) ?? first(FILTERS.critical) ?? steps[0]);
}

function setUpGraph(pane, svg) {
  const { width, height } = svg.viewBox.baseVal;
  const view = { x: 0, y: 0, scale: 1 };
  let drag = null;
  document.querySelector("main").classList.toggle("tall", height > width * 0.8 && height > 420);

  function apply() {
    svg.setAttribute("viewBox", [view.x, view.y, pane.clientWidth / view.scale, pane.clientHeight / view.scale].join(" "));
  }
  function fit() {
    view.scale = Math.min(pane.clientWidth / width, pane.clientHeight / height, 1.5);
    view.x = (width - pane.clientWidth / view.scale) / 2;
    view.y = (height - pane.clientHeight / view.scale) / 2;
    apply();
  }
  function pan(right, down) {
    view.x += right / view.scale;
    view.y += down / view.scale;
    apply();
  }
  function zoom(factor, x = pane.clientWidth / 2, y = pane.clientHeight / 2) {
    pan(x, y);
    view.scale = Math.max(0.02, Math.min(8, view.scale * factor));
    pan(-x, -y);
  }

  for (const id of Object.keys(data.boxes)) {
    const box = Object.assign(byId(id), { role: "button", tabIndex: 0 });
    box.ariaLabel = box.querySelector("title").textContent;
    box.onclick = () => drag?.moved || openBox(id);
    box.onkeydown = (event) => {
      if (event.key === "Enter" || event.key === " ") openBox(id);
    };
  }
  pane.onpointerdown = (event) => (drag = { x: event.clientX, y: event.clientY, moved: false });
  pane.onpointermove = (event) => {
    if (!drag || !event.buttons) return;
    const [right, down] = [drag.x - event.clientX, drag.y - event.clientY];
    if (!drag.moved && Math.hypot(right, down) < 4) return;
    pane.setPointerCapture(event.pointerId);
    pan(right, down);
    drag = { x: event.clientX, y: event.clientY, moved: true };
  };
  pane.onwheel = (event) => {
    event.preventDefault();
    const { left, top } = pane.getBoundingClientRect();
    zoom(Math.exp(-event.deltaY / (event.deltaMode ? 15 : 400)), event.clientX - left, event.clientY - top);
  };
  pane.onkeydown = (event) => {
    const way = { ArrowLeft: [-60, 0], ArrowRight: [60, 0], ArrowUp: [0, -60], ArrowDown: [0, 60] }[event.key];
    if (!way) return;
    event.preventDefault();
    pan(...way);
  };
  byId("zoom-in").onclick = () => zoom(1.3);
  byId("zoom-out").onclick = () => zoom(1 / 1.3);
  byId("zoom-fit").onclick = fit;
  new ResizeObserver(fit).observe(pane);
}

// The keyboard

function showRun() {
  narrowTo({});
  select(null);
}

const toggle = (filter) => () => narrowTo({ filter: state.filter === filter ? "all" : filter });
const pageOfRows = () => Math.floor(byId("steps").clientHeight / ROW_HEIGHT);
const LIST_KEYS = {
  ArrowDown: () => move(1),
  ArrowUp: () => move(-1),
  PageDown: () => move(pageOfRows()),
  PageUp: () => move(-pageOfRows()),
  Home: () => move(-Infinity),
  End: () => move(Infinity),
};
const KEYS = {
  "/": () => byId("search").select(),
  j: LIST_KEYS.ArrowDown,
  k: LIST_KEYS.ArrowUp,
  c: toggle("critical"),
  f: toggle("failed"),
  "+": () => byId("zoom-in").click(),
  "=": () => byId("zoom-in").click(),
  "-": () => byId("zoom-out").click(),
  0: () => byId("zoom-fit").click(),
  Escape: showRun,
};
const SEARCH_KEYS = {
  Enter: LIST_KEYS.ArrowDown,
  ArrowDown: LIST_KEYS.ArrowDown,
  ArrowUp: LIST_KEYS.ArrowUp,
  Escape: () => {
    showRun();
    byId("steps").focus();
  },
};

document.onkeydown = (event) => {
  if (event.defaultPrevented || event.isComposing || event.ctrlKey || event.metaKey || event.altKey) return;
  const scrollsItself = byId("detail").contains(event.target);
  const keys = event.target === byId("search") ? SEARCH_KEYS : { ...KEYS, ...(scrollsItself ? {} : LIST_KEYS) };
  if (!keys[event.key]) return;
  event.preventDefault();
  keys[event.key]();
};

// Start

byId("search").oninput = ({ target }) => {
  state.pattern = target.value ? new RegExp(target.value.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"), "iu") : null;
  relist();
  drawDetail();
};
for (const choice of document.querySelectorAll("[data-filter]")) {
  choice.onclick = () => {
    state.filter = choice.dataset.filter;
    relist();
  };
}
byId("scope").onclick = () => narrowTo({ filter: state.filter });
byId("home").onclick = showRun;
byId("theme").onclick = () => document.documentElement.classList.toggle("dark");
byId("steps").onscroll = drawRows;
byId("status").className = data.run.status;
byId("status").textContent = `${data.marks[data.run.status]} ${data.run.status}`;
byId("totals").textContent = data.run.totals;
document.documentElement.classList.toggle("dark", matchMedia("(prefers-color-scheme: dark)").matches);

const svg = byId("graph").querySelector("svg");
if (svg) setUpGraph(byId("graph"), svg);
byId("zoom").hidden = !svg;
new ResizeObserver(() => {
  drawAxis();
  drawRows();
}).observe(byId("steps"));
showRun();
