// The table of runs, where they are found and chosen for a comparison.

import { choose, chosen, chosenList, MAX_SHOWN, switched } from "./address.js";
import { detailsOf, known, needed, ranking, STATES } from "./campaign.js";
import { button, choice, field, link, runLink, tick } from "./controls.js";
import { attribute, box, figures, folded, own, plural, present, section, text } from "./elements.js";
import { columnsOf, foundRows, metricsShown, remarkOf, searchField } from "./rows.js";
import { badge, failure, opening } from "./standing.js";

const PAGE_ROWS = 50;
const MAX_TRACEBACKS = 5;

// By default the best come first. What has no value comes last, and what is not final just before that.
function sorting(columns) {
  const [, sign, key] = chosen("sort").match(/^(-?)(.*)$/s);
  const column = columns.find((each) => each.key === key);
  if (column) return { column, descends: sign === "-" };
  const usual = columns.find((each) => each.metric !== undefined && each.metric === ranking().metric);
  return { column: usual, descends: usual?.descends };
}

function sorted(rows, { column, descends }) {
  if (!column) return rows;
  const keyed = rows.map((row) => {
    const value = column.value(row);
    return { row, value, tier: value === undefined ? 2 : Number(column.isFinal?.(row) === false) };
  });
  keyed.sort(
    (a, b) => a.tier - b.tier || (descends ? -1 : 1) * (Number(a.value > b.value) - Number(a.value < b.value)),
  );
  return keyed.map(({ row }) => row);
}

function selector(key, label, keys) {
  const onchange = (event) => choose(switched("show", keys, event.target.checked), { replace: true });
  const selected = chosenList("show");
  const checked = keys.length > 0 && keys.every((each) => selected.includes(each));
  return field(
    key,
    { type: "checkbox", "aria-label": label, onchange, disabled: !checked && present(selected).length >= MAX_SHOWN },
    { checked },
  );
}

function headCell(column, order) {
  const isSorted = column === order.column;
  const descends = isSorted ? !order.descends : column.descends;
  const sort = () => choose({ sort: `${descends ? "-" : ""}${column.key}`, page: "" });
  const cell = box(
    `th/${column.key}`,
    "th",
    column.isNumber && "number",
    button(`th/${column.key}/sort`, column.label, sort),
  );
  return attribute(cell, { "aria-sort": isSorted && (order.descends ? "descending" : "ascending") });
}

function tableRow(row, columns, hasRemarks) {
  const key = `row/${row.key}`;
  const cell = (column) => {
    if (column.key === "state") return box(`${key}/state`, "td", "", badge(`${key}/badge`, row.state));
    const kind = present([column.isNumber && "number", column.isFinal?.(row) === false && "unfinished"]).join(" ");
    return text(`${key}/${column.key}`, "td", kind, column.text?.(row) ?? figures(column.value(row)));
  };
  const opener = row.run
    ? runLink(`${key}/link`, row.run, row.key.slice(0, 8))
    : link(`${key}/link`, "open", opening(row.group), { title: row.name });
  return box(
    key,
    "tr",
    "",
    box(`${key}/first`, "td", "first", selector(`${key}/tick`, `Compare ${row.name}`, [row.key]), opener),
    columns.map(cell),
    hasRemarks && attribute(text(`${key}/remark`, "td", "remark", remarkOf(row) || " "), { title: remarkOf(row) }),
  );
}

function metricChooser() {
  const shown = metricsShown();
  const flip = (name, on) =>
    choose(
      { columns: (on ? [...shown, name] : shown.filter((each) => each !== name)).join("\n") || "\n" },
      { replace: true },
    );
  const ticks = known.view.metrics.map(({ metric }) =>
    tick(`columns/${metric}`, metric, shown.includes(metric), (on) => flip(metric, on)),
  );
  return ticks.length > 1 && folded("columns", "Metrics", box("columns/all", "div", "ticks", ticks));
}

