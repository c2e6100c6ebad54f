// One run's page.

import { choose, chosenList, switched } from "./address.js";
import { detailsOf, known, live } from "./campaign.js";
import { tick } from "./controls.js";
import { chartGrid, curveControls, curveKey, itemOf } from "./curves.js";
import { box, el, figures, keep, listing, notes, present, section, table, text } from "./elements.js";
import { mediaSection } from "./media.js";
import { badge } from "./standing.js";
import { steeringSection } from "./steering.js";
import { addedFigure } from "./traces.js";

const when = (time) => (time ? new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" }) : "");

function bytes(size) {
  const power = Math.min(3, Math.floor(Math.log10(Math.max(size, 1)) / 3));
  return `${(size / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB"][power]}`;
}

function logSection(run) {
  const pane = keep("log/pane", run.id, () => el("pre", { tabindex: 0 }));
  const isFollowing = pane.scrollTop + pane.clientHeight >= pane.scrollHeight - 4;
  const content = run.log || "This run has printed nothing.";
  if (pane.textContent !== content) pane.textContent = content;
  if (isFollowing) requestAnimationFrame(() => pane.scrollTo(0, pane.scrollHeight));
  return section("log", "Log", null, pane);
}

function listed(key, title, header, rows = [], numeric = []) {
  const content = table(`${key}/rows`, { header, rows: rows.map((row) => row.map((value) => value ?? "")), numeric });
  return content && section(key, title, null, content);
}

function titleOf(run) {
  const facts = [
    `step ${run.step}${run.steps === undefined ? "" : ` of ${run.steps}`}`,
    run.time,
    run.id,
    run.stale && "stale",
    run.steered && "steered",
    run.exact,
    run.best && `best at step ${run.best.step}`,
    run.parent?.step && `forked at step ${run.parent.step}`,
    run.waits_for && `waits for ${run.waits_for}`,
  ];
  const compared = tick("run/compared", "Compare", chosenList("show").includes(run.id), (on) =>
    choose(switched("show", [run.id], on), { replace: true }),
  );
  return box(
    "run/head",
    "div",
    "title",
    text("run/name", "h2", "", run.name),
    box(
      "run/facts",
      "div",
      "head",
      badge("run/state", run.state),
      text("run/words", "p", "faint", present(facts).join(" · ")),
      compared,
    ),
  );
}

function windowSection(run, items) {
  const charts = chartGrid("run/window", items, "window");
  if (!charts) return null;
  const rows = Object.entries(run.evaluation.metrics).map(([name, all]) => [
    name,
    ...[all.mean, all.min, all.max].map(figures),
  ]);
  const episodes = Object.entries(run.evaluation.episodes).map(([name, count]) => `${count} ${name}`);
  return section(
    "run/window",
    "Final window",
    null,
    charts,
    table("run/window/rows", { header: ["metric", "mean", "min", "max"], rows, numeric: [1, 2, 3] }),
    text("run/episodes", "p", "faint", `Episodes: ${episodes.join(", ")}.`),
  );
}

export function runPage(id) {
  // In the dashboard, the run's own answer is the newer, and leaves out what is no longer so.
  const run = known.run?.id === id ? known.run : { ...known.runs.get(id), ...detailsOf(id) };
  const items = [itemOf(id, 0)];
  const curves = chartGrid("run/curves", items, "curves");
  const added = (run.figures ?? []).map((figure, index) => addedFigure(`run/figure/${index}`, figure));
  const attempts = run.attempts?.map((a) => [a.number, a.host, when(a.began * 1000), a.from, a.to, a.time, a.ending]);
  return [
    titleOf(run),
    notes(
      "run/warnings",
      "warnings",
      present([run.error, run.warnings ?? [], !live && !detailsOf(id) && known.details.notes]),
    ),
    run.traceback && section("traceback", "Traceback", null, listing("traceback/text", run.traceback)),
    run.controls && steeringSection(run),
    curves && section("run/curves", "Curves", curveControls(items), curves, curveKey("run/key", items)),
    mediaSection(run),
    windowSection(run, items),
    added.length > 0 && section("run/figures", "Figures", null, box("run/figures/grid", "div", "grid", added)),
    listed(
      "changes",
      "Changes",
      ["step", "change", "by", "time", ""],
      run.changes?.map((c) => [c.step, c.what, c.by, when(c.time), c.remark]),
    ),
    run.log !== undefined && logSection(run),
    box(
      "run/columns",
      "div",
      "grid",
      listed("config", run.steered ? "Config, before any change" : "Config", ["key", "value"], run.config),
      listed("results", "Results", ["name", "value"], run.results),
      listed("made", "Provenance", ["name", "value"], run.made),
    ),
    listed(
      "attempts",
      "Attempts",
      ["attempt", "host", "began", "from step", "to step", "time", "outcome"],
      attempts,
      [3, 4, 5],
    ),
    listed(
      "checkpoints",
      "Checkpoints",
      ["file", "size"],
      run.checkpoints?.map(([path, size]) => [path, bytes(size)]),
      [1],
    ),
  ];
}
