// Charts. Each is a function from a theme to a Plotly figure, so that it can also be saved in black on white.

const LIGHT = {
  ink: "#1c2330", faint: "#66707f", grid: "#e8ebf0", paper: "#ffffff",
  colours: ["#0b66c3", "#d9600b", "#0a8f6a", "#c2428b", "#7551c9", "#a37a00", "#1a9cc4", "#c9353d", "#5c8a16", "#6b7280"],
  scale: [[0, "#f1f6fc"], [1, "#79b3ee"]],
};
const DARK = {
  ink: "#e4e8ef", faint: "#98a2b3", grid: "#2a313d", paper: "#181d26",
  colours: ["#62aaf5", "#f59b4c", "#3ccaa0", "#f08bc3", "#ab92f2", "#e0c04a", "#5fd0f0", "#f47d83", "#a3cf5c", "#a8b0bd"],
  scale: [[0, "#1d2634"], [1, "#1f6fc7"]],
};
const FONT = "system-ui, -apple-system, 'Segoe UI', Helvetica, Arial, sans-serif";
const darkness = matchMedia("(prefers-color-scheme: dark)");
const theme = () => (darkness.matches ? DARK : LIGHT);
const colour = (shades, index) => shades.colours[index % shades.colours.length];
const tint = (hex, alpha) => `rgba(${[1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16))},${alpha})`;

// Plotly reads tags and links in text, and %{...} in templates.
const plain = (words) => String(words).replace(/[&<>%]/g, (char) => `&#${char.charCodeAt(0)};`);
const clipped = (words, most) =>
  words.length <= most ? words : `${words.slice(0, Math.ceil(most / 3))}…${words.slice(-Math.floor((2 * most) / 3))}`;

function axis(shades, title, more = {}) {
  return {
    title: { text: plain(title), standoff: 8, font: { color: shades.faint } },
    gridcolor: shades.grid, linecolor: shades.grid, zeroline: false, automargin: true, tickfont: { color: shades.faint },
    ...more,
  };
}

const categories = (labels, most) => ({
  tickvals: labels.map((_, index) => index),
  ticktext: labels.map((label) => plain(clipped(String(label), most))),
  showgrid: false,
});

function laidOut(shades, layout) {
  return {
    font: { family: FONT, size: 12, color: shades.ink },
    paper_bgcolor: shades.paper, plot_bgcolor: shades.paper, showlegend: false, hovermode: "closest",
    margin: { l: 12, r: 12, t: 8, b: 12 },
    legend: { orientation: "h", yanchor: "bottom", y: 1.02 },
    ...layout,
  };
}

async function save(title, { make, note }, format) {
  const { data, layout } = make(LIGHT, 720);
  const paper = { ...layout, showlegend: data.filter((trace) => trace.showlegend).length > 1 };
  if (!layout.yaxis.title.text && !layout.yaxis.ticktext) layout.yaxis.title.text = plain(title); // It has no caption.
  for (const trace of data.filter((each) => each.type === "heatmap")) {
    Object.assign(trace, { showscale: true, colorbar: { ...trace.colorbar, title: { text: plain(title), side: "right" } } });
  }
  if (note) {
    const place = { xref: "paper", yref: "paper", x: 1, y: 0, xanchor: "right", yanchor: "top", yshift: -50 };
    paper.annotations = [{ ...place, text: plain(note), showarrow: false, font: { size: 11, color: LIGHT.faint } }];
    paper.margin = { l: 12, r: 12, t: 8, b: 76 };
  }
  const size = { width: 720, height: Math.max(layout.height ?? 0, 420), scale: format === "png" ? 4 : 1 };
  const href = await Plotly.toImage({ data, layout: laidOut(LIGHT, paper) }, { format, ...size });
  el("a", { href, download: `${title.replace(/[^\p{L}\p{N}]+/gu, "-").slice(0, 80)}.${format}` }).click();
}

// Drawn once they are on the page, when their width is known.
let undrawn = [];

