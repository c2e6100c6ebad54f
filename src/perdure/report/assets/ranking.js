// The groups in order, with their intervals and tests.

import { choose } from "./address.js";
import { goalText, known, live, ranking } from "./campaign.js";
import { axis, categories, chart, colour, darkness, plain, theme } from "./charts.js";
import { choice } from "./controls.js";
import { breakable, distinct, el, figures, folded, notes, present, section, table, text } from "./elements.js";

const FIRST_GROUPS = 10;
const FIRST_COMPARISONS = 5;

export function rankingControls() {
  const { view } = known;
  const { metric, maximise } = ranking();
  const available = live ? [...view.rankings, ...view.metrics] : view.rankings;
  const usual = (name) => [...view.rankings.slice(0, view.goals), ...view.metrics].find((each) => each.metric === name);
  const rankBy = (goal) => choose({ rank: goalText(goal) });
  const directions = ["higher is better", "lower is better"];
  return (
    metric !== null && [
      choice("metric", "Rank by", distinct(available.map((each) => each.metric)), metric, (name) =>
        rankBy(usual(name)),
      ),
      choice("direction", "Direction", directions, directions[maximise ? 0 : 1], (to) =>
        rankBy({ metric, maximise: to === directions[0] }),
      ),
    ]
  );
}

function rankingFigure(shades, width, slotOf) {
  const groups = ranking()
    .groups.filter((group) => group.mean !== null)
    .slice(0, FIRST_GROUPS);
  const names = groups.map((group) => known.view.groups[group.place].name);
  const data = groups.flatMap((group, row) => {
    const slot = slotOf(known.view.groups[group.place]);
    const shade = slot < 0 ? shades.faint : colour(shades, slot);
    const interval = group.low === null ? "" : ` [${figures(group.low)}, ${figures(group.high)}]`;
    const common = { type: "scatter", mode: "markers", hoverinfo: "text", showlegend: false };
    const values = Object.entries(group.values).filter((_, __, all) => all.length > 1);
    return [
      {
        ...common,
        x: values.map(([, value]) => value),
        y: values.map(() => row + 0.27),
        marker: { color: shade, size: 5, opacity: 0.5 },
        hovertext: values.map(([id, value]) => `${plain(known.runs.get(id).name)}<br><b>${figures(value)}</b>`),
      },
      {
        ...common,
        x: [group.mean],
        y: [row],
        hovertext: [`${plain(names[row])}<br><b>${figures(group.mean)}</b>${interval}`],
        marker: { color: group.whole ? shade : shades.paper, size: 10, line: { color: shade, width: 2 } },
        error_x: {
          visible: group.low !== null,
          array: [group.high - group.mean],
          color: shade,
          thickness: 2,
          width: 0,
        },
      },
    ];
  });
  const yaxis = axis(shades, "", {
    ...categories(names, Math.floor(width / 16)),
    range: [groups.length - 0.4, -0.6],
    fixedrange: true,
  });
  yaxis.tickfont.color = shades.ink;
  const lines = Math.max(...yaxis.ticktext.map((label) => label.split("<br>").length));
  return {
    data,
    layout: { height: 64 + (12 + 16 * lines) * groups.length, xaxis: axis(shades, ranking().metric), yaxis },
  };
}

// The verdict stands next to the names, and a name that every row has is said once.
function comparisons(key, { header, rows }) {
  const same = [0, 1].find((side) => rows.length > 0 && distinct(rows.map((row) => row[side])).length === 1);
  const order = [0, 1, 6, 2, 3, 4, 5].filter((column) => column !== same);
  const ordered = {
    header: order.map((c) => header[c] || "verdict"),
    rows: rows.map((row) => order.map((c) => row[c])),
    numeric: [...order.keys()].slice(-4),
  };
  return [
    same !== undefined && text(`${key}/same`, "p", "faint", `${header[same]} is ${rows[0][same]}.`),
    table(key, ordered),
  ];
}

const part = (all, from, to) => ({ ...all, rows: all.rows.slice(from, to) });

// `slotOf` gives a group's colour, or -1.
export function rankingSection(slotOf) {
  const ranked = ranking();
  const valued = ranked.groups.filter((group) => group.mean !== null);
  const slots = ranked.groups.slice(0, FIRST_GROUPS).map(({ place }) => slotOf(known.view.groups[place]));
  const named = (name, row) => [
    el("span", { class: "dot", style: `background:${slots[row] < 0 ? theme().grid : colour(theme(), slots[row])}` }),
    breakable(name),
  ];
  const hasIntervals = valued.slice(0, FIRST_GROUPS).some((group) => group.low !== null);
  const key = present([
    hasIntervals && "A bar is the mean's 95% interval, and a small dot is one run.",
    valued.slice(0, FIRST_GROUPS).some((group) => !group.whole) && "A hollow dot is an incomplete group.",
  ]).join(" ");
  const title = `${hasIntervals ? "Means with 95% intervals" : "Values"}${valued.length > FIRST_GROUPS ? ` of the first ${FIRST_GROUPS}` : ""}`;
  const tested = { ...ranked.headline, rows: hasIntervals ? ranked.headline.rows : [] };
  const further = {
    ...tested,
    rows: [...tested.rows.slice(FIRST_COMPARISONS), ...(hasIntervals ? ranked.others.rows : [])],
  };
  const lacking =
    ranked.groups.length > ranked.table.rows.length &&
    `The first ${ranked.table.rows.length} groups. The table of runs has them all.`;
  return section(
    "ranking",
    ranked.title,
    rankingControls(),
    text("conclusion", "p", "conclusion", ranked.conclusion),
    notes("warnings", "warnings", ranked.warnings),
    valued.length > 0 && [
      chart("intervals", title, (shades, width) => rankingFigure(shades, width, slotOf), key),
      text("intervals/key", "p", "faint", key),
      hasIntervals && table("groups", part(ranked.table, 0, FIRST_GROUPS), named, [slots, darkness.matches]),
      folded(
        "groups/rest",
        "More groups",
        table("groups/rows", part(ranked.table, hasIntervals ? FIRST_GROUPS : 0)),
        text("cut", "p", "faint", lacking),
      ),
    ],
    comparisons("headline", part(tested, 0, FIRST_COMPARISONS)),
    folded("others", "More comparisons", comparisons("others/rows", further)),
    text("method", "p", "faint", present([ranked.advice, ranked.method]).join(" ")),
  );
}

export function searchSection() {
  const { searches, trials } = ranking();
  const summaries = searches.map((words, index) => text(`search/${index}`, "p", "", words));
  return searches.length > 0 && section("search", "Search", null, summaries, table("search/trials", trials));
}
