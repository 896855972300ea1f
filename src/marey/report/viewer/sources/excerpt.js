// A report's timeline, which stands in for the server with what the report holds.

import { firstAfter } from "../sorted.js";
import { finderIn, totalsIn } from "./in_slices.js";
import { eventAt, pictureOf } from "./unpack.js";

/** @param {{paths: CriticalPath[], steps: Fields[]}} held @returns {TimelineSource["criticalPath"]} */
const pathsIn = (held) => async (wish) => {
  const { rank, time = NaN } = wish;
  const paths = held.paths.filter((each) => each.rank === rank);
  const steps = held.steps.filter((each) => each.rank === rank);
  const step = wish.step ?? steps.find(({ start, end }) => start <= time && time < end)?.step;
  const isMedian = step === undefined && (wish.time === undefined || !steps.length);
  const path = isMedian ? paths[0] : paths.find((each) => each.step === step);
  const lack = "this report lacks that step's critical path, which `marey view` can find.";
  const others = steps.map((each) => each.step);
  return path ?? { rank, step: step ?? null, runs: [], kinds: [], lack, others };
};

/** @param {(name: string) => Promise<any>} block @returns {Promise<(choice: Choice) => TimelineSource>} */
export async function excerptOf(block) {
  const held = await block("timeline");
  const picture = pictureOf({ rows: held.rows, counters: [...held.points.keys()] }, held);

  async function event(/** @type {number} */ index) {
    const page = firstAfter(held.pages, (first) => first <= index) - 1;
    const columns = page < 0 ? { index: [] } : await block(`events-${page}`);
    const place = firstAfter(columns.index, (each) => each < index);
    if (columns.index[place] !== index) throw new Error("this report does not hold that event.");
    return eventAt(columns, place);
  }

  /** As on the server, launchers come with the lowest rank. @param {Choice} choice */
  function layoutOf({ ranks: wanted = [], rank = -1 }) {
    /** @type {Layout} */
    const whole = held.layout;
    const ranks = whole.ranks.filter((each) => wanted.includes(each));
    if (!ranks.length || (whole.ranks.includes(rank) && !ranks.includes(rank))) return whole;
    const processes = whole.processes.map((each) => ({
      ...each,
      isHidden: !ranks.includes(each.rank ?? whole.ranks[0]),
    }));
    const isShown = (/** @type {{process: number}} */ it) => !processes[it.process].isHidden;
    const [tracks, kills] = [whole.tracks.filter(isShown), whole.kills.filter(isShown)];
    return { ...whole, ranks, processes, tracks, kills };
  }

  return (choice) => {
    const layout = layoutOf(choice);
    return {
      layout,
      picture: async () => picture,
      events: (indexes) => Promise.all(indexes.map(event)),
      find: finderIn(picture, layout.tracks, () => block("entrances")),
      totals: totalsIn(picture, layout),
      criticalPath: pathsIn(held),
    };
  };
}
