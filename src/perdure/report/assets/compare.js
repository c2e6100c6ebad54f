// The chosen runs and groups together: their curves, and all in which they differ.

import { choose, chosenList } from "./address.js";
import { known, needed, valueOfGroup } from "./campaign.js";
import { colour, darkness, theme } from "./charts.js";
import { button, link } from "./controls.js";
import { chartGrid, curveControls, curveKey, itemOf, legend } from "./curves.js";
import { box, breakable, distinct, el, figures, keep, own, plural, present, section, text } from "./elements.js";

const UNKNOWN = "not recorded yet";

// A run notes its source files at its first checkpoint.
const isCode = (name) => name.startsWith("code: ");
const lackingSource = (name, item) =>
  isCode(name) && !item.runs.some((run) => run.made.some(([each]) => isCode(each))) ? UNKNOWN : "-";

// For each name, the value of each item. A group has all the values of its runs.
function aligned(items, pairsOf, lacking = () => "-") {
  const found = new Map();
  for (const [column, item] of items.entries()) {
    for (const [name, value] of item.runs.flatMap(pairsOf)) {
      if (!found.has(name))
        found.set(
          name,
          items.map(() => new Set()),
        );
      found.get(name)[column].add(value);
    }
  }
  return [...found].map(([name, cells]) => [
    name,
    ...cells.map((values, column) => [...values].slice(0, 12).join(", ") || lacking(name, items[column])),
  ]);
}

function sideBySide(key, title, items, rows, alike) {
  const differing = rows.filter(
    ([, ...cells]) =>
      items.length === 1 || alike === null || distinct(cells.filter((cell) => cell !== UNKNOWN)).length > 1,
  );
  const heads = () =>
    items.map((item) =>
      el(
        "th",
        null,
        el("span", { class: "dot", style: `background:${colour(theme(), item.slot)}` }),
        breakable(item.name),
      ),
    );
  const line = ([name, ...cells]) =>
    el(
      "tr",
      null,
      el("th", { scope: "row" }, breakable(name)),
      cells.map((cell) => el("td", null, cell)),
    );
  const build = () =>
    el("table", null, el("thead", null, el("tr", null, el("td"), heads())), el("tbody", null, differing.map(line)));
  const inputs = [differing, items.map(({ name, slot }) => [name, slot]), darkness.matches];
  const content = differing.length
    ? box(`${key}/rows`, "div", "scroll sides", keep(`${key}/table`, inputs, build))
    : text(`${key}/alike`, "p", "faint", alike);
  return rows.length > 0 && section(key, title, null, content);
}

function valueRows(items) {
  const cell = ({ key }, metric) => {
    const run = known.runs.get(key);
    const { value, isFinal, count } = run
      ? { value: own(run.values, metric), isFinal: run.state === "done" }
      : valueOfGroup(known.groups.get(key), metric);
    return value === undefined || isFinal
      ? figures(value)
      : `${figures(value)} ${count ? `from ${plural(count, "run")} only` : "so far"}`;
  };
  const rows = known.view.metrics.map(({ metric }) => [metric, ...items.map((item) => cell(item, metric))]);
  return [
    ...aligned(items, (run) => [["state", run.state]]),
    ...rows.filter(([, ...cells]) => cells.some((each) => each !== "-")),
  ];
}

export function comparePage() {
  const keys = chosenList("show");
  const items = present(keys.map(itemOf));
  const others = link("compare/others", items.length ? "Choose others" : "Choose them in the table of runs", {
    tab: "runs",
  });
  const lost = present(keys).length - items.length;
  const gone =
    lost > 0 &&
    text("compare/lost", "p", "warnings", `This campaign does not have ${lost} of the runs or groups in the URL.`);
  if (!items.length) return [gone, section("compare", "No run or group has been chosen", null, others)];
  for (const { key } of items) needed.add(key);
  const clear = button("compare/clear", "Clear", () => choose({ show: "", hide: "" }));
  const windows = chartGrid("compare/window", items, "window");
  const settings = (run) => [
    ...run.config,
    ...["fold", "seed"].filter((name) => name in run).map((name) => [name, String(run[name])]),
  ];
  const begun = items.filter((item) => item.runs.some((run) => run.made.length));
  return [
    gone,
    section(
      "compare",
      "Curves",
      curveControls(items),
      box("compare/chosen", "div", "head", legend("compare/legend", items), others, clear),
      chartGrid("compare", items, "curves"),
      curveKey("compare/key", items),
    ),
    windows && section("compare/window", "Final windows", null, windows),
    sideBySide(
      "differences",
      items.length > 1 ? "Settings that differ" : "Settings",
      items,
      aligned(items, settings),
      "All their settings are the same.",
    ),
    sideBySide("values", "Values", items, valueRows(items), null),
    sideBySide(
      "made",
      `Code, packages and machines${begun.length > 1 ? " that differ" : ""}`,
      begun,
      aligned(begun, (run) => run.made, lackingSource),
      "They have the same code, package versions and machine.",
    ),
  ];
}
