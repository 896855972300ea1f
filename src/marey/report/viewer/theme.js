// Light or dark, as the system is until the reader chooses.

import { button } from "./dom.js";

const root = document.documentElement;

/** @param {boolean} isDark */
function apply(isDark) {
  root.dataset.theme = isDark ? "dark" : "light";
  dispatchEvent(new Event("theme"));
}

export function themeButton() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  system.addEventListener("change", () => apply(system.matches));
  apply(system.matches);
  const toggle = button("◐", "Light or dark", () => apply(root.dataset.theme !== "dark"));
  toggle.ariaLabel = toggle.title;
  return toggle;
}

/** The style sheet's colours, for a canvas. */
export function themeColours() {
  const style = getComputedStyle(root);
  const of = (/** @type {string} */ name) => style.getPropertyValue(`--${name}`);
  return {
    surface: of("surface"),
    heading: of("sunken"),
    line: of("line"),
    text: of("text"),
    muted: of("muted"),
    accent: of("accent"),
    critical: of("critical"),
  };
}
