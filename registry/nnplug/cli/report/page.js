"use strict";

const plan = JSON.parse(document.getElementById("plan").textContent);
const { rows } = plan;
const $ = (id) => document.getElementById(id);

const ROW = 26;
const TONES = 6;
const SVG_TAGS = new Set(["svg", "path", "rect", "circle", "line", "title"]);

/** Make an element. Children that are strings become text, never markup. */
function make(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") element.addEventListener("click", value);
    else element.setAttribute(name, value);
  }
  return fill(element, children);
}

function fill(element, children) {
  element.replaceChildren();
  for (const child of children.flat(2)) if (child) element.append(child);
  return element;
}

function size(bytes) {
  if (bytes === null) return "a varying size";
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  const unit = ["B", "KiB", "MiB", "GiB", "TiB"][power];
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${unit}`;
}

const counted = (n, one, many = `${one}s`) => `${n.toLocaleString("en")} ${n === 1 ? one : many}`;
const text = (classes, ...children) => make("span", { class: classes }, ...children);
const ofKind = (kind) => rows.filter((row) => row.kind === kind);

function toneOf(backend) {
  const index = plan.backends.findIndex((share) => share.id === backend);
  return index < 0 ? "" : `c${index % TONES}`;
}

const tone = (row) => (row.kind === "copy" ? "copy" : toneOf(row.backend));
const chip = (backend) => text(`chip ${toneOf(backend)}`, backend);

// The header

function drawHeader() {
  const total = (label, value, remark, classes = "") =>
    make("div", { class: classes }, make("dt", {}, label),
      make("dd", {}, value, remark && make("small", {}, ` ${remark}`)));
  const copies = ofKind("copy").length;
  const crossings = copies + ofKind("shared").length;
  fill($("totals"), [
    total("Layers", ofKind("layer").length.toLocaleString("en")),
    total("Copied between backends", size(plan.copied_bytes),
      crossings && `in ${copies ? `${copies} of ` : ""}${counted(crossings, "crossing")}`,
      copies ? "copy" : ""),
    total("Converted", size(plan.converted_bytes)),
    total("Arenas", size(plan.arena_bytes), `lower bound ${size(plan.lower_bound_bytes)}`),
  ]);
  fill($("assumptions"), plan.assumptions.map((line) => make("li", {}, `Note: ${line}`)));
  const operations = plan.backends.reduce((sum, share) => sum + share.operations, 0) || 1;
  fill($("legend"), plan.backends.map((share) =>
    make("li", {}, chip(share.id), counted(share.layers, "layer"),
      text("faint", ` in ${counted(share.partitions, "partition")}, `
        + `${(100 * share.operations / operations).toFixed(1)}% of the arithmetic`))));
}

/** The whole run in one strip, with a mark over each copy and a frame on the rows in view. */
function drawOverview() {
  const strip = $("overview");
  const unit = strip.clientWidth / rows.length;
  const gap = unit > 6 ? 1 : 0;
  const marks = [];
  for (let start = 0, end = 1; start < rows.length; start = end++) {
    const { backend, kind } = rows[start];
    // Where rows are too thin to tell apart, a partition is one bar.
    while (!gap && kind === "layer" && rows[end]?.kind === kind && rows[end].backend === backend) end++;
    const [x, width] = [start * unit, (end - start) * unit - gap];
    const look = kind === "layer" ? { class: toneOf(backend) } : { opacity: 0.25 };
    marks.push(make("rect", { ...look, x, width, y: 11, height: 15 }));
    if (kind === "copy") marks.push(make("path", { class: "copy", d: `M${x + width / 2 - 4},1h8l-4,7z` }));
  }
  fill(strip, [marks, make("rect", { class: "window", y: 9, height: 19, rx: 3 })]);
  frameWindow();
}

function frameWindow() {
  const { scrollTop, clientHeight, scrollHeight } = $("graph");
  const scale = ($("overview").clientWidth - 2) / scrollHeight;
  const frame = $("overview").lastChild;
  frame.setAttribute("x", 1 + scrollTop * scale);
  frame.setAttribute("width", clientHeight < scrollHeight ? clientHeight * scale : 0);
}

// The graph

function drawRow(row, index) {
  const [output] = row.outputs;
  const label = {
    layer: row.type,
    copy: `copy ${size(output.bytes)}`,
    shared: `${size(output.bytes)} shared`,
  }[row.kind] ?? row.kind;
  const name = row.source ? `${row.source} \u2192 ${row.backend}` : row.name;
  const tags = [row.role && text("", row.role), row.declined?.length && text("declined", "declined")];
  return make("div",
    { class: `row ${row.kind} ${tone(row)}`, id: `row-${index}`, role: "option",
      onclick: () => select(index === selected ? null : index) },
    text("chip", label),
    make("span", { class: row.source ? "faint" : "", title: row.name }, name),
    text("tags", tags),
    text("mono faint", row.source ? row.strategy : output.type));
}

function drawGraph() {
  const lanes = rows.reduce((most, row) => Math.max(most, row.lane + 1), 1);
  const pitch = Math.max(Math.min(18, 260 / lanes), 6);
  const rail = 40 + (lanes - 1) * pitch + 4;
  const x = (index) => 22 + rows[index].lane * pitch;
  const y = (index) => (index + 0.5) * ROW;
  const [groups, edges, nodes] = [[], [], []];
  rows.forEach((row, index) => {
    for (const source of row.sources) {
      const bend = y(index) - ROW;
      const d = `M${x(source)},${y(source)}V${bend}`
        + `C${x(source)},${bend + ROW * 0.7} ${x(index)},${bend + ROW * 0.3} ${x(index)},${y(index)}`;
      const classes = row.kind === "copy" ? "copy" : toneOf(rows[source].backend);
      const element = make("path", { class: classes, d });
      edges.push({ element, ends: [source, index] });
    }
    const hollow = row.kind !== "copy" && (row.kind !== "layer" || row.role === "view");
    const classes = `${tone(row)} ${hollow ? "hollow" : ""}`;
    const side = hollow ? 6 : 10;
    nodes.push(row.source
      ? make("rect", { class: classes, x: -side / 2, y: -side / 2, width: side, height: side,
        transform: `translate(${x(index)},${y(index)}) rotate(45)` })
      : make("circle", { class: classes, cx: x(index), cy: y(index), r: hollow ? 4 : 6 }));
    // A halo joins the layers of a fusion.
    const before = rows[index - 1];
    if (row.role === "fused" && before?.group === row.group && before.lane === row.lane) {
      const halo = groups.at(-1)?.last === index - 1 ? groups.pop() : { first: index - 1 };
      groups.push({ ...halo, last: index });
    }
  });
  const halos = groups.map(({ first, last }) => make("rect", {
    class: `group ${tone(rows[first])}`, x: x(first) - 8, y: y(first) - 8, width: 16,
    height: y(last) - y(first) + 16, rx: 8,
  }));
  $("canvas").style.setProperty("--row", `${ROW}px`);
  $("canvas").style.setProperty("--rail", `${rail}px`);
  $("lanes").setAttribute("width", rail);
  $("lanes").setAttribute("height", rows.length * ROW);
  fill($("lanes"), [halos, edges.map((edge) => edge.element), nodes]);
  fill($("rows"), rows.map(drawRow));
  return edges;
}

// The details

const section = (title, items) => (items.length ? [make("h3", {}, title), ...items] : []);
const nameOf = ({ name }) => make("p", { class: "name", title: name }, name);
const pair = (left, right) => make("div", { class: "pair" }, left, right);

function describeTensor(tensor) {
  const home = tensor.constant ? "constant" : tensor.factory ?? "inside the workload";
  return make("div", { class: "tensor" },
    pair(text("mono", tensor.type), text("faint", `${size(tensor.bytes)}, ${home}`)),
    nameOf(tensor));
}

function describeLayer(row) {
  const together = rows.filter((other) => other.group === row.group).length;
  const role = {
    fused: `One of ${together} layers fused into one workload.`,
    compiled: `One of ${counted(together, "layer")} compiled as a subgraph.`,
    view: "A view of other bytes, with nothing to run.",
    added: "Added by the host, to adapt a layout or a type.",
  }[row.role];
  const remarks = [role, row.note, row.origin && `From the model's operator ${row.origin}.`];
  return [
    make("h2", {}, row.type, chip(row.backend)),
    nameOf(row),
    section("Declined by", row.declined.map(([backend, reason]) =>
      make("p", { class: `refusal ${toneOf(backend)}` }, make("b", {}, backend), `: ${reason}`))),
    section("Notes", remarks.filter(Boolean).map((remark) => make("p", {}, remark))),
    section("Writes", row.outputs.map(describeTensor)),
    section("Reads", row.inputs.map(describeTensor)),
    section("Descriptor", row.fields.map(([name, value]) => pair(text("faint", name), text("mono", value)))),
  ];
}

