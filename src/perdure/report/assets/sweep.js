// How the metric depends on the settings.

import { chosen } from "./address.js";
import { known, labelOf, ranking, settingOf, valueOfGroup } from "./campaign.js";
import { axis, categories, chart, clipped, colour, plain, tint } from "./charts.js";
import { toggle } from "./controls.js";
import { extent } from "./curves.js";
import { box, distinct, figures, present, section, text } from "./elements.js";
import { heatSection } from "./heat.js";
import { rankingControls } from "./ranking.js";
import { columnsOf, foundRows, searchField } from "./rows.js";
import { opening } from "./standing.js";
import { lineTrace } from "./traces.js";

const MAX_AXES = 12;
const MAX_LINES = 500;
const MAX_TICKS = 6;

// The groups that the search field leaves, each with its value, the best first. Those that have ended early come last.
function pointsOf(rows) {
  const { metric, maximise, groups } = ranking();
  const means = new Map(groups.map(({ place, mean }) => [place, mean]));
  const hasValue = ({ group, state }) =>
    !["failed", "diverged"].includes(state) || typeof means.get(group.place) === "number";
  const points = rows
    .filter((row) => !row.group.trial?.confirms && hasValue(row))
    .map(({ group }) => {
      const { value, isFinal } = valueOfGroup(group, metric);
      const kind = group.trial?.pruned ? "pruned" : isFinal ? "done" : "incomplete";
      return { group, kind, value: means.get(group.place) ?? value };
    });
  const shown = points.filter(({ value, kind }) => value !== undefined && (kind === "done" || !chosen("final")));
  return shown.toSorted(
    (a, b) => (b.kind === "done") - (a.kind === "done") || (maximise ? b.value - a.value : a.value - b.value),
  );
}

function hoverOf({ group, value, kind }) {
  const settings = group.trial
    ? known.view.settings.slice(0, MAX_AXES).map((each) => `${labelOf(each)}=${settingOf(each, group)}`)
    : [];
  const remark =
    kind === "pruned"
      ? ` when pruned at step ${group.trial.pruned}`
      : kind === "done"
        ? ""
        : ", but some runs are unfinished or not counted";
  return `${[group.name, ...settings].map(plain).join("<br>")}<br><b>${figures(value)}</b>${remark}`;
}

const isLogged = (points) => chosen("log") && points.every(({ value }) => value > 0);
const isContinuous = (setting) =>
  setting.numbers && !setting.numbers.includes(null) && setting.numbers.length > MAX_TICKS;

// Where a group lies on an axis, from 0 to 1, and the axis's labels.
function numberScale(numbers, isLog, numberOf) {
  const [forth, back] = isLog ? [Math.log, Math.exp] : [Number, Number];
  const [low, high] = [forth(numbers[0]), forth(numbers.at(-1))];
  const digits = Math.min(
    12,
    2 + Math.max(0, Math.ceil(Math.log10(Math.abs(numbers[0]) / (numbers.at(-1) - numbers[0] || 1)))),
  );
  const brief = (value) => (numbers.every(Number.isInteger) ? Math.round(value) : Number(value.toPrecision(digits)));
  const shown = (value) => (value && Math.abs(value) < 1e-3 ? value.toExponential() : String(value));
  return {
    at: (point) => (high > low ? (forth(numberOf(point)) - low) / (high - low) : 0.5),
    ticks: (high > low ? [0, 0.25, 0.5, 0.75, 1] : [0.5]).map((share) => [
      share,
      shown(brief(back(low + share * (high - low)))),
    ]),
  };
}

function settingScale(setting) {
  if (isContinuous(setting))
    return numberScale(setting.numbers, setting.log, ({ group }) => setting.numbers[setting.of[group.place]]);
  const share = (index) => index / (setting.values.length - 1);
  const every = Math.ceil(setting.values.length / (2 * MAX_TICKS));
  return {
    at: ({ group }) => share(setting.of[group.place]),
    ticks: setting.values
      .map((value, index) => [share(index), clipped(value, 22)])
      .filter((_, index) => index % every === 0),
  };
}

