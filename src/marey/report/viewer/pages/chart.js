// What the charts share: a frame with an axis, and a legend.

import { el, percentOf } from "../dom.js";
import { roundStep } from "../format.js";

const TICKS = 5;

/**
 * @param {number} largest
 * @param {(value: number) => string} format
 * @param {(top: number) => Child[]} plot Gets the value at the top of the frame.
 */
export function chart(largest, format, plot) {
  const step = roundStep(largest / TICKS);
  const steps = Math.max(Math.ceil(largest / step), 1);
  const lines = Array.from({ length: steps + 1 }, (_, place) =>
    el(
      "div",
      { class: "gridline", style: { bottom: percentOf(place / steps) } },
      el("span", {}, place ? format(place * step).replace(/\.0+ /, " ") : "0"),
    ),
  );
  return el("div", { class: "chart" }, ...lines, ...plot(step * steps));
}

/** @param {string} colour @param {string} title */
export const swatch = (colour, title) =>
  el("span", { class: "swatch" }, el("i", { style: { background: colour } }), title);

/** @param {Child[]} entries */
export const legend = (entries) => el("p", { class: "legend" }, ...entries);
