// What is picked out on the timeline: an event, a range, a search or the critical path.

import { el, fill } from "../dom.js";
import { count } from "../format.js";
import { criticalPanel, eventPanel, help, mergedPanel, totalsPanel } from "./panel.js";

export class Selector {
  panel = el("div", { class: "panel", "aria-live": "polite" });
  matches = el("output", { class: "matches" });
  /** The step whose critical path shows, or "median". */
  pathStep = "";
  // An answer that comes after a newer request is dropped.
  #turn = 0;

  /** @param {import("./stage.js").Stage} stage @param {(work: Promise<unknown>) => void} run */
  constructor(stage, run) {
    this.stage = stage;
    this.run = run;
    this.clear();
  }

  /** @param {Partial<Marks>} marks @param {Child[]} [content] */
  #show(marks, content) {
    const { stage } = this;
    Object.assign(stage.marks, { chosen: undefined, region: undefined, ...marks });
    const { critical } = stage.marks;
    content ??= critical && criticalPanel(critical, stage.source.layout);
    this.panel.classList.toggle("open", !!content);
    fill(this.panel, content ?? help());
    stage.redraw();
  }

  clear() {
    this.#turn++;
    this.matches.value = "";
    this.#show({ place: undefined });
  }

  /** @param {number} index @param {"stay" | "reveal" | "zoom"} moves */
  async choose(index, moves) {
    const turn = ++this.#turn;
    const { source, bands } = this.stage;
    const [event] = await source.events([index], true);
    const targets = event.targets?.length ? await source.events(event.targets, false) : [];
    if (turn !== this.#turn) return;
    const links = (event.roles ?? []).map((role, place) => ({ role, event: targets[place] }));
    const follow = (/** @type {number} */ next) => this.run(this.choose(next, "zoom"));
    const chosen = { event, links };
    this.#show({ chosen }, eventPanel(chosen, bands, follow));
    if (moves === "stay") return;
    this.stage.reveal(event, moves === "zoom");
    // An arrow from a hidden row would seem to come from the last one on show.
    const launches = links.filter(({ role }) => role === "launch").map((it) => it.event.row);
    this.stage.unfoldAround(launches, event.row);
  }

  /** @param {Slice} [slice] */
  async click(slice) {
    this.matches.value = "";
    if (!slice) return this.clear();
    if (slice.count === 1) return this.choose(slice.index, "reveal");
    if (!this.stage.source.layout.left_out) return this.stage.view.frame(slice.start, slice.end, 2);
    this.#turn++;
    this.#show({}, mergedPanel(slice));
  }

  /** @param {Region} region */
  async total(region) {
    const turn = ++this.#turn;
    const tracks = this.stage.bands.tracksIn(region);
    const totals = await this.stage.source.totals(tracks, region.from, region.to);
    if (turn === this.#turn) this.#show({ region }, totalsPanel(region, tracks.length, totals));
  }

  /** Goes to the match after the chosen event, or else to the first in view. */
  async findNext(isBack = false) {
    const turn = ++this.#turn;
    const { source, view, marks } = this.stage;
    if (!marks.search) return;
    const { start = view.from, index = -1 } = marks.chosen?.event ?? {};
    const match = await source.find(marks.search, start, index, isBack);
    if (turn !== this.#turn) return;
    if (match.matches) await this.choose(match.event, "zoom");
    this.matches.value = match.matches
      ? `${count(match.before + 1)} of ${count(match.matches)}`
      : "no match";
  }

  /** @param {string} step Empty hides the path. @param {boolean} moves */
  async showPath(step, moves) {
    const { stage } = this;
    this.pathStep = step;
    const critical = step ? await stage.source.criticalPaths(step) : undefined;
    if (step !== this.pathStep) return;
    this.#show({ critical });
    const runs = critical?.paths[0]?.runs ?? [];
    if (moves && runs.length) stage.view.frame(runs[0][1], runs[runs.length - 1][2], 0.03);
  }

  frame() {
    const {
      view,
      marks: { chosen, region },
    } = this.stage;
    if (chosen)
      view.frame(chosen.event.start, chosen.event.start + (chosen.event.duration_ns ?? 0), 0.5);
    else if (region) view.frame(region.from, region.to);
    else view.showWhole();
  }
}
