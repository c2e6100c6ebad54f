// A heat map of any two settings of a grid.

import { choose, chosen } from "./address.js";
import { known, labelOf, ranking } from "./campaign.js";
import { chart, plain } from "./charts.js";
import { choice } from "./controls.js";
import { figures, present, section, text } from "./elements.js";
import { heatFigure } from "./traces.js";

const MAX_CELLS_A_SIDE = 30;

// The two settings that tell the most groups apart, with the fewest empty cells.
function bestAxes(settings) {
  const pairs = settings.flatMap((y, index) => settings.slice(index + 1).map((x) => [x, y]));
  const merit = ([x, y]) => {
    const filled = new Set(x.of.map((value, place) => `${value} ${y.of[place]}`)).size;
    return filled <= Math.max(x.values.length, y.values.length) ? 0 : filled ** 2 / (x.values.length * y.values.length);
  };
  const best = pairs.reduce((a, b) => (merit(b) > merit(a) ? b : a), pairs[0]);
  return best && merit(best) > 0 ? best : null;
}

// `points` has the groups with their values, the best first.
export function heatSection(points) {
  const settings = known.view.settings.filter((setting) => setting.values.length <= MAX_CELLS_A_SIDE).slice(0, 20);
  const usual = bestAxes(settings);
  if (!usual || !points.length || points.every(({ group }) => group.trial)) return null;
  const [x, y] = ["across", "down"].map(
    (name, index) => settings.find((each) => labelOf(each) === chosen(name)) ?? usual[index],
  );
  const grid = (empty) => y.values.map(() => x.values.map(() => empty));
  const [values, labels, hovers] = [grid(null), grid(""), grid(null)];
  const lacking = new Set(
    ranking()
      .groups.filter(({ whole }) => !whole)
      .map(({ place }) => place),
  );
  let isShared = false;
  for (const { group, value } of points) {
    const [row, column] = [y.of[group.place], x.of[group.place]];
    isShared ||= values[row][column] !== null;
    if (values[row][column] !== null) continue;
    values[row][column] = value;
    labels[row][column] = figures(value) + (lacking.has(group.place) ? "*" : "");
    hovers[row][column] = `${plain(group.name)}<br><b>${figures(value)}</b>`;
  }
  const cells = { rows: y.values, columns: x.values, values, labels, hovers, reversed: !ranking().maximise };
  const names = settings.map(labelOf);
  const key = present([
    isShared && "Where other settings vary too, a cell shows the best group.",
    labels.flat().some((cell) => cell.endsWith("*")) && "* Incomplete group.",
  ]).join(" ");
  return section(
    "settings",
    "Two settings",
    names.length > 2 && [
      choice("down", "Rows", names, labelOf(y), (down) => choose({ down })),
      choice("heat/across", "Columns", names, labelOf(x), (across) => choose({ across })),
    ],
    chart(
      "heat",
      `Mean ${ranking().metric}`,
      (shades, width) => heatFigure(shades, width, cells, labelOf(x), labelOf(y)),
      key,
    ),
    text("settings/key", "p", "faint", key),
  );
}
