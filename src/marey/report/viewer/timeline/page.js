// The timeline's page: its tools, and its changes of source.

import { address, remember } from "../address.js";
import {
  button,
  chooser,
  el,
  fill,
  isolated,
  lack,
  messageOf,
  searchBox,
  sentence,
} from "../dom.js";
import { counted } from "../format.js";
import { StaleError } from "../sources/server.js";
import { restore, save } from "./bookmark.js";
import { isCommand, watchGestures } from "./gestures.js";
import { noticesOf } from "./notices.js";
import { openInPerfetto } from "./perfetto.js";
import { Selector } from "./selection.js";
import { Stage } from "./stage.js";

const FOLLOW_MS = 1000;

class TimelinePage {
  #notices = el("div", { class: "notices" });
  #problem = el("p", { class: "problem", role: "alert" });
  #extras = el("span", { class: "extras" });
  #corner = el("span", { class: "corner" });
  #search = searchBox("Search names", (text) => this.#onSearch(text));
  #path = button("Critical path", "Of the median step", () => this.#togglePath());
  #follow = button("Follow", "Show new events as they are recorded", () =>
    this.#setFollowing(!this.#isFollowing),
  );
  #isFollowing = true;
  // While the address is being applied, what shows is not yet worth saving.
  #isOpening = true;
  #pending = 0;
  /** Where the page's tab leads back to. @type {Fields} */
  lastAddress = { page: "timeline" };

  /** @param {Source} source @param {About} about @param {TimelineSource} first */
  constructor(source, about, first) {
    this.source = source;
    this.about = about;
    const run = (/** @type {Promise<unknown>} */ work) => void this.#run(work);
    const stage = (this.stage = new Stage(
      first,
      () => this.#onDrawn(),
      (error) => this.#fail(error),
    ));
    const selector = (this.selector = new Selector(stage, run));
    watchGestures(stage, {
      onClick: (slice) => run(selector.click(slice)),
      onRegion: (region) => run(selector.total(region)),
    });
    addEventListener("keydown", (key) => this.#onKey(key));
    const tools = el(
      "div",
      { class: "tools" },
      this.#search,
      button("‹", "Previous match (Shift+Enter)", () => run(selector.findNext(true))),
      button("›", "Next match (Enter)", () => run(selector.findNext())),
      selector.matches,
      this.#extras,
      this.#path,
      button("Show all", "Zoom out fully", () => stage.view.showWhole()),
    );
    const top = el("div", { class: "top" }, this.#corner, stage.ruler);
    this.element = el(
      "div",
      { class: "timeline" },
      tools,
      this.#notices,
      this.#problem,
      top,
      stage.scroller,
      selector.panel,
    );
    this.element.addEventListener("shown", () => this.#open());
    this.#describe();
    this.#keepFollowing();
  }

  async #open() {
    this.#isOpening = true;
    await this.#run(restore(this.selector));
    this.#search.value = this.stage.marks.search;
    this.#isOpening = false;
    this.stage.redraw();
  }

  /** @param {Promise<unknown>} work */
  async #run(work) {
    fill(this.#problem, []);
    this.element.ariaBusy = String(++this.#pending > 0);
    await work.catch((error) => this.#fail(error));
    this.element.ariaBusy = String(--this.#pending > 0);
  }

  /** @param {unknown} error */
  #fail(error) {
    if (error instanceof StaleError) this.#run(this.#load({}));
    else fill(this.#problem, [sentence(messageOf(error))]);
  }

  /** @param {Parameters<Source["timeline"]>[0]} choice */
  async #load(choice) {
    await this.change(
      await this.source.timeline({ group: `${this.stage.source.layout.group}`, ...choice }),
    );
  }

  /**
   * A view of the end stays at the end.
   * @param {TimelineSource} timeline
   * @param {() => boolean} isWanted The reader may have done something since it was asked for.
   */
  async change(timeline, isWanted = () => true) {
    const { stage, selector } = this;
    const {
      view,
      source: { layout: old },
    } = stage;
    if (timeline.layout.version === old.version) {
      // The events are the same, but more may be known about them.
      const hasNews = `${timeline.layout.notes}` !== `${old.notes}`;
      Object.assign(old, timeline.layout);
      if (hasNews) this.#describe();
      return;
    }
    const feed = await stage.prepare(timeline);
    if (!isWanted()) return;
    stage.change(feed);
    const [first, last] = old.extent;
    if (timeline.layout.group !== old.group || (view.from <= first && view.to >= last))
      view.showWhole();
    else if (view.to >= last) view.show(view.bounds[1] - view.span, view.bounds[1]);
    selector.clear();
    await selector.showPath("", false);
    this.#describe();
  }

  /** What the reader has picked out would not outlast a new reading, so that pauses it. */
  async #keepFollowing() {
    const { stage } = this;
    while (stage.source.layout.version !== undefined) {
      await new Promise((resolve) => setTimeout(resolve, FOLLOW_MS));
      const { source } = stage;
      const isWanted = () =>
        this.#isFollowing &&
        !(this.#hasPicked || this.#pending || document.hidden) &&
        this.element.isConnected &&
        stage.source === source;
      if (!isWanted() || !source.layout.is_live) continue;
      try {
        const group = `${source.layout.group}`;
        await this.change(await this.source.timeline({ group, follow: "1" }), isWanted);
      } catch (error) {
        if (error instanceof StaleError) continue;
        this.#setFollowing(false);
        this.#fail(error);
      }
    }
  }

  /** @param {boolean} isFollowing */
  #setFollowing(isFollowing) {
    this.#isFollowing = isFollowing;
    if (isFollowing) {
      this.selector.clear();
      this.#run(this.selector.showPath("", false));
    }
    this.stage.redraw();
  }

  #describe() {
    const {
      view,
      source: { layout, forPerfetto },
    } = this.stage;
    const { groups = [], group = 0 } = layout;
    const choose = (/** @type {number} */ number) => this.#run(this.#load({ group: `${number}` }));
    const perfetto =
      forPerfetto &&
      (() => this.#run(openInPerfetto(() => forPerfetto(view.from, view.to), this.about.title)));
    fill(this.#extras, [
      groups.length > 1 && chooser("Ranks on show", groups, group, choose),
      layout.is_live && this.#follow,
      perfetto &&
        button("Open in Perfetto", "The visible range. Its page comes from the internet", perfetto),
    ]);
    if (!layout.left_out) this.#path.title = "Of the chosen event's step, or of the median step";
    const isEmpty = !layout.events && !layout.counters.length;
    fill(this.#notices, [
      ...noticesOf(layout, this.about, view),
      isEmpty && lack("the trace has no events."),
    ]);
  }

  get #hasPicked() {
    const { chosen, region, critical, place } = this.stage.marks;
    return !!(chosen || region || critical) || place !== undefined;
  }

  #onDrawn() {
    const { bands, heights } = this.stage;
    const [top] = bands.between(heights[0], heights[0]);
    // Once a process's heading has scrolled away, nothing else says whose tracks these are.
    const process = top && top.top > 0 && bands.layout.processes[top.process];
    fill(this.#corner, [process ? isolated(process.title) : counted(bands.layout.events, "event")]);
    this.#isFollowing &&= !this.#hasPicked;
    this.#follow.ariaPressed = String(this.#isFollowing);
    this.#path.ariaPressed = String(!!this.stage.marks.critical);
    if (this.#isOpening) return;
    save(this.selector);
    this.lastAddress = address();
  }

  #togglePath() {
    const { chosen } = this.stage.marks;
    const launch = chosen?.links.find(({ role }) => role === "launch");
    const step = chosen?.event.step ?? launch?.event.step ?? "median";
    this.#run(this.selector.showPath(this.selector.pathStep ? "" : `${step}`, true));
  }

  /** @param {string} text */
  #onSearch(text) {
    this.stage.marks.search = text;
    this.selector.clear();
  }

  /** @param {KeyboardEvent} key */
  #onKey(key) {
    const isSearching = key.target === this.#search;
    if (isSearching && key.key === "Enter") this.#run(this.selector.findNext(key.shiftKey));
    if (isSearching && key.key === "Escape") this.stage.scroller.focus();
    if (!isCommand(this.stage, key)) return;
    if (key.key === "f") this.selector.frame();
    if (key.key === "Escape") this.selector.clear();
    if (key.key === "/") {
      key.preventDefault();
      this.#search.select();
    }
  }
}

/** @type {TimelinePage | undefined} */
let page;

/** @param {Source} source @param {About} about */
export async function timelinePage(source, about) {
  if (page && Object.keys(address()).length <= 1) remember(page.lastAddress);
  const [rank, group] = [address().rank, address().group].map((it) => it?.match(/^\d{1,9}$/)?.[0]);
  const timeline = await source.timeline({ rank, group: group ?? "0", follow: "1" });
  page ??= new TimelinePage(source, about, timeline);
  await page.change(timeline);
  return [page.element];
}