function describeOther(row) {
  if (!row.source) {
    return [make("h2", {}, `Network ${row.kind}`), nameOf(row),
      section("Deferred slot, with its fallback factory", row.outputs.map(describeTensor))];
  }
  const [{ bytes, factory }] = row.outputs;
  const fate = row.kind === "copy"
    ? `Each run copies ${size(bytes)} from ${row.source_factory} to ${factory}.`
    : `No byte moves: ${row.backend} reads it where it lies, in ${row.source_factory}.`;
  return [make("h2", {}, row.strategy, chip(row.source), chip(row.backend)), make("p", {}, fate),
    section("Tensor", row.outputs.map(describeTensor))];
}

/** With nothing selected: each reason once, most common first. */
function describeRefusals() {
  const groups = new Map();
  rows.forEach((row, index) => {
    for (const [backend, reason] of row.declined ?? []) {
      const key = `${backend}: ${reason}`;
      const group = groups.get(key) ?? { backend, reason, first: index, count: 0 };
      groups.set(key, { ...group, count: group.count + 1 });
    }
  });
  const buttons = [...groups.values()].sort((a, b) => b.count - a.count).map((group) =>
    make("button", { class: `refusal ${toneOf(group.backend)}`, onclick: () => select(group.first, "center") },
      make("b", {}, group.backend), ` declined ${counted(group.count, "layer")}: ${group.reason}`));
  return [
    make("h2", {}, groups.size ? "Why layers fell back" : "No backend declined a layer"),
    make("p", { class: "faint" }, "Click a row for its details, and Esc to come back."),
    buttons,
  ];
}

