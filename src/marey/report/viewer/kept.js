// Controls whose state is in the address, so that Back and a reload keep it.

import { address, amend } from "./address.js";
import { chooser, searchBox } from "./dom.js";

/**
 * @param {string} key
 * @param {string} label
 * @param {string[][]} choices Each is a value and its title.
 * @param {(place: number) => void} onChoice Also called at once.
 * @param {string} [usual] The value to start with, if not the first.
 */
export function keptChooser(key, label, choices, onChoice, usual) {
  const values = choices.map(([value]) => value);
  const first = [address()[key], usual].find((value) => values.includes(value ?? ""));
  const chosen = first ? values.indexOf(first) : 0;
  onChoice(chosen);
  const titles = choices.map(([, title]) => title);
  return chooser(label, titles, chosen, (place) => {
    amend({ [key]: values[place] });
    onChoice(place);
  });
}

/** @param {string} key @param {string} label @param {() => void} onInput */
export function keptSearch(key, label, onInput) {
  const box = searchBox(label, (text) => (amend({ [key]: text }), onInput()));
  box.value = address()[key] ?? "";
  return box;
}
