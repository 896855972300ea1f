// A heat map of ranks by steps, and the ranks that keep the others waiting.

import { go, placeOnTimeline } from "../address.js";
import { card, el, fill, lack, note, percentOf } from "../dom.js";
import { count, duration, words } from "../format.js";
import { keptChooser } from "../kept.js";
import { titleOfKind } from "../palette.js";
import { table } from "../table.js";
import { withTooltip } from "../tooltip.js";
import { mergedSteps, PARTS, partsOf, stepsOf } from "./steps.js";

// Lightness alone orders it, so it reads the same without colour.
const RAMP = [
  [255, 247, 213],
  [254, 196, 79],
  [204, 76, 2],
  [102, 37, 6],
];
const WIDEST_CELL = 72;
const MOST_LABELS = 16;
const MEASURES = [
  ["own_ns", "Own time: a step without its exposed communication"],
  ["duration_ns", "Step time"],
  ...PARTS.map((part) => [`${part}_ns`, `Only ${titleOfKind(part)}`]),
];
/** @type {Column[]} */
const STRAGGLERS = [
  {
    key: "rank",
    title: "Rank",
    format: String,
    cell: (row) => row.is_straggler && el("b", { class: "straggler" }, `straggler: ${row.rank}`),
  },
  {
    key: "late_ns",
    title: "Late by",
    format: duration,
    hasBar: true,
    hint: "Behind the median rank, in all",
  },
  { key: "last", title: "Arrived last", format: count },
  { key: "collectives", title: "Collectives", format: count },
  { key: "wait_ns", title: "Waited", format: duration },
  {
    key: "cause_ns",
    title: "Explained",
    format: duration,
    hint: "The lateness that the cause explains",
  },
  { key: "cause", title: "Cause", cell: (row) => words(row.cause ?? "") },
  { key: "culprit", title: "Stands out", isWide: true },
  { key: "host", title: "Host" },
];

/** @param {number} share */
function heat(share) {
  const place = Math.min(Math.max(share, 0) * (RAMP.length - 1), RAMP.length - 1.0001);
  const [low, high] = RAMP.slice(Math.floor(place));
  return `rgb(${low.map((value, channel) => value + (high[channel] - value) * (place % 1))})`;
}

/** @param {Fields[]} cells @param {string} key @param {number | undefined} straggler @returns {Child[]} */
function heatMap(cells, key, straggler) {
  const ranks = [...new Set(cells.map((cell) => cell.rank))];
  const rowOf = new Map(ranks.map((rank, row) => [rank, row]));
  const steps = new Map(cells.map((cell) => [cell.column, cell.first_step]));
  const columns = Math.max(...steps.keys()) + 1;
  const rowHeight = Math.min(Math.max(Math.floor(480 / ranks.length), 4), 24);
  // A slow first step would otherwise leave all the others in one colour.
  const scaled = cells.filter((cell) => cell.column || columns < 3);
  const values = scaled.map((cell) => cell[key] ?? 0).sort((a, b) => a - b);
  const [low, high] = [values[0], values[values.length - 1]];
  const isTopped = cells.some((cell) => cell[key] > high);

  const canvas = el("canvas", {
    width: columns,
    height: ranks.length,
    role: "img",
    "aria-label": "Heat map",
  });
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  const byPlace = new Map();
  for (const cell of cells) {
    const row = rowOf.get(cell.rank) ?? 0;
    byPlace.set(row * columns + cell.column, cell);
    pen.fillStyle = heat((cell[key] - low) / (high - low || 1));
    pen.fillRect(cell.column, row, 1, 1);
  }
  const cellAt = (/** @type {MouseEvent} */ { offsetX, offsetY }) =>
    byPlace.get(
      Math.floor(offsetY / rowHeight) * columns +
        Math.floor((offsetX * columns) / canvas.clientWidth),
    );
  withTooltip(canvas, (pointer) => {
    const cell = cellAt(pointer);
    if (!cell) return [];
    return [
      el("strong", {}, `Rank ${cell.rank ?? "–"}. ${stepsOf(cell)}: ${duration(cell[key] ?? 0)}`),
      partsOf(cell),
    ];
  });
  canvas.addEventListener("click", (pointer) => {
    const cell = cellAt(pointer);
    if (cell) go(placeOnTimeline(cell.rank, cell.at, cell.span_ns));
  });

  const [everyRank, everyStep] = [Math.ceil(14 / rowHeight), Math.ceil(columns / MOST_LABELS)];
  const markedRow = rowOf.get(straggler) ?? -Infinity;
  const rankLabels = ranks.map((rank, row) => {
    const isMarked = row === markedRow;
    if (!isMarked && (row % everyRank || Math.abs(row - markedRow) < everyRank)) return null;
    const text = rank === null ? "no rank" : `${isMarked ? "straggler: " : ""}rank ${rank}`;
    const style = { top: `${(row + 0.5) * rowHeight}px` };
    return el("span", { class: isMarked ? "rank straggler" : "rank", style }, text);
  });
  const stepLabels = [...steps]
    .filter(([column]) => column % everyStep === 0)
    .map(([column, step]) =>
      el(
        "span",
        { class: "step", style: { left: percentOf((column + 0.5) / columns) } },
        `${step}`,
      ),
    );
  const size = { height: `${ranks.length * rowHeight}px`, maxWidth: `${columns * WIDEST_CELL}px` };
  const ramp = el("i", {
    class: "ramp",
    style: { background: `linear-gradient(90deg, ${RAMP.map((it) => `rgb(${it})`)})` },
  });
  return [
    el("div", { class: "heat", style: size }, canvas, ...rankLabels, ...stepLabels),
    el(
      "p",
      { class: "legend" },
      el("span", {}, duration(low), ramp, duration(high), isTopped && " or more"),
      mergedSteps(cells),
      "Steps run from left to right. Click a cell to see it on the timeline.",
    ),
  ];
}

/** @param {Fields} grid @param {number | undefined} straggler @returns {Child[]} */
function gridView(grid, straggler) {
  if (grid.lack) return [lack(grid.lack)];
  /** @type {Fields[]} */
  const cells = grid.cells;
  const measures = MEASURES.filter(([key], place) => !place || cells.some((cell) => cell[key]));
  const map = el("div");
  const show = (/** @type {number} */ place) =>
    fill(map, heatMap(cells, measures[place][0], straggler));
  const shown = new Set(cells.map((cell) => cell.rank)).size;
  return [
    el("div", { class: "tools" }, keptChooser("measure", "Measure", measures, show)),
    map,
    shown < grid.ranks &&
      note(`These are the ${shown} of ${count(grid.ranks)} ranks with most own time.`),
    note(grid.note),
  ];
}

/** @param {Source} source */
export async function ranksPage(source) {
  const { grid, stragglers, marked } = await source.section("ranks");
  const isBalanced = !stragglers.lack && !marked.length;
  return [
    card("Ranks by steps", ...gridView(grid, marked[0])),
    card(
      "Stragglers",
      isBalanced && el("p", { class: "good" }, "No rank keeps the others waiting step after step."),
      stragglers.lack
        ? lack(stragglers.lack)
        : table(stragglers, STRAGGLERS, { first: 16, id: "stragglers" }),
      note(stragglers.note),
    ),
  ];
}