// `note` is what a saved copy needs to be read without the page.
function chart(key, title, make, note = "") {
  const plot = keep(`${key}/plot`, null, () => el("div", { class: "plot", role: "img" }));
  plot.setAttribute("aria-label", title);
  Object.assign(plot, { make, note });
  undrawn.push(plot);
  const button = (format) =>
    el("button", { title: "Save for a paper", onclick: () => save(title, plot, format) }, format.toUpperCase());
  const caption = () => el("figcaption", null, el("span", null, title), button("svg"), button("png"));
  return box(key, "figure", "", keep(`${key}/caption`, title, caption), plot);
}

function drawCharts() {
  const drawing = undrawn.map((plot) => {
    const { data, layout } = plot.make(theme(), plot.clientWidth);
    const sized = { height: 280, width: plot.clientWidth, uirevision: layout.yaxis.type ?? true, ...layout };
    return Plotly.react(plot, data, laidOut(theme(), sized), { displayModeBar: false, showTips: false });
  });
  undrawn = [];
  return Promise.all(drawing);
}

function lineTrace(name, { x, y }, shade, more = {}) {
  return {
    type: "scatter", x, y, name: plain(name), showlegend: false, mode: x.length === 1 ? "markers" : "lines",
    line: { color: shade, width: 1.8, ...more.line }, marker: { color: shade },
    hovertemplate: `${plain(name)}<br>%{x}: <b>%{y}</b>${more.hover ?? ""}<extra></extra>`,
    ...more.trace,
  };
}

function bandTrace(x, low, high, shade) {
  return {
    type: "scatter", x: [...x, ...x.toReversed()], y: [...high, ...low.toReversed()], mode: "lines",
    fill: "toself", fillcolor: tint(shade, 0.16), line: { width: 0 }, hoverinfo: "skip", showlegend: false,
  };
}

function heatFigure(shades, width, { rows, columns, values, labels, hovers, reversed }, x, y) {
  const brief = (value) => (value === null ? "" : Number.isInteger(value) ? value : Number(value.toPrecision(3)));
  const roomy = columns.length * (labels ? 60 : 30) < width - 100 && rows.length <= 40;
  const trace = {
    type: "heatmap", z: values, colorscale: shades.scale, reversescale: reversed, xgap: 2, ygap: 2,
    text: labels ?? values.map((row) => row.map(brief)),
    texttemplate: roomy ? "%{text}" : "", showscale: !roomy, hoverongaps: false,
    hovertext: hovers ?? values.map((row, r) => row.map((value, c) => plain(`${rows[r]}, ${columns[c]}: ${value}`))),
    hoverinfo: "text", colorbar: { thickness: 10, outlinewidth: 0 },
  };
  const layout = {
    height: Math.min(640, Math.max(200, 70 + 30 * rows.length)),
    xaxis: axis(shades, x, categories(columns, 18)),
    yaxis: axis(shades, y, { ...categories(rows, width < 500 ? 14 : 28), autorange: "reversed" }),
  };
  return { data: [trace], layout };
}

// One that a run or a recipe has saved.
function addedFigure(key, figure) {
  if (figure.error) return text(key, "p", "warnings", `${figure.title}: ${figure.error}`);
  return chart(key, figure.title, (shades, width) => {
    if (figure.cells) return heatFigure(shades, width, figure.cells, figure.x, figure.y);
    const data = Object.entries(figure.lines).flatMap(([name, line], index) => [
      ...(line.low ? [bandTrace(line.x, line.low, line.high, colour(shades, index))] : []),
      lineTrace(name, line, colour(shades, index), { trace: { showlegend: true } }),
    ]);
    const scale = (log) => (log ? { type: "log", minorloglabels: "complete" } : { type: "linear" });
    const axes = { xaxis: axis(shades, figure.x, scale(figure.log_x)), yaxis: axis(shades, figure.y, scale(figure.log_y)) };
    return { data, layout: { ...axes, showlegend: true, height: 320 } };
  });
}