// The arenas

function drawArena(arena) {
  const top = Math.max(arena.bytes, 1) * 1.06;
  const y = (bytes) => 100 * (1 - bytes / top);
  const blocks = arena.blocks.map((block) => ({
    ...block,
    element: make("rect", {
      class: toneOf(block.backend), x: block.first, width: block.last - block.first + 1,
      y: y(block.offset + block.bytes), height: Math.max(100 * block.bytes / top, 0.5),
      onclick: () => select(block.row ?? rows.findIndex((row) => row.step >= block.first), "center"),
    }, make("title", {}, `${block.tensor}: ${size(block.bytes)} at offset ${block.offset}`)),
  }));
  const bound = y(arena.lower_bound_bytes);
  const cursor = make("line", { y1: 0, y2: 100 });
  const height = plan.arenas.length > 1 ? 76 : 150;
  const element = make("div", { class: "arena" },
    pair(text("mono", arena.factory),
      text("faint", `${size(arena.bytes)}, bound ${size(arena.lower_bound_bytes)}`)),
    make("svg", { viewBox: `0 0 ${plan.steps} 100`, preserveAspectRatio: "none", height },
      blocks.map((block) => block.element),
      make("line", { class: "bound", x1: 0, x2: plan.steps, y1: bound, y2: bound }), cursor));
  return { element, blocks, cursor };
}

function drawMemory() {
  const arenas = plan.arenas.map(drawArena);
  const key = "Address against time. Dashed: the lower bound.";
  fill($("memory"), [
    make("h2", {}, "Arenas over time"),
    make("p", { class: "faint" }, arenas.length ? key : "No factory in this plan pools its memory."),
    arenas.map((arena) => arena.element),
    plan.unpooled_bytes && make("p", { class: "faint arena" }, `${size(plan.unpooled_bytes)} lie outside arenas.`),
  ]);
  return arenas;
}

// Choosing a row

let selected = null;

function select(index, block = "nearest") {
  $(`row-${selected}`)?.removeAttribute("aria-selected");
  const row = rows[index];
  selected = row ? index : null;
  $(`row-${selected}`)?.setAttribute("aria-selected", "true");
  $(`row-${selected}`)?.scrollIntoView({ block });
  $("rows").setAttribute("aria-activedescendant", row ? `row-${index}` : "");
  const describe = !row ? describeRefusals : row.kind === "layer" ? describeLayer : describeOther;
  fill($("details"), describe(row)).scrollTop = 0;
  for (const { element, ends } of edges) element.classList.toggle("near", ends.includes(selected));
  for (const { blocks, cursor } of arenas) {
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, row ? row.step + 0.5 : -plan.steps);
    for (const { element, first, last } of blocks) {
      element.classList.toggle("live", !row || (first <= row.step && row.step <= last));
    }
  }
}

/** Dim the rows that do not match, and return the positions of those that do. */
function search() {
  const wanted = $("search").value.trim().toLowerCase();
  const found = [];
  rows.forEach((row, index) => {
    const words = [row.name, row.type ?? row.kind, row.backend, row.role, row.strategy, row.declined];
    const matches = words.flat(2).join(" ").toLowerCase().includes(wanted);
    $(`row-${index}`).classList.toggle("dimmed", !matches);
    if (matches) found.push(index);
  });
  $("matches").textContent = wanted && counted(found.length, "match", "matches");
  return found;
}

function onKey(event) {
  const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (move) {
    event.preventDefault();
    select(Math.min(Math.max((selected ?? -1) + move, 0), rows.length - 1));
  } else if (event.key === "Escape") {
    select(null);
  } else if (event.key === "Enter" && event.target === $("search")) {
    const found = search();
    select(found.find((index) => index > (selected ?? -1)) ?? found[0], "center");
  }
}

drawHeader();
const edges = drawGraph();
const arenas = drawMemory();
select(null);
drawOverview();

addEventListener("resize", drawOverview);
addEventListener("keydown", onKey);
$("graph").addEventListener("scroll", frameWindow);
$("search").addEventListener("input", () => $(`row-${search()[0]}`)?.scrollIntoView({ block: "center" }));
$("overview").addEventListener("click", (event) => {
  const { left, width } = $("overview").getBoundingClientRect();
  select(Math.floor((event.clientX - left) / width * rows.length), "center");
});
