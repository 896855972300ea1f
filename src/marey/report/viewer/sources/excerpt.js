// A report's timeline. With no server to ask, it searches and totals the slices that it holds.

import { firstAfter } from "../sorted.js";
import { eventAt, pictureOf } from "./unpack.js";

/** @type {Label} */
const MERGED = { name: "(events merged in this report)", category: "", kind: "idle" };

/** @param {Picture} picture @returns {TimelineSource["totals"]} */
const totalsIn = (picture) => async (tracks, from, to) => {
  /** @type {Map<Label, Fields>} */
  const sums = new Map();
  for (const track of tracks) {
    for (let row = track.first_row; row < track.first_row + track.rows; row++) {
      for (const { start, end, label, count, idle } of picture.rows.get(row) ?? []) {
        if ((start < from && end <= from) || start >= to) continue;
        const key = count > 1 ? MERGED : label;
        const sum = sums.get(key) ?? { ...key, time_ns: 0, count: 0 };
        const inside = Math.min(end, to) - Math.max(start, from);
        sum.time_ns += idle ? Math.round(inside * (1 - idle / (end - start))) : inside;
        sum.count += count;
        sums.set(key, sum);
      }
    }
  }
  return { rows: [...sums.values()].sort((a, b) => b.time_ns - a.time_ns), count: sums.size };
};

/** @param {Picture} picture @returns {TimelineSource["find"]} */
function finderIn(picture) {
  let searched = "";
  /** @type {Slice[]} */
  let matches = [];
  return async (text, start, index, isBack) => {
    if (text !== searched) {
      const wanted = (searched = text).toLowerCase();
      matches = [...picture.rows.values()]
        .flat()
        .filter((each) => each.count === 1 && each.label.name.toLowerCase().includes(wanted))
        .sort((a, b) => a.start - b.start || a.index - b.index);
    }
    if (!matches.length) return { matches: 0, before: 0, event: 0 };
    const order = (/** @type {Slice} */ each) => each.start - start || each.index - index;
    const place = isBack
      ? firstAfter(matches, (each) => order(each) < 0) - 1
      : firstAfter(matches, (each) => order(each) <= 0);
    const before = (place + matches.length) % matches.length;
    return { matches: matches.length, before, event: matches[before].index };
  };
}

/** @param {(name: string) => Promise<any>} block @returns {Promise<TimelineSource>} */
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

  return {
    layout: held.layout,
    picture: async () => picture,
    events: (indexes) => Promise.all(indexes.map(event)),
    find: finderIn(picture),
    totals: totalsIn(picture),
    criticalPaths: async () => held.critical,
  };
}
