// The thin row of a thread's states, and what the panel says about them.

import { el, facts, isolated, note } from "../dom.js";
import { counted, duration, moment } from "../format.js";
import { channelsOf } from "../palette.js";
import { firstAfter } from "../sorted.js";
import { STATES, stateLegend, titleOfState } from "../states.js";
import { table } from "../table.js";
import { STATE_HEIGHT } from "./bands.js";
import { Strip } from "./strip.js";

/**
 * Without gaps, since one state is recorded in many pieces.
 * @param {CanvasRenderingContext2D} pen @param {import("./paint.js").Scene} scene @param {Slice[]} slices @param {number} top
 */
export function paintStates(pen, { view }, slices, top) {
  const strip = new Strip(view.width);
  const pixel = (/** @type {number} */ time) =>
    Math.round(Math.min(Math.max(view.x(time), 0), view.width));
  let place = firstAfter(slices, (slice) => slice.end < view.from);
  while (place < slices.length && slices[place].start <= view.to) {
    const { start, end, label } = slices[place];
    const right = Math.max(pixel(end), pixel(start) + 1);
    strip.fill(pixel(start), right, channelsOf(label.kind), 1);
    const painted = view.time(right);
    place = firstAfter(slices, (next) => next.end < painted, place + 1);
  }
  strip.paint(pen, top, STATE_HEIGHT - 1);
}

/** @param {string | null} json @returns {Fields} */
function argumentsOf(json) {
  try {
    return JSON.parse(json ?? "{}") ?? {};
  } catch {
    return {}; // A report has cut them short.
  }
}

/** @param {TraceEvent} event @param {Track} track @param {Layout} layout @returns {Child[]} */
export function statePanel(event, track, { tracks, processes }) {
  const { target, holder, cpu_ns, core_ns } = argumentsOf(event.args);
  const holding = tracks.find((it) => it.process === track.process && it.states_of?.tid === holder);
  const holderTitle = holder && (holding?.states_of?.title ?? `thread ${holder}`);
  const thread = isolated(track.states_of?.title ?? track.title);
  return [
    el("h2", {}, thread, `: ${titleOfState(event.name)}`),
    el(
      "div",
      { class: "sides" },
      facts([
        ["waited for", target && isolated(String(target))],
        ["GIL held by", holderTitle && isolated(holderTitle)],
        ["duration", event.duration_ns !== null && duration(event.duration_ns)],
        ["start", moment(event.start)],
        ["process", processes.length > 1 && isolated(processes[track.process].title)],
        ["step", event.step !== null && String(event.step)],
      ]),
      facts([
        ["on a core", cpu_ns > 0 && duration(cpu_ns)],
        ["waiting for a core", core_ns > 0 && duration(core_ns)],
      ]),
      (cpu_ns > 0 || core_ns > 0) &&
        note("The state is sampled. The kernel counted the time on a core and waiting for one."),
    ),
    stateLegend(),
  ];
}

/** @type {Column[]} */
const TOTALS = [
  { key: "state", title: "State" },
  { key: "time_ns", title: "Time", format: duration, hasBar: true },
];

/** @param {Totals} totals @param {number} threads @returns {Child[]} */
export function stateTotals({ rows, count }, threads) {
  // A report's merged blocks keep their own name.
  const titled = rows.map(({ name, time_ns }) => ({
    state: STATES.includes(name) ? titleOfState(name) : name,
    time_ns,
  }));
  if (!count) return [];
  return [
    el("h2", {}, `States of ${counted(threads, "thread")}`),
    el("div", { class: "sides states" }, table({ rows: titled, count }, TOTALS)),
  ];
}
