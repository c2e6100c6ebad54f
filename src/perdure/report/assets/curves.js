// Learning curves and final windows, of any runs and groups together.

import { choose, chosen, chosenList, switched } from "./address.js";
import { detailsOf, known, ranking } from "./campaign.js";
import { axis, chart, colour, plain, theme } from "./charts.js";
import { button, choice, slider, toggle } from "./controls.js";
import { attribute, average, box, distinct, el, keep, own, plural, present, text } from "./elements.js";
import { bandTrace, lineTrace } from "./traces.js";

const FIRST_CHARTS = 4;
const MAX_SPIKES = 5;
const SYMBOLS = { steered: "diamond", resumed: "triangle-right", forked: "star" };
const TIME_UNITS = [
  ["hours", 3600],
  ["minutes", 60],
  ["seconds", 1],
];

const smoothing = () => Math.min(99, Math.max(0, Number(chosen("smooth")) || 0));

// An exponential moving average without the pull towards its start, as TensorBoard has it.
function smoothed(values) {
  const weight = smoothing() / 100;
  let mean = 0;
  return values.map((value, index) => {
    mean = index && weight ? mean + ((value - mean) * (1 - weight)) / (1 - weight ** (index + 1)) : value;
    return mean;
  });
}

function secondsAt(times, step) {
  const after = times.findIndex(([at]) => at >= step);
  if (after <= 0) return times.at(after)?.[1] ?? 0;
  const [[from, early], [to, late]] = [times[after - 1], times[after]];
  return early + ((late - early) * (step - from)) / (to - from);
}

// The name of the horizontal axis, and where a step of some runs lies on it.
function horizontal(runs) {
  if (chosen("x") !== "time") return { title: "step", at: (_, step) => step };
  const longest = runs.reduce((most, run) => Math.max(most, run.times.at(-1)?.[1] ?? 0), 0);
  const [title, size] = TIME_UNITS.find(([, seconds]) => longest >= 3 * seconds) ?? TIME_UNITS.at(-1);
  return { title, at: (some, step) => average(some.map((run) => secondsAt(run.times, step))) / size };
}

function valueAt({ x, y }, at) {
  return y.at(x.findIndex((each) => each >= at));
}

function markTraces(run, line, gaps, { shades, shade, across, kind }) {
  const placed = (marks) => marks.map((mark) => ({ ...mark, at: across.at([run], mark.step) }));
  const trace = (name, marks, symbol) => ({
    type: "scatter",
    mode: "markers",
    name,
    showlegend: false,
    hoverinfo: "text",
    x: marks.map(({ at }) => at),
    y: marks.map(({ at }) => valueAt(line, at)),
    hovertext: marks.map(({ step, what }) => `${plain(run.name)}<br>step ${step}: ${plain(what)}`),
    marker: { symbol, size: 10, color: shade, line: { color: shades.ink, width: 1.2 } },
  });
  // A window's points are snapshots, to which nothing happens.
  const marks = placed(kind === "curves" ? run.marks : []).filter(({ at }) => at <= line.x.at(-1));
  return [
    ...Object.entries(SYMBOLS).map(([name, symbol]) =>
      trace(
        name,
        marks.filter((mark) => mark.kind === name),
        symbol,
      ),
    ),
    trace("not finite", placed(gaps.map((step) => ({ step, what: "not a finite number" }))), "x"),
  ].filter((each) => each.x.length);
}

function runTraces(run, curve, context, style, legend) {
  const placed = ({ x, y }) => ({ x: x.map((step) => context.across.at([run], step)), y });
  const even = curve.mean ?? curve;
  const line = placed(smoothing() ? { x: even.x, y: smoothed(even.y) } : curve);
  const raw = () =>
    lineTrace(run.name, placed(curve), context.shade, {
      line: { width: 1 },
      trace: { opacity: 0.18, hoverinfo: "skip", hovertemplate: null },
    });
  return present([
    smoothing() > 0 && raw(),
    lineTrace(run.name, line, context.shade, {
      line: style,
      trace: legend ? { showlegend: true, name: plain(legend) } : {},
    }),
    markTraces(run, line, curve.gaps ?? [], context),
  ]);
}

