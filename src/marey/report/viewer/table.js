// A table that sorts, searches and opens up its rows.

import { address, amend, digestOf } from "./address.js";
import { button, el, fill, isolated, percentOf } from "./dom.js";
import { count, duration, shortened } from "./format.js";
import { keptSearch } from "./kept.js";

const LONGEST_HINT = 600;

/** @param {Column[]} columns @param {Fields[]} rows */
const withValues = (columns, rows) =>
  columns.filter((column, place) => !place || rows.some((row) => row[column.key]));

/** @param {Column} column @param {Fields} row @param {number} largest */
function cellOf(column, row, largest) {
  const value = row[column.key] ?? null;
  const isBlank = value === null || (value === 0 && column.format === duration);
  const text = isBlank ? "–" : (column.format ?? String)(value);
  const cell = el("td", { "data-key": column.key }, column.cell?.(row) || isolated(text));
  if (!column.format) cell.title = shortened(text, LONGEST_HINT);
  cell.className = column.format ? "number" : "text";
  const whole = column.whole ? row[column.whole] : largest;
  if (column.hasBar && whole) {
    cell.classList.add("bar");
    cell.style.setProperty("--share", percentOf(Math.min(Math.abs(value) / whole, 1)));
  }
  return cell;
}

/** Missing values go last in either direction. @param {string} key @param {number} direction */
const byKey = (key, direction) => (/** @type {Fields} */ one, /** @type {Fields} */ other) => {
  const [a, b] = [one[key] ?? null, other[key] ?? null];
  if (a === null || b === null) return Number(a === null) - Number(b === null);
  return direction * (a < b ? -1 : Number(a > b));
};

/**
 * Columns with no values are left out.
 * @param {List} list
 * @param {Column[]} allColumns
 * @param {object} [options]
 * @param {number} [options.first] How many rows show at first.
 * @param {string} [options.search] The label of a search box.
 * @param {(row: Fields) => Child[]} [options.open] What a row opens up to. Rows then need a `name`.
 * @param {string} [options.id] Keeps the table's state in the address. One with a search has an id.
 */
export function table(
  list,
  allColumns,
  { first = 100, search, open, id = search && "table" } = {},
) {
  const kept = (/** @type {string} */ key) => (id && address()[`${id}.${key}`]) || "";
  const keep = (/** @type {string} */ key, /** @type {string} */ value) =>
    id && amend({ [`${id}.${key}`]: value });
  const columns = withValues(allColumns, list.rows);
  const wide = columns.indexOf(
    columns.find((it) => it.isWide) ?? columns.find((it) => !it.format) ?? columns[0],
  );
  const largest = columns.map(({ key }) =>
    list.rows.reduce((most, row) => Math.max(most, Math.abs(row[key])), 0),
  );
  const [body, footer] = [el("tbody"), el("p", { class: "note" })];
  const box = !!search && keptSearch(`${id}.search`, search, draw);
  const openRows = new Set(kept("open").split("_").filter(Boolean));
  let [rows, shown] = [list.rows, Math.max(Number(kept("rows")) || 0, first)];

  function rowOf(/** @type {Fields} */ row) {
    const cells = columns.map((column, place) => cellOf(column, row, largest[place]));
    if (!columns[wide].format) cells[wide].classList.add("wide");
    const line = el("tr", {}, ...cells);
    if (!open) return [line];
    const inside = el("td", { colspan: columns.length });
    const opened = el("tr", { class: "opened" }, inside);
    const digest = `${digestOf(row.name ?? "")}`;
    const isOpen = openRows.has(digest);
    const toggle = el("button", { class: "fold", "aria-label": "Open", "aria-expanded": isOpen });
    cells[wide].prepend(toggle);
    line.className = "opens";
    line.addEventListener("click", () => {
      toggle.ariaExpanded = String(!opened.isConnected);
      openRows[opened.isConnected ? "delete" : "add"](digest);
      keep("open", [...openRows].join("_"));
      if (opened.isConnected) return opened.remove();
      fill(inside, open(row));
      line.after(opened);
    });
    if (isOpen) fill(inside, open(row));
    return isOpen ? [line, opened] : [line];
  }

  function draw() {
    const wanted = box ? box.value.toLowerCase() : "";
    const has = (/** @type {Fields} */ row) =>
      columns.some(
        ({ key, format }) => !format && `${row[key] ?? ""}`.toLowerCase().includes(wanted),
      );
    const found = wanted ? rows.filter(has) : rows;
    const more = () => ((shown += Math.max(first, shown)), keep("rows", `${shown}`), draw());
    fill(body, found.slice(0, shown).flatMap(rowOf));
    fill(footer, [
      !found.length && "Nothing matches. ",
      found.length > shown && button(`Show more of ${count(found.length)}`, "", more),
      list.count > rows.length &&
        ` This page holds${wanted && " and searches"} the first ${count(rows.length)} of ${count(list.count)}.`,
    ]);
  }

  /** @param {string} order A column's key, after a minus if it descends. */
  function sort(order) {
    const [key, direction] = order.startsWith("-") ? [order.slice(1), -1] : [order, 1];
    const word = direction > 0 ? "ascending" : "descending";
    headings.forEach((each, place) => (each.ariaSort = columns[place].key === key ? word : null));
    rows = key ? list.rows.toSorted(byKey(key, direction)) : list.rows;
    draw();
  }

  const headings = columns.map(({ key, title, hint, format }) => {
    const label = button(title, hint ?? "", () => {
      const descends = heading.ariaSort ? heading.ariaSort === "ascending" : !!format;
      const order = descends ? `-${key}` : key;
      keep("sort", order);
      sort(order);
    });
    const heading = el("th", { class: format ? "number" : "text", scope: "col" }, label);
    return heading;
  });
  sort(kept("sort"));
  return el(
    "div",
    { class: "table" },
    box,
    el("table", {}, el("thead", {}, el("tr", {}, ...headings)), body),
    footer,
  );
}
