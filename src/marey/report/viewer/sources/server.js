// Asks `marey view` for just what is on show.

import { eventAt, pictureOf } from "./unpack.js";

/** The server has read the trace again, and events have new indexes. */
export class StaleError extends Error {}

/** @param {string} route @param {Fields} values */
async function ask(route, values = {}) {
  const given = Object.entries(values).filter(([, value]) => (value ?? null) !== null);
  const response = await fetch(`${route}?${new URLSearchParams(given)}`).catch(() => {
    throw new Error("`marey view` no longer answers. Start it again, and open its new address.");
  });
  if (response.status === 409) throw new StaleError(await response.text());
  if (!response.ok) throw new Error(await response.text());
  return response;
}

/** @param {string} route @param {Fields} [values] */
const json = async (route, values) => (await ask(route, values)).json();

/** @param {number} from @param {number} to */
const between = (from, to) => ({ from: Math.floor(from), to: Math.ceil(to) });

/** @param {Layout} layout @returns {TimelineSource} */
function timelineOf(layout) {
  const { version } = layout;
  layout.read_at = Date.now() - (layout.age_ms ?? 0);
  return {
    layout,
    async picture(wish) {
      const values = { ...wish, ...between(wish.from, wish.to), version };
      return pictureOf(wish, await json("slices", values));
    },
    async events(indexes, withLinks) {
      const columns = await json("events", { indexes, links: withLinks ? 1 : undefined, version });
      return indexes.map((_, place) => eventAt(columns, place));
    },
    find: (search, start, index, isBack) =>
      json("find", {
        ...search,
        start: Math.floor(start),
        index,
        back: isBack ? 1 : undefined,
        version,
      }),
    totals: (tracks, from, to) =>
      json("totals", { tracks: tracks.map((it) => it.id), ...between(from, to), version }),
    criticalPath: (wish) => json("critical", { ...wish, version }),
    forPerfetto: async (from, to) =>
      (await ask("perfetto", { ...between(from, to), version })).arrayBuffer(),
  };
}

/** @returns {Source} */
export const serverSource = () => ({
  about: () => json("about"),
  section: (name) => json("section", { name }),
  timeline: async (choice) => timelineOf(await json("layout", choice)),
});
