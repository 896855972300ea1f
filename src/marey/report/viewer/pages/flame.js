// Call stacks as a flame graph, with callers above.

import { address, amend, digestOf } from "../address.js";
import { button, card, el, facts, fill, isolated, lack, note, percentOf } from "../dom.js";
import { count, duration, percent, shortened } from "../format.js";
import { keptChooser, keptSearch } from "../kept.js";
import { colourOf } from "../palette.js";
import { withTooltip } from "../tooltip.js";

const ROW_HEIGHT = 19;
const LEAST_SHARE = 0.001;
const LEAST_TITLED = 0.02;
const ROOT = -1;

/** @type {Record<string, string>} */
const MEASURES = {
  measured: "Host time: spans, operators and calls",
  sampled: "Host time: Python samples",
  running: "Python samples: running time",
  waiting: "Python samples: waiting time",
  device: "GPU time, under what launched it",
  start_up: "Start-up and shutdown",
};

/** @param {Fields} graph */
function childrenIn(graph) {
  /** @type {Map<number, number[]>} */
  const children = new Map([[ROOT, []]]);
  for (const node of graph.name.keys()) children.set(node, []);
  for (const node of graph.name.keys()) children.get(graph.parent[node] ?? ROOT)?.push(node);
  return children;
}

/** The frames that are wide enough to see, with `focus` at full width. @param {Fields} graph @param {number} focus */
function framesOf(graph, focus) {
  const above = [focus];
  while (above[0] !== ROOT) above.unshift(graph.parent[above[0]] ?? ROOT);
  const frames = above.map((node, depth) => ({ node, depth, left: 0, width: 1 }));
  const children = childrenIn(graph);
  const whole = graph.total_ns[focus] ?? graph.whole_ns;
  for (let place = frames.length - 1; place < frames.length; place++) {
    let { node: parent, depth, left } = frames[place];
    for (const node of children.get(parent) ?? []) {
      const width = graph.total_ns[node] / whole;
      if (width >= LEAST_SHARE) frames.push({ node, depth: depth + 1, left, width });
      left += width;
    }
  }
  return frames;
}

/** Unlike a node's number, this outlasts a new reading. @param {Fields} graph @param {number} node @returns {number} */
const stackDigest = (graph, node) =>
  node === ROOT ? 0 : digestOf(stackDigest(graph, graph.parent[node] ?? ROOT) + graph.name[node]);

/** @param {Fields} graph @param {number} node */
function describe(graph, node) {
  const total = graph.total_ns[node] ?? graph.whole_ns;
  return [
    el("strong", {}, isolated(shortened(graph.name[node] ?? "All threads and ranks", 300))),
    facts([
      ["total", `${duration(total)} (${percent(total / graph.whole_ns)})`],
      ["self", node !== ROOT && duration(graph.self_ns[node])],
    ]),
  ];
}

/** @param {Source} source */
export async function flamePage(source) {
  const section = await source.section("flame");
  if (section.lack) return [card("Flame graph", lack(section.lack))];
  const { graphs } = section;
  const measures = Object.keys(graphs);
  const [area, notes] = [el("div", { class: "flame" }), el("div")];
  const search = keptSearch("search", "Highlight names", draw);
  let [graph, focus] = [graphs[section.first], ROOT];

  function zoom(/** @type {number} */ node) {
    amend({ focus: stackDigest(graph, (focus = node)) || null });
    draw();
  }

  function draw() {
    const wanted = search.value.toLowerCase();
    const frames = framesOf(graph, focus);
    area.style.height = `${(frames[frames.length - 1].depth + 1) * ROW_HEIGHT}px`;
    fill(
      area,
      frames.map(({ node, depth, left, width }) => {
        const name = graph.name[node] ?? `all, ${duration(graph.whole_ns)}`;
        const frame = button(width < LEAST_TITLED ? "" : shortened(name, 300), "", () =>
          zoom(node),
        );
        Object.assign(frame.style, {
          left: percentOf(left),
          width: percentOf(width),
          top: `${depth * ROW_HEIGHT}px`,
          background: colourOf(graph.kind[node] ?? "idle", name),
        });
        frame.ariaLabel = shortened(name, 300);
        frame.classList.toggle("dim", !name.toLowerCase().includes(wanted));
        return withTooltip(frame, () => describe(graph, node));
      }),
    );
  }

  function choose(/** @type {number} */ place) {
    graph = graphs[measures[place]];
    const digest = Number(address().focus);
    const nodes = digest ? [...graph.name.keys()] : [];
    focus = nodes.find((node) => stackDigest(graph, node) === digest) ?? ROOT;
    fill(notes, [
      graphs.start_up &&
        graph !== graphs.start_up &&
        note(`This is the steady time. "${MEASURES.start_up}" in the menu has the rest.`),
      graph === graphs.waiting &&
        note("A thread waits for the GIL, a core, a lock or I/O, or is asleep."),
      graph.is_cut &&
        note(`This holds the ${count(graph.name.length)} largest frames. The others leave gaps.`),
    ]);
    draw();
  }

  const hasStates = graphs.running || graphs.waiting;
  const titles = hasStates ? { ...MEASURES, sampled: "Python samples: wall time" } : MEASURES;
  const choices = measures.map((each) => [each, titles[each]]);
  const tools = el(
    "div",
    { class: "tools" },
    keptChooser("measure", "Measure", choices, choose, section.first),
    search,
    el("span", { class: "note" }, "Click a frame to zoom in, and one above it to zoom out."),
  );
  const missing = !section.has_samples && "`marey run --python sample` adds Python's own stacks.";
  return [card("Flame graph", tools, notes, area, note(section.note), missing && note(missing))];
}
