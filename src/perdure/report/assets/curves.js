// Learning curves and final windows, of groups and of single runs.

const FIRST_CHARTS = 4;
const MAX_SPIKES = 5;

function nearest({ x, y }, step) {
  const after = x.findIndex((at) => at >= step);
  return y[after < 0 ? y.length - 1 : after];
}

function marks(run, curve, shades, shade) {
  const changes = (run.changes ?? []).filter((change) => change.marked && change.step <= curve.x.at(-1));
  const points = (name, steps, labels, symbol) => ({
    type: "scatter", mode: "markers", name, showlegend: false, hoverinfo: "text",
    x: steps, y: steps.map((step) => nearest(curve, step)),
    hovertext: labels.map((label, index) => `${plain(run.name)}<br>step ${steps[index]}: ${plain(label)}`),
    marker: { symbol, size: 10, color: shade, line: { color: shades.ink, width: 1.2 } },
  });
  const steered = changes.length && points("steered", changes.map((c) => c.step), changes.map((c) => c.what), "diamond");
  const gaps = curve.gaps && points("not finite", curve.gaps, curve.gaps.map(() => "not a finite number"), "x");
  return [steered, gaps].filter(Boolean);
}

// A window's points are snapshots, and a change is none.
const steeredIn = (kind, run) => (kind === "curves" ? run : { ...run, changes: [] });

function runTraces(run, curve, shades, shade, line = {}, legend = null) {
  const trace = legend ? { showlegend: true, name: plain(legend) } : {};
  return [lineTrace(run.name, curve, shade, { line, trace }), ...marks(run, curve, shades, shade)];
}

// The band is drawn only where all the runs are, since further on the mean is of those that got there.
function meanTraces(name, band, shade) {
  const most = Math.max(...band.n);
  const part = (wanted) => Object.fromEntries(Object.entries(band).map(([key, row]) => [key, row.filter(wanted)]));
  const whole = part((_, index) => band.n[index] === most);
  const edge = (sign) => whole.y.map((mean, index) => mean + sign * whole.reach[index]);
  const told = (line, showlegend) => ({ hover: "<br>mean of %{customdata}", trace: { customdata: line.n, showlegend } });
  return [
    bandTrace(whole.x, edge(-1), edge(1), shade),
    ...(whole.x.length < band.x.length ? [lineTrace(name, band, shade, { ...told(band, false), line: { dash: "dot", width: 1.2 } })] : []),
    lineTrace(name, whole, shade, told(whole, true)),
  ];
}

function groupTraces(group, kind, metric, shades, shade) {
  const band = kind === "curves" && !state.eachRun && own(group.bands, metric);
  const alone = group.runs.map((id) => byId.get(id)).filter((run) => own(run[kind], metric) && !(band && group.pooled.includes(run.id)));
  const lines = alone.flatMap((run, index) => {
    const line = { width: alone.length > 1 || band ? 1.1 : 1.8, dash: group.pooled.includes(run.id) ? "solid" : "dash" };
    return runTraces(steeredIn(kind, run), run[kind][metric], shades, shade, line, !band && index === 0 && group.name);
  });
  const pooledMarks = band ? group.pooled.flatMap((id) => marks(byId.get(id), band, shades, shade)) : [];
  const mean = band ? meanTraces(group.name, band, shade) : [];
  if (band) mean.at(-1).runs = group.pooled.map((id) => ({ name: byId.get(id).name, ...own(byId.get(id).curves, metric) }));
  return [...mean, ...lines, ...pooledMarks];
}

// A mean would hide a run's spike, so one far beyond all the lines is marked at the edge. Many such points are noise.
function spikes(data, [low, high]) {
  return data.flatMap((trace) => {
    const found = (trace.runs ?? []).flatMap(({ name, x = [], y }) => {
      const points = x.map((step, index) => ({ name, step, value: y[index] })).slice(1);
      const far = points.filter(({ value }) => Math.max(value - high, low - value) > 2 * (high - low));
      return far.length <= MAX_SPIKES ? far : [];
    });
    const mark = {
      type: "scatter", mode: "markers", name: "spike", showlegend: false, hoverinfo: "text", cliponaxis: false,
      x: found.map(({ step }) => step), y: found.map(({ value }) => (value > high ? high : low)),
      hovertext: found.map(({ name, step, value }) => `${plain(name)}<br>${step}: a spike to <b>${value}</b>`),
      marker: { size: 8, color: trace.line?.color, symbol: found.map(({ value }) => (value > high ? "triangle-up" : "triangle-down")) },
    };
    return found.length ? [mark] : [];
  });
}

function extent(traces) {
  const values = traces.flatMap((trace) => trace.y);
  return [values.reduce((a, b) => Math.min(a, b), Infinity), values.reduce((a, b) => Math.max(a, b), -Infinity)];
}

// A band of few runs can be far wider than the curves, which would then be too flat to read.
function rangeOf(data) {
  const [low, high] = extent(data.filter((trace) => !trace.fill));
  const [lowest, highest] = extent(data);
  const span = high - low;
  return span > 0 ? { range: [Math.max(lowest, low - span / 4) - span / 25, Math.min(highest, high + span / 4) + span / 25] } : {};
}

function stepChart(key, metric, traces, log) {
  return chart(key, metric, (shades) => {
    const data = traces(shades).toSorted((a, b) => Boolean(b.fill) - Boolean(a.fill)); // Bands go under all lines.
    const bands = data.filter((trace) => trace.fill);
    for (const band of bands) band.opacity = Math.min(1, 3 / bands.length);
    const positive = data.every((trace) => trace.fill || trace.y.every((value) => value > 0));
    const shapes = state.run === null ? [] : data.filter((trace) => trace.name === "steered").flatMap((trace) => trace.x).map((x) => ({
      type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, layer: "below", line: { color: shades.faint, width: 1, dash: "dot" },
    }));
    const yaxis = axis(shades, "", log && positive ? { type: "log" } : rangeOf(data));
    const marked = spikes(data, yaxis.range ?? extent(data.filter((trace) => !trace.fill)));
    return { data: [...data.map(({ runs, ...trace }) => trace), ...marked], layout: { xaxis: axis(shades, "step"), yaxis, shapes } };
  });
}

function chartGrid(key, metrics, traces, log = false) {
  const first = ranking().metric;
  const ordered = distinct([...metrics.filter((name) => name === first), ...metrics]);
  const shown = state.opened.has(key) ? ordered : ordered.slice(0, FIRST_CHARTS);
  const onclick = () => (state.opened.add(key), draw());
  const more = () => el("button", { class: "more", onclick }, `Show ${plural(ordered.length - shown.length, "more metric")}`);
  return [
    box(`${key}/grid`, "div", "grid", shown.map((name) => stepChart(`${key}/of/${name}`, name, (shades) => traces(name, shades), log))),
    shown.length < ordered.length && keep(`${key}/more`, ordered.length, more),
  ];
}

const logToggle = (key) => toggle(`${key}/log`, "Log scale", state.log, (on) => (state.log = on));
