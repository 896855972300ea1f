// The timeline's state, to and from the page's address.

import { address, remember } from "../address.js";

/** @param {string | undefined} text @returns {number[]} Empty unless all are whole numbers. */
const numbersIn = (text) =>
  /^-?\d+(_-?\d+)*$/.test(text ?? "") ? `${text}`.split("_").map(Number) : [];

/** @param {import("./selection.js").Selector} selector */
export function save({ stage, pathStep }) {
  const {
    view,
    marks: { search, chosen, region, place },
    source,
  } = stage;
  remember({
    page: "timeline",
    group: source.layout.group || null,
    view: view.isWhole ? null : `${Math.round(view.from)}_${Math.round(view.to)}`,
    y: Math.round(stage.heights[0]) || null,
    q: search,
    event: chosen?.event.index,
    range: region && [region.from, region.to, region.first, region.last].join("_"),
    path: pathStep,
    mark: place,
  });
}

/** Goes to a moment on a rank's own clock, as other pages name it. @param {import("./stage.js").Stage} stage */
function goToPlace(stage, { rank = "", at = "", span = "" }) {
  const { processes } = stage.source.layout;
  const process = processes.findIndex((each) => `${each.rank ?? ""}` === rank);
  if (process < 0 && rank && processes.some((each) => each.rank !== null)) {
    throw new Error(`rank ${rank} is not in this timeline. \`marey view\` shows every rank.`);
  }
  const time = Number(BigInt(at) - BigInt(processes[Math.max(process, 0)].origin));
  stage.marks.place = time;
  stage.view.frame(time, time + (numbersIn(span)[0] ?? 0));
  stage.scrollTo(stage.bands.all.find((band) => band.process === process)?.top ?? 0);
}

/** @param {import("./selection.js").Selector} selector */
export async function restore(selector) {
  const { stage } = selector;
  const values = address();
  const [[from, to], [y], [event], range] = ["view", "y", "event", "range"].map((key) =>
    numbersIn(values[key]),
  );
  selector.clear();
  stage.marks.search = values.q ?? "";
  stage.marks.place = numbersIn(values.mark)[0];
  if (from < to) stage.view.show(from, to);
  else stage.view.showWhole();
  stage.scrollTo(y ?? 0);
  if (numbersIn(values.at).length === 1) goToPlace(stage, values);
  await selector.showPath(values.path ?? "", false);
  if (range.length === 4) {
    await selector.total({ from: range[0], to: range[1], first: range[2], last: range[3] });
  } else if (event !== undefined) {
    await selector.choose(event, "stay");
  } else if (!(from < to)) {
    await selector.findNext();
  }
}
