// Building the page. Users' text only ever becomes text nodes.

function el(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...present(children));
  return node;
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);
const own = (object, key) => (object && Object.hasOwn(object, key) ? object[key] : undefined);
const distinct = (items) => [...new Set(items)];
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const when = (time) => (time ? new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" }) : "");

function figures(value) {
  if (typeof value !== "number") return value ?? "-";
  const size = Math.abs(value);
  if (size !== 0 && (size < 0.01 || size >= 1e6)) return value.toExponential(3);
  return value.toFixed(size < 2 ? 4 : size < 100 ? 2 : 1);
}

// The dashboard draws again every few seconds. What has not changed keeps its node, and so its focus and scroll.
const kept = new Map();

function keep(key, inputs, build) {
  const signature = JSON.stringify(inputs);
  if (kept.get(key)?.signature !== signature) kept.set(key, { signature, node: build() });
  return kept.get(key).node;
}

function fill(parent, ...children) {
  const wanted = present(children);
  const staying = new Set(wanted);
  for (const child of [...parent.childNodes]) if (!staying.has(child)) child.remove();
  wanted.forEach((child, index) => {
    if (parent.childNodes[index] !== child) parent.insertBefore(child, parent.childNodes[index] ?? null);
  });
  return parent;
}

const box = (key, tag, className, ...children) =>
  fill(keep(key, className, () => el(tag, { class: className, "data-part": key })), children);
const text = (key, tag, className, content) =>
  content && keep(key, [className, content], () => el(tag, { class: className }, content));

function section(key, title, controls, ...children) {
  const head = box(`${key}/head`, "div", "head", text(`${key}/title`, "h2", "", title), controls);
  return box(key, "section", "", head, children);
}

// So that on a narrow screen a name breaks between its parts.
const breakable = (name) => String(name).split(/(?<=,)(?=\S)/).flatMap((part, index) => (index ? [el("wbr"), part] : [part]));

function table(key, { header, rows, numeric = [] }, first = breakable, inputs = null) {
  if (!rows.length) return null;
  const used = header.map((_, column) => column).filter((column) => rows.some((row) => row[column] !== ""));
  const kind = (column) => ({ class: numeric.includes(column) ? "number" : header[column] || !column ? null : "remark" });
  const line = (row, index) =>
    el("tr", null, used.map((c) => el("td", kind(c), c ? breakable(row[c]) : first(row[c], index))));
  const build = () =>
    el("table", null, el("thead", null, el("tr", null, used.map((c) => el("th", kind(c), header[c])))), el("tbody", null, rows.map(line)));
  return box(key, "div", "scroll", keep(`${key}/table`, [header, rows, inputs], build));
}

function folded(key, summary, content) {
  return content && box(key, "details", "", text(`${key}/summary`, "summary", "", summary), content);
}

function choice(key, label, options, value, set) {
  const build = () => {
    const items = options.map((option, index) => el("option", { value: index, selected: option === value }, option));
    const onchange = (event) => (set(options[event.target.value]), draw());
    return el("label", null, label, el("select", { onchange, "aria-label": label }, items));
  };
  return options.length > 1 && keep(key, [options, value], build);
}

function toggle(key, label, checked, set) {
  const onchange = (event) => (set(event.target.checked), draw());
  return keep(key, label, () => el("label", null, el("input", { type: "checkbox", checked, onchange }), label));
}

function notes(key, className, lines) {
  const build = () => el("ul", { class: className }, lines.map((line) => el("li", null, line)));
  return lines.length > 0 && keep(key, lines, build);
}

const runLink = (run, ...content) => el("a", { href: `#run=${run.id}` }, content.length ? content : breakable(run.name));