// The band is drawn only where all the runs are, since further on the mean is of those that got there.
function meanTraces(name, band, shade) {
  const most = Math.max(...band.n);
  const whole = Object.fromEntries(
    Object.entries(band).map(([key, row]) => [key, row.filter((_, index) => band.n[index] === most)]),
  );
  const edge = (sign) => whole.y.map((mean, index) => mean + sign * whole.reach[index]);
  const told = (line, showlegend) => ({
    hover: "<br>mean of %{customdata}",
    trace: { customdata: line.n, showlegend },
  });
  return present([
    bandTrace(whole.x, edge(-1), edge(1), shade),
    whole.x.length < band.x.length &&
      lineTrace(name, band, shade, { ...told(band, false), line: { dash: "dot", width: 1.2 } }),
    lineTrace(name, whole, shade, told(whole, true)),
  ]);
}

function itemTraces(item, metric, context) {
  const { kind, across, shade, shades } = context;
  const runs = item.runs.filter((run) => own(run[kind], metric));
  const pooled = runs.filter((run) => !item.apart.includes(run.id));
  const raw =
    kind === "curves" && !chosen("each") && pooled.length > 0 && own(own(known.details.bands, item.key), metric);
  const alone = runs.filter((run) => !raw || !pooled.includes(run) || run.state === "running");
  const lines = alone.flatMap((run, index) => {
    const style = { width: runs.length > 1 ? 1.1 : 1.8, dash: pooled.includes(run) ? "solid" : "dash" };
    return runTraces(run, run[kind][metric], context, style, !raw && index === 0 && item.name);
  });
  if (!raw) return lines;
  const band = {
    ...raw,
    x: raw.x.map((step) => across.at(pooled, step)),
    y: smoothed(raw.y),
    reach: smoothed(raw.reach),
  };
  const mean = meanTraces(item.name, band, shade);
  mean.at(-1).hidden = pooled.map((run) => ({
    name: run.name,
    ...run.curves[metric],
    at: (step) => across.at([run], step),
  }));
  const marks = pooled
    .filter((run) => !alone.includes(run))
    .flatMap((run) => markTraces(run, band, run.curves[metric].gaps ?? [], { shades, shade, across, kind }));
  return [...mean, ...lines, ...marks];
}

// A mean would hide a run's spike, so one far beyond all the lines is marked at the edge. Many such points are noise.
function spikeTraces(data, [low, high]) {
  return data.flatMap((trace) => {
    const found = (trace.hidden ?? []).flatMap(({ name, x, y, at }) => {
      const points = x.map((step, index) => ({ name, step, at, value: y[index] })).slice(1);
      const far = points.filter(({ value }) => Math.max(value - high, low - value) > 2 * (high - low));
      return far.length <= MAX_SPIKES ? far : [];
    });
    const mark = {
      type: "scatter",
      mode: "markers",
      name: "spike",
      showlegend: false,
      hoverinfo: "text",
      cliponaxis: false,
      x: found.map(({ step, at }) => at(step)),
      y: found.map(({ value }) => (value > high ? high : low)),
      hovertext: found.map(({ name, step, value }) => `${plain(name)}<br>step ${step}: a spike to <b>${value}</b>`),
      marker: {
        size: 8,
        color: trace.line?.color,
        symbol: found.map(({ value }) => (value > high ? "triangle-up" : "triangle-down")),
      },
    };
    return found.length ? [mark] : [];
  });
}

export function extent(values) {
  return [values.reduce((a, b) => Math.min(a, b), Infinity), values.reduce((a, b) => Math.max(a, b), -Infinity)];
}

// A band of few runs can be far wider than the curves, which would then be too flat to read.
function rangeOf(data) {
  const [low, high] = extent(data.filter((trace) => !trace.fill).flatMap((trace) => trace.y));
  const [lowest, highest] = extent(data.flatMap((trace) => trace.y));
  const span = high - low;
  return span > 0
    ? { range: [Math.max(lowest, low - span / 4) - span / 25, Math.min(highest, high + span / 4) + span / 25] }
    : {};
}