// Plotly's own kind needs WebGL and code that it compiles, which the page's policy forbids.
function parallelFigure(shades, width, points, settings) {
  const metric = numberScale(extent(points.map(({ value }) => value)), isLogged(points), ({ value }) => value);
  const scales = [...settings.map(settingScale), metric];
  const done = points.filter(({ kind }) => kind === "done");
  const fifth = Math.ceil((done.length - 1) / 4);
  const bundles = [
    done.slice(0, 1),
    ...[0, 1, 2, 3].map((n) => done.slice(1 + n * fifth, 1 + (n + 1) * fifth)),
    points.slice(done.length),
  ];
  const data = bundles.map((some, rank) => {
    const each = (make) => some.flatMap((point) => [...scales.map((scale, place) => make(point, scale, place)), null]);
    const shade = shades.ranks[rank] ?? shades.faint;
    return {
      type: "scatter",
      mode: "lines+markers",
      name: rank < 5 ? "done" : "pruned or incomplete",
      hoverinfo: "text",
      cliponaxis: false,
      x: each((_, __, place) => place),
      y: each((point, scale) => scale.at(point)),
      hovertext: each(hoverOf),
      meta: { opens: each(({ group }) => opening(group)) },
      opacity: rank < 5 ? 1 : 0.35,
      line: { color: shade, width: rank ? 1.2 : 3, dash: rank < 5 ? "solid" : "dot" },
      marker: { color: shade, size: 4 },
    };
  });
  const label =
    (place) =>
    ([y, words]) => ({
      x: place,
      y,
      text: plain(words),
      showarrow: false,
      xanchor: place < scales.length - 1 ? "right" : "left",
      xshift: place < scales.length - 1 ? -3 : 3,
      bgcolor: tint(shades.paper, 0.8),
      font: { size: 11 },
    });
  const names = [...settings.map(labelOf), ranking().metric];
  const xaxis = axis(shades, "", {
    ...categories(names, 24),
    showgrid: true,
    gridcolor: shades.faint,
    side: "top",
    range: [-0.5, scales.length - 0.5],
    fixedrange: true,
  });
  xaxis.tickfont.color = shades.ink;
  const yaxis = { visible: false, range: [-0.04, 1.04], fixedrange: true, title: { text: " " } };
  return {
    data: data.filter(({ x }) => x.length).toReversed(),
    layout: {
      height: 380,
      width: width < 640 ? Math.max(width, 130 * scales.length) : width,
      xaxis,
      yaxis,
      annotations: scales.flatMap((scale, place) => scale.ticks.map(label(place))),
    },
  };
}

function markerTraces(shades, points, xOf) {
  const styles = {
    pruned: ["x-thin-open", shades.faint],
    incomplete: ["circle-open", shades.faint],
    done: ["circle", colour(shades, 0)],
  };
  return Object.entries(styles).flatMap(([kind, [symbol, color]]) => {
    const some = points.filter((point) => point.kind === kind);
    const trace = {
      type: "scatter",
      mode: "markers",
      name: kind,
      showlegend: true,
      hoverinfo: "text",
      marker: { symbol, color, size: 7, opacity: 0.8 },
      x: some.map(xOf),
      y: some.map(({ value }) => value),
      hovertext: some.map(hoverOf),
      meta: { opens: some.map(({ group }) => opening(group)) },
    };
    return some.length ? [trace] : [];
  });
}

const metricAxis = (shades, points) => axis(shades, ranking().metric, isLogged(points) ? { type: "log" } : {});

