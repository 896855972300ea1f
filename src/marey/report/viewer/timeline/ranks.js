// Chooses the ranks that are on show.

import { chooser, el } from "../dom.js";

const MOST_RANKS = 64;

/** Such as 0-3,17. @param {number[]} ranks In order. */
export const textOfRanks = (ranks) =>
  ranks
    .map((rank, at) => {
      const [follows, leads] = [ranks[at - 1] === rank - 1, ranks[at + 1] === rank + 1];
      return follows ? (leads ? "" : `-${rank}`) : `${at ? "," : ""}${rank}`;
    })
    .join("");

/** @param {number[]} ranks */
export const titleOfRanks = (ranks) => `rank${ranks.length > 1 ? "s" : ""} ${textOfRanks(ranks)}`;

/** Undefined if the text is no list of ranks, or names too many. @param {string} text */
export function ranksIn(text) {
  const ranks = [];
  for (const part of text
    .replace(/\s*-\s*/g, "-")
    .split(/[\s,]+/)
    .filter(Boolean)) {
    const [, first, last = first] = part.match(/^(\d{1,9})(?:-(\d{1,9}))?$/) ?? [];
    if (!(+first <= +last && ranks.length + +last - +first < MOST_RANKS)) return undefined;
    for (let rank = +first; rank <= +last; rank++) ranks.push(rank);
  }
  return ranks;
}

/** Empty for the first group, so that a live job's view gains the ranks that join it. @param {Layout} layout */
export const chosenRanks = ({ ranks, groups }) => (`${ranks}` === `${groups[0]}` ? [] : ranks);

/** Throws if one of them cannot be shown. @param {number[]} ranks @param {Layout} layout */
export function checkRanks(ranks, { groups, rank_count }) {
  const known = new Set(groups.flat());
  const lacking = ranks.filter((rank) => !known.has(rank));
  if (!lacking.length) return;
  const held = titleOfRanks([...known]);
  throw new Error(
    known.size < rank_count
      ? `this report's timeline lacks ${titleOfRanks(lacking)}. It has ${held}, and \`marey view\` shows any.`
      : `the trace lacks ${titleOfRanks(lacking)}. It has ${known.size ? held : "none"}.`,
  );
}

/** @param {string} label @param {Fields} attributes @param {(text: string) => void} onEnter */
function entry(label, attributes, onEnter) {
  const onkeydown = (/** @type {KeyboardEvent} */ key) => key.key === "Enter" && onEnter(box.value);
  const box = el("input", { ...attributes, "aria-label": label, onkeydown });
  return box;
}

/**
 * @param {Layout} layout
 * @param {(work: Promise<unknown>) => void} run
 * @param {{show: (ranks: number[]) => Promise<void>, goTo: (rank: number) => Promise<void>}} actions
 * @returns {Child[]}
 */
export function rankTools(layout, run, { show, goTo }) {
  const { ranks, groups, rank_count } = layout;
  if (rank_count < 2) return [];
  const parse = async (/** @type {string} */ text) => {
    const wanted = ranksIn(text);
    if (!wanted) throw new Error(`give up to ${MOST_RANKS} ranks, such as 0-3,17.`);
    checkRanks(wanted, layout);
    return wanted;
  };
  const choices = groups.some((each) => `${each}` === `${ranks}`) ? groups : [ranks, ...groups];
  const chosen = choices.findIndex((each) => `${each}` === `${ranks}`);
  const hint = "Any ranks side by side, such as 0-3,17. Then press Enter";
  return [
    choices.length > 1 &&
      chooser("Ranks on show", choices.map(titleOfRanks), chosen, (at) => run(show(choices[at]))),
    entry("Show ranks", { placeholder: "Show ranks: 0-3,17", title: hint, size: 14 }, (text) =>
      run(parse(text).then(show)),
    ),
    entry("Go to rank", { placeholder: "Go to rank", size: 8 }, (text) =>
      run(parse(text).then(([rank]) => (rank === undefined ? undefined : goTo(rank)))),
    ),
  ];
}
