// The timeline's state, to and from the page's address.

import { address, remember } from "../address.js";

/** @param {string | undefined} text @returns {number[]} Empty unless all are whole numbers. */
const numbersIn = (text) =>
  /^-?\d{1,19}(_-?\d{1,19})*$/.test(text ?? "") ? `${text}`.split("_").map(Number) : [];

/** @param {import("./selection.js").Selector} selector */
export function save({ stage, pathStep }) {
  const {
    view,
    marks: { search, chosen, region, place },
    source,
    bands: { folds },
  } = stage;
  remember({
    page: "timeline",
    group: source.layout.group || null,
    view:
      view.isWhole && !source.layout.crowded
        ? null
        : `${Math.round(view.from)}_${Math.round(view.to)}`,
    y: Math.round(stage.heights[0]) || null,
    processes: folds.processes.join("_"),
    tracks: folds.tracks.join("_"),
    q: search,
    event: chosen?.event.index,
    range: region && [region.from, region.to, region.first, region.last].join("_"),
    path: pathStep,
    mark: place?.time,
    of: place?.process,
  });
}

/** Goes to a moment on a rank's own clock, as other pages name it. @param {import("./stage.js").Stage} stage */
function goToPlace(stage, { rank = "", at = "", span = "" }) {
  const { processes, left_out } = stage.source.layout;
  const process = processes.findIndex((each) => `${each.rank ?? ""}` === rank);
  if (process < 0 && rank && processes.some((each) => each.rank !== null)) {
    throw new Error(
      left_out
        ? `rank ${rank} is not on this report's timeline. \`marey view\` shows every rank.`
        : `the trace has no rank ${rank}.`,
    );
  }
  if (!processes.length) return;
  const time = Number(BigInt(at) - BigInt(processes[Math.max(process, 0)].origin));
  const other = time + (numbersIn(span)[0] ?? 0);
  stage.marks.place = { time, process: Math.max(process, 0) };
  stage.view.frame(Math.min(time, other), Math.max(time, other));
  stage.scrollTo(stage.bands.all.find((band) => band.process === process)?.top ?? 0);
}

/** @param {import("./selection.js").Selector} selector */
export async function restore(selector) {
  const { stage } = selector;
  const values = address();
  const [[from, to], [y], [event], range] = ["view", "y", "event", "range"].map((key) =>
    numbersIn(values[key]),
  );
  const [[time], [process = 0], processes, tracks] = ["mark", "of", "processes", "tracks"].map(
    (key) => numbersIn(values[key]),
  );
  const { crowded } = stage.source.layout;
  selector.clear();
  stage.marks.search = values.q ?? "";
  stage.marks.place = time === undefined ? undefined : { time, process };
  stage.bands.folds = { processes, tracks };
  if (from < to) stage.view.show(from, to);
  else if (crowded && !values.q) stage.view.frame(...crowded, 0.01);
  else stage.view.showWhole();
  stage.scrollTo(y ?? 0);
  if (numbersIn(values.at).length === 1) goToPlace(stage, values);
  await selector.showPath(values.path ?? "", false);
  if (range.length === 4 && range[0] < range[1]) {
    await selector.total({ from: range[0], to: range[1], first: range[2], last: range[3] });
  } else if (event !== undefined) {
    await selector.choose(event, "stay");
  } else if (!(from < to)) {
    await selector.findNext();
  }
  // With the panel open, there is further to scroll.
  if (y !== undefined) stage.scrollTo(y);
}
