// Operators, kernels and modules.

import { link } from "../address.js";
import { card, el, isolated, lack, note } from "../dom.js";
import { count, duration, flopRate, percent } from "../format.js";
import { table } from "../table.js";

const LONGEST_SEARCH = 300;
const COUNT = { key: "count", title: "Count", format: count };

/** @param {string} key @param {string} title @param {string} [hint] @returns {Column} */
const time = (key, title, hint, hasBar = false) => ({ key, title, hint, hasBar, format: duration });

/** @type {Record<string, {title: string, columns: Column[], callers: string}>} */
const TABLES = {
  operators: {
    title: "Operators",
    callers: "By caller",
    columns: [
      COUNT,
      time("self_ns", "Self", "On the host, outside its children", true),
      time("total_ns", "Total", "On the host, with its children"),
      time("device_ns", "Self GPU", "The work that it launched itself", true),
      time("total_device_ns", "Total GPU", "With the work that its children launched"),
      { key: "flops_per_second", title: "Rate", format: flopRate, hint: "Estimated from shapes" },
    ],
  },
  kernels: {
    title: "Kernels",
    callers: "By caller",
    columns: [
      COUNT,
      time("total_ns", "Total", undefined, true),
      { key: "share", title: "Share", format: percent, hint: "Of the time of all kernels" },
      time("mean_ns", "Mean"),
      time("min_ns", "Least"),
      time("max_ns", "Most"),
    ],
  },
  modules: {
    title: "Modules",
    callers: "By caller (the modules around it)",
    columns: [
      time("forward_ns", "Forward", "On the host", true),
      time("backward_ns", "Backward", "On the host", true),
      time("forward_device_ns", "Forward GPU", undefined, true),
      time("backward_device_ns", "Backward GPU", undefined, true),
    ],
  },
};

/** @param {string} title @param {List | undefined} list @param {Column[]} columns @param {string} unknown */
function split(title, list, columns, unknown) {
  if (!list?.rows.some((row) => row.name !== null)) return note(`${title}: ${unknown}`);
  return table(list, [{ key: "name", title }, ...columns], { first: 8 });
}

/** @param {string} name */
export const breakdownPage = (name) => async (/** @type {Source} */ source) => {
  const { title, columns, callers } = TABLES[name];
  const section = await source.section(name);
  if (section.lack) return [card(title, lack(section.lack))];
  const open = (/** @type {Fields} */ row) => [
    el("p", { class: "name" }, isolated(row.name ?? "")),
    link({ page: "timeline", q: row.name?.slice(0, LONGEST_SEARCH) }, "Find on the timeline"),
    split("By shape", row.shape, columns, "none is known. `marey run --shapes` records them."),
    split(callers, row.caller, columns, "the trace shows none."),
  ];
  const list = { rows: section.rows, count: section.count };
  const options = { search: `Search ${name}`, open };
  return [
    card(
      title,
      note(section.note),
      table(list, [{ key: "name", title: "Name" }, ...columns], options),
    ),
  ];
};
