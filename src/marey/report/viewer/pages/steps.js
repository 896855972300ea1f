// Step time as stacked bars.

import { link, placeOnTimeline } from "../address.js";
import { el, facts, lack, note, percentOf } from "../dom.js";
import { duration } from "../format.js";
import { colourOf, titleOfKind } from "../palette.js";
import { withTooltip } from "../tooltip.js";
import { chart, legend, swatch } from "./chart.js";

export const PARTS = ["compute", "communication", "copy", "data_loading", "host", "idle"];
const MOST_LABELS = 12;

/** @param {Fields} bar */
export const stepsOf = ({ first_step: first, last_step: last }) =>
  first === last ? `Step ${first}` : `Steps ${first} to ${last}, mean`;

/** @param {Fields} bar */
export const partsOf = (bar) =>
  facts([
    ["step time", duration(bar.duration_ns) + (bar.is_outlier ? ", with an outlier" : "")],
    ...PARTS.map(
      (part) =>
        /** @type {[string, Child]} */ ([
          titleOfKind(part),
          bar[`${part}_ns`] > 0 && duration(bar[`${part}_ns`]),
        ]),
    ),
  ]);

/** @param {Fields} bar @param {number} top @param {boolean} hasLabel */
function barOf(bar, top, hasLabel) {
  const pieces = PARTS.map((part) =>
    el("i", {
      style: { height: percentOf((bar[`${part}_ns`] ?? 0) / top), background: colourOf(part) },
    }),
  );
  const element = link(
    placeOnTimeline(bar.slowest_rank, bar.at, bar.span_ns),
    ...pieces,
    bar.is_outlier && el("b", { class: "outlier" }, "▼"),
    hasLabel && el("span", {}, String(bar.first_step)),
  );
  element.ariaLabel = `${stepsOf(bar)}: ${duration(bar.duration_ns)}`;
  return withTooltip(element, () => [el("strong", {}, stepsOf(bar)), partsOf(bar)]);
}

/** @param {Fields} steps @returns {Child[]} */
export function stepBars(steps) {
  if (steps.lack) return [lack(steps.lack)];
  /** @type {Fields[]} */
  const bars = steps.bars;
  const every = Math.ceil(bars.length / MOST_LABELS);
  const present = PARTS.filter((part) => bars.some((bar) => bar[`${part}_ns`]));
  return [
    chart(Math.max(...bars.map((bar) => bar.duration_ns), 0), duration, (top) => [
      el("div", { class: "bars" }, ...bars.map((bar, at) => barOf(bar, top, at % every === 0))),
    ]),
    legend([
      ...present.map((part) => swatch(colourOf(part), titleOfKind(part))),
      bars.some((bar) => bar.is_outlier) &&
        el("span", {}, el("b", { class: "outlier" }, "▼"), " outlier"),
      steps.ranks > 1 && el("span", {}, `Mean of ${steps.ranks} ranks`),
    ]),
    note(steps.note),
  ];
}