function settingFigure(shades, width, points, setting) {
  const spread = ({ group }) => 0.3 * (((group.place * 0.618) % 1) - 0.5); // So that equal values do not hide each other.
  const xOf = (point) =>
    isContinuous(setting)
      ? setting.numbers[setting.of[point.group.place]]
      : setting.of[point.group.place] + spread(point);
  const scale = isContinuous(setting)
    ? {
        type: setting.log ? "log" : "linear",
        dtick: setting.log && setting.numbers.at(-1) > 50 * setting.numbers[0] ? 1 : undefined,
      }
    : categories(setting.values, Math.max(8, Math.floor(width / 8 / setting.values.length)));
  return {
    data: markerTraces(shades, points, xOf),
    layout: { height: 240, xaxis: axis(shades, labelOf(setting), scale), yaxis: metricAxis(shades, points) },
  };
}

function trialsFigure(shades, points) {
  const numberOf = ({ group }) => group.trial.number;
  const better = ranking().maximise ? Math.max : Math.min;
  const searches = distinct(points.map(({ group }) => group.trial.search));
  const lines = searches.map((search, index) => {
    const trials = points
      .filter(({ group }) => group.trial.search === search)
      .toSorted((a, b) => numberOf(a) - numberOf(b));
    const [x, y] = [[], []];
    for (const point of trials.filter((each) => each.kind === "done" || each === trials.at(-1))) {
      if (point.kind !== "done" && !y.length) continue;
      x.push(numberOf(point));
      y.push(point.kind === "done" ? better(point.value, y.at(-1) ?? point.value) : y.at(-1));
    }
    const name = searches.length > 1 ? `best of ${search}` : "best so far";
    return lineTrace(name, { x, y }, colour(shades, index + 1), { line: { shape: "hv" }, trace: { showlegend: true } });
  });
  const layout = { height: 300, showlegend: true, xaxis: axis(shades, "trial"), yaxis: metricAxis(shades, points) };
  return { data: [...markerTraces(shades, points, numberOf), ...lines], layout };
}

export function sweepPage() {
  const found = foundRows(true, columnsOf(true));
  const [points, settings] = [pointsOf(found.rows), known.view.settings.slice(0, MAX_AXES)];
  const trials = points.filter(({ group }) => group.trial);
  const hasEarly = chosen("final") || points.some(({ kind }) => kind !== "done");
  const key = present([
    "The best group is orange, and the others fade with their rank. Click a point to open it.",
    points.some(({ kind }) => kind !== "done") && "Grey groups are pruned, unfinished or incomplete.",
    points.length > MAX_LINES && `The first ${MAX_LINES} are drawn.`,
  ]).join(" ");
  const controls = [
    searchField(),
    rankingControls(),
    toggle("log", "Log scale"),
    hasEarly && toggle("final", "Only finished"),
  ];
  const scatters = (points.length ? settings : []).map((setting) =>
    chart(`against/${setting.name}`, labelOf(setting), (shades, width) =>
      settingFigure(shades, width, points, setting),
    ),
  );
  return [
    section(
      "sweep",
      "Settings",
      controls,
      text("sweep/problem", "p", "warnings", found.problem),
      points.length > 0
        ? [
            chart("parallel", "Parallel coordinates", (shades, width) =>
              parallelFigure(shades, width, points.slice(0, MAX_LINES), settings),
            ),
            text("sweep/key", "p", "faint", key),
          ]
        : text(
            "sweep/none",
            "p",
            "faint",
            found.rows.length ? "No group has a value." : "No group matches the search.",
          ),
    ),
    trials.length > 0 &&
      section(
        "trials",
        "Search progress",
        null,
        chart("best", `${ranking().metric} by trial`, (shades) => trialsFigure(shades, trials)),
      ),
    points.length > 0 &&
      section(
        "against",
        `${ranking().metric} against each setting`,
        null,
        box("against/grid", "div", "grid small", scatters),
      ),
    heatSection(points.filter(({ group }) => valueOfGroup(group, ranking().metric).count > 0)),
  ];
}
