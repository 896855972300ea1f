// What changed in a step from A to B.

import { card, el, facts, isolated, note } from "../dom.js";
import { count, duration, percent, signed, words } from "../format.js";
import { table } from "../table.js";
import { healthList } from "./health.js";

/** @param {Fields} row */
function change({ change_ns: ns }) {
  const [style, mark] = ns > 0 ? ["slower", " ▲"] : ns < 0 ? ["faster", " ▼"] : [null, ""];
  return el("span", { class: style }, signed(duration)(ns) + mark);
}

/** @type {Column[]} */
const TIMES = [
  { key: "a_ns", title: "A", format: duration },
  { key: "b_ns", title: "B", format: duration },
  { key: "change_ns", title: "Change", format: duration, cell: change, hasBar: true },
  { key: "change", title: "Relative", format: signed(percent) },
];
const NAME = { key: "name", title: "Name" };
/** @type {Column[]} */
const CHANGES = [
  NAME,
  { key: "kind", title: "Kind", cell: (row) => words(row.kind) },
  { key: "side", title: "Side" },
  { key: "a_count", title: "Count in A", format: count },
  { key: "b_count", title: "Count in B", format: count },
  ...TIMES,
];

/** @param {Source} source */
export async function diffPage(source) {
  const { a, b, totals, changes, notes, health } = await source.section("diff");
  return [
    card(
      "From A to B",
      facts([
        ["A", isolated(a)],
        ["B", isolated(b)],
      ]),
      table({ rows: totals, count: totals.length }, [NAME, ...TIMES]),
      ...notes.map(note),
    ),
    health.count > 0 && card("Health", ...healthList(health)),
    changes.count > 0 &&
      card("Changes in a step", table(changes, CHANGES, { search: "Search names and kinds" })),
  ];
}