function curveFigure(items, kind, metric, shades) {
  const across = horizontal(items.flatMap((item) => item.runs));
  const traces = items
    .toReversed()
    .flatMap((item) => itemTraces(item, metric, { kind, across, shades, shade: colour(shades, item.slot) }));
  const data = traces.toSorted((a, b) => Boolean(b.fill) - Boolean(a.fill)); // Bands go under all lines.
  const [bands, lines] = [data.filter((trace) => trace.fill), data.filter((trace) => !trace.fill)];
  for (const band of bands) band.opacity = Math.min(1, 3 / bands.length);
  const values = lines.flatMap((trace) => trace.y);
  const yaxis = axis(shades, "", chosen("log") && values.every((value) => value > 0) ? { type: "log" } : rangeOf(data));
  const spikes = spikeTraces(data, yaxis.range ?? extent(values));
  return {
    data: [...data.map(({ hidden: _, ...trace }) => trace), ...spikes],
    layout: { xaxis: axis(shades, across.title), yaxis },
  };
}

// A run or a group as it is drawn, in the colour of its slot. It has only the runs whose details are known.
export function itemOf(key, slot) {
  const group = known.groups.get(key);
  const ids = group?.runs ?? (known.runs.has(key) ? [key] : []);
  if (!ids.length) return null;
  const runs = ids.filter(detailsOf).map((id) => ({ ...known.runs.get(id), ...detailsOf(id) }));
  return { key, slot, name: (group ?? known.runs.get(key)).name, runs, apart: group?.apart ?? [] };
}

// `kind` is "curves" or "window".
export function chartGrid(key, items, kind) {
  const metrics = distinct(items.flatMap((item) => item.runs.flatMap((run) => Object.keys(run[kind] ?? {}))));
  const ordered = distinct([...metrics.filter((name) => name === ranking().metric), ...metrics]);
  const shown = chosen("more") ? ordered : ordered.slice(0, FIRST_CHARTS);
  const drawn = items.filter((item) => chosen("run") || !chosenList("hide").includes(item.key));
  const charts = shown.map((name) =>
    chart(`${key}/of/${name}`, name, (shades) => curveFigure(drawn, kind, name, shades)),
  );
  const more = `Show ${plural(ordered.length - shown.length, "more metric")}`;
  return (
    charts.length > 0 && [
      box(`${key}/grid`, "div", "grid", charts),
      shown.length < ordered.length &&
        button(`${key}/more`, more, () => choose({ more: true }, { replace: true }), { class: "more" }),
    ]
  );
}

export const dot = (key, slot) =>
  attribute(
    keep(key, null, () => el("span")),
    { class: "dot", style: `background:${slot < 0 ? theme().grid : colour(theme(), slot)}` },
  );

export function legend(key, items) {
  const chip = (item) => {
    const isShown = !chosenList("hide").includes(item.key);
    const flip = () => choose(switched("hide", [item.key], isShown), { replace: true });
    return button(`${key}/${item.key}`, [dot(`${key}/${item.key}/dot`, item.slot), item.name], flip, {
      "aria-pressed": String(isShown),
    });
  };
  return box(key, "div", "legend", items.map(chip));
}

export function curveControls(items) {
  const smooth = (value) => choose({ smooth: value }, { replace: true });
  return [
    slider("smooth", "Smoothing", 99, smoothing(), smooth, (smoothing() / 100).toFixed(2)),
    choice("across", "By", ["step", "time"], chosen("x") || "step", (x) => choose({ x: x === "time" && x })),
    toggle("log", "Log scale"),
    items.some((item) => own(known.details.bands, item.key)) && toggle("each", "Each run"),
  ];
}

export function curveKey(key, items) {
  const bands = chosen("each") ? [] : items.flatMap((item) => Object.values(own(known.details.bands, item.key) ?? {}));
  const hasGaps = items.some((item) =>
    item.runs.some((run) => Object.values(run.curves ?? {}).some((curve) => curve.gaps)),
  );
  const marks = new Set(items.flatMap((item) => item.runs.flatMap((run) => run.marks.map((mark) => mark.kind))));
  const sentences = [
    bands.length > 0 && "A band is the 95% interval of a group's mean, and a triangle at the edge is one run's spike.",
    items.some((item) => item.apart.length) && "A dashed line is a run that is not counted in the mean.",
    bands.some(({ n }) => n.at(-1) < Math.max(...n)) && "A dotted line is the mean of only some of a group's runs.",
    hasGaps && "✕ The first steps at which a value was NaN or infinite.",
    marks.has("steered") && "◆ Steered.",
    marks.has("resumed") && "▶ Resumed.",
    marks.has("forked") && "★ Forked.",
    "Drag to zoom, and double-click to go back.",
  ];
  return text(key, "p", "faint", present([sentences, known.details.notes]).join(" "));
}
