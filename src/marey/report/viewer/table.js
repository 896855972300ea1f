// A table that sorts, searches and opens up its rows.

import { button, el, fill, isolated, percentOf, searchBox } from "./dom.js";
import { count, duration, shortened } from "./format.js";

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
 * @param {(row: Fields) => Child[]} [options.open] What a row opens up to.
 */
export function table(list, allColumns, { first = 100, search, open } = {}) {
  const columns = withValues(allColumns, list.rows);
  const wide = columns.indexOf(
    columns.find((it) => it.isWide) ?? columns.find((it) => !it.format) ?? columns[0],
  );
  const largest = columns.map(({ key }) =>
    list.rows.reduce((most, row) => Math.max(most, Math.abs(row[key])), 0),
  );
  const [body, footer] = [el("tbody"), el("p", { class: "note" })];
  let [rows, wanted, shown] = [list.rows, "", first];

  function rowOf(/** @type {Fields} */ row) {
    const cells = columns.map((column, place) => cellOf(column, row, largest[place]));
    if (!columns[wide].format) cells[wide].classList.add("wide");
    const line = el("tr", {}, ...cells);
    if (!open) return line;
    const inside = el("td", { colspan: columns.length });
    const opened = el("tr", { class: "opened" }, inside);
    const toggle = el("button", { class: "fold", "aria-label": "Open", "aria-expanded": false });
    cells[wide].prepend(toggle);
    line.className = "opens";
    line.addEventListener("click", () => {
      toggle.ariaExpanded = String(!opened.isConnected);
      if (opened.isConnected) return opened.remove();
      fill(inside, open(row));
      line.after(opened);
    });
    return line;
  }

  function draw() {
    const has = (/** @type {Fields} */ row) =>
      columns.some(
        ({ key, format }) => !format && `${row[key] ?? ""}`.toLowerCase().includes(wanted),
      );
    const found = wanted ? rows.filter(has) : rows;
    const more = () => ((shown += Math.max(first, shown)), draw());
    fill(body, found.slice(0, shown).map(rowOf));
    fill(footer, [
      !found.length && "Nothing matches. ",
      found.length > shown && button(`Show more of ${count(found.length)}`, "", more),
      list.count > rows.length &&
        ` This page holds the first ${count(rows.length)} of ${count(list.count)}.`,
    ]);
  }

  const headings = columns.map((column) => {
    const sort = () => {
      const usual = column.format ? "descending" : "ascending";
      const other = column.format ? "ascending" : "descending";
      const order = heading.ariaSort === usual ? other : usual;
      for (const each of headings) each.ariaSort = each === heading ? order : null;
      rows = list.rows.toSorted(byKey(column.key, order === "ascending" ? 1 : -1));
      draw();
    };
    const label = button(column.title, column.hint ?? "", sort);
    const heading = el("th", { class: column.format ? "number" : "text", scope: "col" }, label);
    return heading;
  });
  draw();
  return el(
    "div",
    { class: "table" },
    !!search && searchBox(search, (text) => ((wanted = text.toLowerCase()), draw())),
    el("table", {}, el("thead", {}, el("tr", {}, ...headings)), body),
    footer,
  );
}
