// Searches and totals a report's slices. Tests hold the answers equal to the server's.

import { firstAfter } from "../sorted.js";

/** @type {Label} */
const MERGED = { name: "(events merged in this report)", category: "", kind: "idle" };

/** @param {Slice} a @param {{start: number, index: number}} b */
const inOrder = (a, b) => a.start - b.start || a.index - b.index;

/** @param {Picture} picture @param {Track} track */
const slicesOn = (picture, { first_row, rows }) =>
  Array.from({ length: rows }, (_, depth) => picture.rows.get(first_row + depth) ?? []).flat();

/** A clock that stands still in the gaps. @param {[number, number][]} gaps In order. */
function clockWithout(gaps) {
  let sum = 0;
  const paused = gaps.map(([start, end]) => (sum += end - start));
  return (/** @type {number} */ time) => {
    const last = firstAfter(gaps, ([start]) => start <= time) - 1;
    return last < 0 ? time : Math.max(time, gaps[last][1]) - paused[last];
  };
}

/** @param {Picture} picture @param {Layout} layout @returns {TimelineSource["totals"]} */
export const totalsIn = (picture, layout) => async (tracks, wantedFrom, wantedTo) => {
  /** @type {Map<Label, Fields>} */
  const sums = new Map();
  for (const track of tracks.toSorted((a, b) => a.first_row - b.first_row)) {
    const { kept, gaps } = layout.processes[track.process];
    const [from, to] = [Math.max(wantedFrom, kept[0]), Math.min(wantedTo, kept[1])];
    if (from >= to) continue;
    const clock = clockWithout(track.is_on_device ? [] : gaps);
    /** How far each label's time is counted, so that a name inside itself counts once. */
    const counted = new Map();
    const inside = slicesOn(picture, track).filter(
      ({ start, end }) => (start >= from || end > from) && start < to,
    );
    for (const slice of inside.sort(inOrder)) {
      const key = slice.count > 1 ? MERGED : slice.label;
      const sum = sums.get(key) ?? { ...key, time_ns: 0, count: 0, longest: null, longest_ns: -1 };
      const [start, end] = [Math.max(slice.start, from), Math.min(slice.end, to)];
      const until = Math.max(counted.get(key) ?? from, start);
      const busy = slice.idle ? 1 - slice.idle / (slice.end - slice.start) : 1;
      sum.time_ns += Math.round(Math.max(clock(end) - clock(until), 0) * busy);
      sum.count += slice.count;
      if (key !== MERGED && end - start > sum.longest_ns)
        Object.assign(sum, { longest: slice.index, longest_ns: end - start });
      counted.set(key, Math.max(until, end));
      sums.set(key, sum);
    }
  }
  const rows = [...sums.values()].sort((a, b) => b.time_ns - a.time_ns || a.longest - b.longest);
  return { rows, count: rows.length, merged: sums.get(MERGED)?.count };
};

/**
 * @param {Search} search
 * @param {() => Promise<{rows: {modules: string[], indexes: number[]}[]}>} entrances
 * @returns {Promise<(slice: Slice) => boolean>}
 */
async function testOf({ text, how }, entrances) {
  if (how === "name") return ({ label }) => label.name === text;
  const lowered = text.toLowerCase();
  if (how === "text") return ({ label }) => label.name.toLowerCase().includes(lowered);
  const own = (await entrances()).rows.filter(({ modules }) => modules.includes(text));
  const indexes = new Set(own.flatMap((each) => each.indexes));
  return ({ index }) => indexes.has(index);
}

/** @param {Picture} picture @param {Track[]} tracks @param {Parameters<typeof testOf>[1]} entrances @returns {TimelineSource["find"]} */
export function finderIn(picture, tracks, entrances) {
  let searched = "";
  /** @type {Slice[]} */
  let matches = [];
  return async (search, start, index, isBack) => {
    if (searched !== search.how + search.text) {
      const isWanted = await testOf(search, entrances);
      const slices = tracks.flatMap((track) => (track.states_of ? [] : slicesOn(picture, track)));
      matches = slices.filter((each) => each.count === 1 && isWanted(each)).sort(inOrder);
      searched = search.how + search.text;
    }
    if (!matches.length) return { matches: 0, before: 0, event: -1, longest: -1 };
    const place = isBack
      ? firstAfter(matches, (each) => inOrder(each, { start, index }) < 0) - 1
      : firstAfter(matches, (each) => inOrder(each, { start, index }) <= 0);
    const before = (place + matches.length) % matches.length;
    const longest = matches.reduce((a, b) =>
      (b.end - b.start - (a.end - a.start) || a.index - b.index) > 0 ? b : a,
    );
    return {
      matches: matches.length,
      before,
      event: matches[before].index,
      longest: longest.index,
    };
  };
}
