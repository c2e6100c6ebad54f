// The header, and the first screen: what is running, what has failed, and what is ahead.

import { chosen } from "./address.js";
import { known, live, ranking, runsOf, STATES, valueOfGroup } from "./campaign.js";
import { link, runLink } from "./controls.js";
import { attribute, box, distinct, el, figures, keep, listing, plural, present, section, text } from "./elements.js";

const MAX_LISTED = 5;

const withState = (state) => known.view.runs.filter((run) => run.state === state);
export const badge = (key, state) => text(key, "span", `cell ${state}`, state);

export function header() {
  const { view } = known;
  const facts = `${plural(view.runs.length, "run")} in ${plural(view.groups.length, "group")} · ${view.time} of training`;
  const counts = STATES.map((state) => [state, withState(state).length]).filter(([, count]) => count);
  const chip = ([state, count]) => {
    const isOn = chosen("state") === state && chosen("tab") === "runs" && !chosen("run");
    const changes = { tab: "runs", state: !isOn && state, q: "", page: "", rows: "" };
    return link(`count/${state}`, `${count.toLocaleString("en")} ${state}`, changes, {
      class: `cell ${state}`,
      "aria-current": isOn && "true",
    });
  };
  const about = [
    text("title", "h1", "", view.title),
    text("facts", "p", "faint", view.runs.length ? facts : "Nothing has been run yet."),
  ];
  return box("header", "header", "", box("about", "div", "", about), box("counts", "div", "cells", counts.map(chip)));
}

function progress(key, run) {
  const meter = attribute(
    keep(`${key}/meter`, null, () => el("progress")),
    { max: run.steps, value: run.steps && run.step, "aria-label": run.name },
  );
  const steps = text(
    `${key}/steps`,
    "span",
    "faint",
    `${run.step.toLocaleString("en")}${run.steps ? ` of ${run.steps.toLocaleString("en")}` : ""}`,
  );
  return box(key, "li", "", runLink(`${key}/link`, run), box(`${key}/how`, "div", "meter", meter, steps));
}

const rest = (key, state, count) =>
  count > 0 && link(key, `and ${count.toLocaleString("en")} more`, { tab: "runs", state, q: "" });

function runningCard() {
  const { view } = known;
  const running = withState("running");
  const waiting = view.runs.filter((run) => ["pending", "queued", "interrupted", "paused"].includes(run.state)).length;
  if (!running.length && !waiting && !view.toCome.length) return null;
  const left = view.left
    ? `About ${view.left} left`
    : running.length
      ? "The time left is not known yet"
      : "Nothing is running";
  const sentences = [
    waiting > 0 && `${plural(waiting, "run")} still to train.`,
    view.toCome,
    !running.length && "Use perdure run to continue.",
  ];
  return section(
    "now",
    live || !running.length ? left : `${left} when this report was written`,
    null,
    box(
      "now/runs",
      "ul",
      "items",
      running.slice(0, MAX_LISTED).map((run) => progress(`now/${run.id}`, run)),
    ),
    rest("now/rest", "running", running.length - MAX_LISTED),
    text("now/more", "p", "faint", present(sentences).join(" ")),
  );
}

export function failure(key, run, traceback) {
  return box(
    key,
    "li",
    "",
    runLink(`${key}/link`, run),
    text(`${key}/why`, "p", "why", run.error),
    listing(`${key}/trace`, traceback),
  );
}

function failedCard() {
  const failed = known.view.runs.filter((run) => run.state === "failed" || (run.state === "done" && run.error));
  const most = MAX_LISTED - 2;
  return (
    failed.length > 0 &&
    section(
      "failed",
      `${plural(failed.length, "run")} failed`,
      null,
      box(
        "failed/runs",
        "ul",
        "items",
        failed.slice(0, most).map((run) => failure(`failed/${run.id}`, run)),
      ),
      rest("failed/rest", "failed", failed.length - most),
    )
  );
}

// By finished runs if there are any, and otherwise by what the others have logged last.
function leaders() {
  const { metric, maximise, groups } = ranking();
  const ranked = groups
    .filter(({ mean }) => mean !== null)
    .map(({ place, mean }) => ({ group: known.view.groups[place], value: mean, isFinal: true }));
  if (ranked.length) return ranked;
  const going = known.view.groups
    .filter((group) => !group.apart.length)
    .map((group) => ({ group, ...valueOfGroup(group, metric) }));
  const valued = going.filter(({ value }) => value !== undefined);
  return valued.toSorted((a, b) => b.isFinal - a.isFinal || (maximise ? b.value - a.value : a.value - b.value));
}

export const opening = (group) =>
  group.runs.length === 1 ? { run: group.runs[0] } : { tab: "compare", show: group.key };

function aheadCard(title) {
  const ahead = leaders().slice(0, 3);
  const line = ({ group, value, isFinal }) => {
    const key = `ahead/${group.key}`;
    return box(
      key,
      "li",
      "pair",
      link(`${key}/link`, group.name, opening(group)),
      text(`${key}/value`, "b", isFinal ? "" : "unfinished", figures(value)),
    );
  };
  const how = `By ${ranking().metric}${ahead.every(({ isFinal }) => isFinal) ? "" : ", as last logged"}.`;
  return (
    ahead.length > 0 &&
    section(
      "ahead",
      title,
      null,
      box("ahead/groups", "ul", "items", ahead.map(line)),
      text("ahead/how", "p", "faint", how),
    )
  );
}

export function cards() {
  const [running, failed] = [runningCard(), failedCard()];
  return (
    (running || failed) && box("cards", "div", "cards", running, failed, aheadCard(running ? "Best so far" : "Best"))
  );
}

// The groups that the first page draws: those that are running, and the best.
export function usualGroups(most) {
  const running = withState("running").map((run) => run.group ?? run.id);
  const begun = known.view.groups.filter((group) => runsOf(group).some((run) => run.step > 0));
  const best = distinct([...leaders().map(({ group }) => group), ...begun]).map((group) => group.key);
  return distinct([...best.slice(0, most), ...distinct(running).slice(0, most)]);
}