function pager(page, pages) {
  const turn = (label, to) =>
    button(`page/${label}`, label, () => to >= 0 && to < pages && choose({ page: to }), {
      "aria-disabled": String(to < 0 || to >= pages),
    });
  return (
    pages > 1 &&
    box(
      "pages",
      "div",
      "head",
      turn("Previous", page - 1),
      text("page", "span", "faint", `Page ${page + 1} of ${pages}`),
      turn("Next", page + 1),
    )
  );
}

function failures(rows) {
  const failed = chosen("state") === "failed" ? rows.filter(({ run }) => run).slice(0, MAX_TRACEBACKS) : [];
  const traceback = (id) => own(known.view.tracebacks, id) ?? detailsOf(id)?.traceback;
  for (const { key } of failed) needed.add(key);
  return (
    failed.length > 0 &&
    section(
      "why",
      "Errors",
      null,
      box(
        "why/runs",
        "ul",
        "items",
        failed.map(({ run }) => failure(`why/${run.id}`, run, traceback(run.id))),
      ),
    )
  );
}

export function runsPage() {
  const ofGroups = chosen("rows") === "groups";
  const [all, metrics] = [columnsOf(ofGroups), metricsShown()];
  const columns = all.filter((column) => column.metric === undefined || metrics.includes(column.metric));
  // On a phone the values come before the settings, or they would be out of sight.
  const rank = (column) => (column.key === "state" ? 0 : column.metric === ranking().metric ? 1 : 2);
  if (innerWidth <= 640) columns.sort((a, b) => rank(a) - rank(b));
  const found = foundRows(ofGroups, all, chosen("state"));
  const order = sorting(all);
  const pages = Math.ceil(found.rows.length / PAGE_ROWS);
  const page = Math.max(0, Math.min(pages - 1, Math.floor(Number(chosen("page"))) || 0));
  const rows = sorted(found.rows, order).slice(page * PAGE_ROWS, (page + 1) * PAGE_ROWS);
  const [noun, hasRemarks, count] = [
    ofGroups ? "group" : "run",
    rows.some(remarkOf),
    present(chosenList("show")).length,
  ];
  const first = box(
    "th/first",
    "th",
    "first",
    selector(
      "th/tick",
      "Compare all on this page",
      rows.map((row) => row.key),
    ),
    text("th/noun", "span", "", noun),
  );
  const head = box(
    "th",
    "tr",
    "",
    first,
    columns.map((column) => headCell(column, order)),
    hasRemarks && text("th/remark", "th", "", "remarks"),
  );
  const body = box(
    "runs/body",
    "tbody",
    "",
    rows.map((row) => tableRow(row, columns, hasRemarks)),
  );
  const controls = [
    searchField(),
    choice("state", "State", ["any", ...STATES], chosen("state") || "any", (state) =>
      choose({ state: state !== "any" && state, page: "" }),
    ),
    known.view.groups.length < known.view.runs.length &&
      choice("rows", "Rows", ["runs", "groups"], `${noun}s`, (to) => choose({ rows: to === "groups" && to, page: "" })),
    count > 0 && link("runs/compare", `Compare ${count}`, { tab: "compare" }, { class: "main" }),
  ];
  const title =
    found.rows.length < found.total
      ? `${found.rows.length.toLocaleString("en")} of ${plural(found.total, noun)}`
      : plural(found.total, noun);
  const hasUnfinished = rows.some((row) =>
    columns.some((column) => column.isFinal?.(row) === false && column.value(row) !== undefined),
  );
  return [
    section(
      "runs",
      title,
      controls,
      text("runs/problem", "p", "warnings", found.problem),
      metricChooser(),
      rows.length > 0 &&
        box(
          "runs/scroll",
          "div",
          "scroll runs",
          box("runs/table", "table", "", box("runs/thead", "thead", "", head), body),
        ),
      pager(page, pages),
      hasUnfinished &&
        text(
          "runs/key",
          "p",
          "faint",
          "A value in italics is not final: it is the last logged value, or the mean of an incomplete group.",
        ),
    ),
    failures(rows),
  ];
}
