// Each allocator's curve, its peak, and what was alive then.

import { link, placeOnTimeline } from "../address.js";
import { card, el, facts, fill, isolated, lack, note, percentOf } from "../dom.js";
import { bytes, count, moment, shortened } from "../format.js";
import { keptChooser } from "../kept.js";
import { colourOf } from "../palette.js";
import { firstAfter } from "../sorted.js";
import { table } from "../table.js";
import { withTooltip } from "../tooltip.js";
import { chart, legend, swatch } from "./chart.js";

const SVG = "http://www.w3.org/2000/svg";
const SHARE_AROUND_PEAK = 0.02;
const CURVES = [
  { key: "reserved_bytes", title: "reserved", colour: "#88909a55" },
  { key: "bytes", title: "allocated", colour: colourOf("compute") },
];
/** @type {Column[]} */
const LIVE = [
  { key: "name", title: "Allocated by" },
  { key: "module", title: "Module", isWide: true },
  { key: "count", title: "Blocks", format: count },
  { key: "bytes", title: "Size", format: bytes, hasBar: true },
];

/** @param {Fields} curve @param {typeof CURVES} curves @param {(time: number) => number} share @param {number} top */
function areas(curve, curves, share, top) {
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("viewBox", "0 0 1000 1000");
  svg.setAttribute("preserveAspectRatio", "none");
  for (const { key, colour } of curves) {
    const steps = curve.time.map(
      (/** @type {number} */ time, /** @type {number} */ place) =>
        `H${1000 * share(time)}V${1000 * (1 - Math.max(curve[key][place], 0) / top)}`,
    );
    const path = svg.appendChild(document.createElementNS(SVG, "path"));
    path.setAttribute("d", `M0,1000${steps.join("")}H1000V1000Z`);
    path.style.fill = colour;
  }
  return svg;
}

/** @param {Fields} allocator @returns {Child[]} */
function allocatorView({ peak, curve, live }) {
  // The last level holds until the process ends.
  const [start, end] = [curve.time[0], Math.max(peak.end_ns, curve.time.at(-1))];
  const length = Math.max(end - start, 1);
  const share = (/** @type {number} */ time) => (time - start) / length;
  const label = (/** @type {number} */ time) => moment(time, Math.max(length / 100, 1), end);
  const curves = CURVES.filter(({ key }) => curve[key].some(Boolean));
  const largest = Math.max(peak.bytes, ...curve.reserved_bytes);
  const describe = (/** @type {MouseEvent} */ pointer) => {
    const box = picture.getBoundingClientRect();
    const time = start + (length * (pointer.clientX - box.left)) / box.width;
    const place = Math.max(firstAfter(curve.time, (each) => each <= time) - 1, 0);
    return [
      el("strong", {}, `At ${label(time)}`),
      facts(curves.map(({ key, title }) => [title, bytes(curve[key][place])])),
    ];
  };
  const picture = chart(largest, bytes, (top) => [
    areas(curve, curves, share, top),
    el("b", {
      class: "peak",
      style: { left: percentOf(share(peak.time)), bottom: percentOf(peak.bytes / top) },
    }),
    el(
      "div",
      { class: "axis" },
      ...[0, 1, 2, 3, 4].map((n) => el("span", {}, label(start + (n * length) / 4))),
    ),
  ]);
  const owner = [peak.name, peak.module].filter(Boolean).join(" of ");
  const place = placeOnTimeline(peak.rank, peak.at, Math.ceil(length * SHARE_AROUND_PEAK));
  return [
    el(
      "p",
      { class: "lead" },
      "The peak is ",
      el("strong", {}, bytes(peak.bytes)),
      owner && ", reached in ",
      isolated(shortened(owner, 200)),
      ". ",
      link({ ...place, pid: peak.pid, show: "memory" }, "Show on the timeline"),
    ),
    withTooltip(picture, describe),
    legend([
      ...curves.map((each) => swatch(each.colour, each.title)),
      swatch("var(--critical)", "peak"),
    ]),
    live.count > 0 && el("h2", {}, "Alive at the peak"),
    live.count > 0 && table(live, LIVE, { first: 20, id: "live" }),
  ];
}

/** @param {Source} source */
export async function memoryPage(source) {
  const section = await source.section("memory");
  if (section.lack) return [card("Memory", lack(section.lack))];
  /** @type {Fields[]} */
  const allocators = section.rows;
  const view = el("div");
  const show = (/** @type {number} */ place) => fill(view, allocatorView(allocators[place]));
  const choices = allocators.map(({ peak }) => {
    const rank = (peak.rank ?? null) === null ? "" : `, rank ${peak.rank}`;
    const owner = `${peak.device}${rank}, pid ${peak.pid}`;
    return [owner, `${owner}: ${bytes(peak.bytes)}`];
  });
  return [
    card(
      "Memory",
      el("div", { class: "tools" }, keptChooser("allocator", "Allocator", choices, show)),
      view,
      note(section.note),
      section.count > choices.length &&
        note(
          `These are ${choices.length} of ${count(section.count)} allocators. \`marey analyze memory\` lists all.`,
        ),
    ),
  ];
}
