// What is on show is kept after the # of the URL, so that it can be reloaded and shared.

import { el } from "./dom.js";

// Browsers limit how often a page may rewrite its address.
const SAVE_DELAY_MS = 150;

let current = new URLSearchParams(location.hash.slice(1));
let onMove = () => {};
let saving = 0;
/** Whether Back or Forward has led here, and not a link. */
export let isFromHistory = false;

/** @param {Fields} values */
const queryOf = (values) =>
  new URLSearchParams(
    Object.entries(values)
      .filter(([, value]) => (value ?? "") !== "")
      .map(([key, value]) => [key, String(value)]),
  );

/** @param {"pushState" | "replaceState"} how */
function save(how) {
  clearTimeout(saving);
  // A notebook's frame has no address of its own.
  if (location.protocol !== "about:") history[how](null, "", `#${current}`);
}

/** @returns {Record<string, string | undefined>} */
export const address = () => Object.fromEntries(current);

/** Notes what the page already shows. @param {Fields} values */
export function remember(values) {
  const query = queryOf(values);
  if (`${query}` === `${current}`) return;
  current = query;
  clearTimeout(saving);
  saving = setTimeout(() => save("replaceState"), SAVE_DELAY_MS);
}

/** Changes some values at once, since a reload may follow a click closely. @param {Fields} values */
export function amend(values) {
  current = queryOf({ ...address(), ...values });
  save("replaceState");
}

/** A number that stands for a name in an address. @param {string} name */
export const digestOf = (name) =>
  [...name].reduce((sum, letter) => (sum * 31 + letter.charCodeAt(0)) >>> 0, 0);

/** Notes that the page has moved on, so that Back leads to `earlier`. @param {Fields} earlier @param {Fields} values */
export function leave(earlier, values) {
  current = queryOf(earlier);
  save("replaceState");
  current = queryOf(values);
  save("pushState");
}

/** @param {Fields} values */
export function go(values) {
  leave(address(), values);
  isFromHistory = false;
  onMove();
}

/** @param {Fields} values @param {...Child} children */
export function link(values, ...children) {
  const onclick = (/** @type {MouseEvent} */ click) => {
    if (click.ctrlKey || click.metaKey || click.shiftKey) return;
    click.preventDefault();
    go(values);
  };
  return el("a", { href: `#${queryOf(values)}`, onclick }, ...children);
}

/** The address of a moment of a rank, and of a `span` after or before it. @param {number | null} rank @param {string} at @param {number} span */
export const placeOnTimeline = (rank, at, span) => ({ page: "timeline", rank, at, span });

/** The address of the longest event of exactly that name, or module. @param {string} q @param {Search["how"]} how */
export const nameOnTimeline = (q, how = "name") => ({ page: "timeline", q, how });

/** @param {() => void} listener Called at once, and whenever the address changes. */
export function watchAddress(listener) {
  onMove = listener;
  addEventListener("popstate", () => {
    clearTimeout(saving);
    current = new URLSearchParams(location.hash.slice(1));
    isFromHistory = true;
    listener();
  });
  listener();
}
