// Draws one row of events, at a cost that depends on its pixels and not on its events.

import { count } from "../format.js";
import { channelsOf, colourOf, INK } from "../palette.js";
import { firstAfter } from "../sorted.js";
import { ROW_HEIGHT } from "./bands.js";
import { Strip } from "./strip.js";

const HEIGHT = ROW_HEIGHT - 1;
const LETTER_WIDTH = 6.4;
const NARROWEST_TITLE = 26;
const WIDEST_LINE = 3;
const TORN_WIDTH = 7;
const DIMMED = 0.25;
const LONGEST_LABEL = 400; // The server clips longer ones.

/** @type {WeakMap<Label, {colour: string, channels: number[], lowered: string}>} */
const looks = new WeakMap();

/** @param {Label} label */
function lookOf(label) {
  let look = looks.get(label);
  if (!look) {
    const { kind, name } = label;
    look = {
      colour: colourOf(kind, name),
      channels: channelsOf(kind, name),
      lowered: name.toLowerCase(),
    };
    looks.set(label, look);
  }
  return look;
}

/** A label does not tell its module, so that search dims nothing. @param {Search} search @returns {(name: string, lowered: string) => boolean} */
function testOf({ text, how }) {
  const [part, start] = [text.toLowerCase(), text.slice(0, LONGEST_LABEL)];
  if (how === "name") return (name) => name.slice(0, LONGEST_LABEL) === start;
  return (_, lowered) => how === "module" || lowered.includes(part);
}

/** Stripes and a torn end. @param {CanvasRenderingContext2D} pen @param {number} left @param {number} right @param {number} top */
function paintUnfinished(pen, left, right, top) {
  const tooth = Math.min(TORN_WIDTH, (right - left) / 2);
  pen.save();
  pen.beginPath();
  pen.moveTo(left, top);
  for (let n = 0; n <= 4; n++) pen.lineTo(right - (n % 2) * tooth, top + (n * HEIGHT) / 4);
  pen.lineTo(left, top + HEIGHT);
  pen.fill();
  pen.clip();
  pen.beginPath();
  for (let x = right; x > left - HEIGHT; x -= 9) {
    pen.moveTo(x, top + HEIGHT);
    pen.lineTo(x + HEIGHT, top);
  }
  pen.strokeStyle = "#fff9";
  pen.lineWidth = 3;
  pen.stroke();
  pen.restore();
}

/** @param {CanvasRenderingContext2D} pen @param {number} x @param {number} top */
function paintInstant(pen, x, top) {
  pen.beginPath();
  pen.moveTo(x, top + 1);
  pen.lineTo(x + 4, top + HEIGHT - 4);
  pen.lineTo(x - 4, top + HEIGHT - 4);
  pen.fill();
}

/** In a crowd, an instant is a line like any short event.
 * @param {import("./view.js").View} view @param {Slice[]} slices @param {number} place */
function isLoneInstant(view, slices, place) {
  const { start, end, count: events } = slices[place];
  if (start !== end || events !== 1) return false;
  const before = slices[place - 1]?.end ?? -Infinity;
  const after = slices[place + 1]?.start ?? Infinity;
  return (Math.min(start - before, after - end) * view.width) / view.span >= TORN_WIDTH;
}

/** @param {Slice} slice @param {number} room */
function titleOf({ label, count: events, isUnfinished }, room) {
  const letters = Math.floor(room / LETTER_WIDTH);
  const name = label.name.slice(0, letters + 8).replace(/^void /, "");
  const title =
    events > 1 ? `${count(events)} merged` : name + (isUnfinished ? " (unfinished)" : "");
  return title.length > letters ? `${title.slice(0, letters - 1)}…` : title;
}

/**
 * @param {CanvasRenderingContext2D} pen
 * @param {import("./paint.js").Scene} scene Slices that its search does not match are dimmed.
 * @param {Slice[]} slices
 * @param {number} top
 */
export function paintRow(pen, { view, marks, colours }, slices, top) {
  const isWanted = testOf(marks.search);
  const strip = new Strip(view.width);
  let place = firstAfter(slices, (slice) => slice.end < view.from);
  while (place < slices.length && slices[place].start <= view.to) {
    const slice = slices[place];
    const { colour, channels, lowered } = lookOf(slice.label);
    const left = Math.round(Math.max(view.x(slice.start), -TORN_WIDTH));
    const end = Math.round(Math.min(view.x(slice.end), view.width + 2 * TORN_WIDTH));
    const right = Math.max(end, left + 1);
    const width = right - left;
    const isDimmed = !isWanted(slice.label.name, lowered);
    const sparse = slice.idle && slice.idle / (slice.end - slice.start);
    const alpha = isDimmed ? DIMMED : 1 - 0.4 * sparse;
    const isInstant = isLoneInstant(view, slices, place);
    if (width <= WIDEST_LINE && !isInstant) {
      strip.fill(left, right, channels, alpha);
    } else {
      pen.globalAlpha = alpha;
      pen.fillStyle = colour;
      if (isInstant) paintInstant(pen, left, top);
      else if (slice.isUnfinished) paintUnfinished(pen, left, right, top);
      else pen.fillRect(left, top, width - 1, HEIGHT);
    }

    const textLeft = Math.max(left, 0) + 3;
    const textRight = Math.min(right, view.width) - 4;
    if (textRight - textLeft >= NARROWEST_TITLE) {
      pen.globalAlpha = 1;
      pen.fillStyle = isDimmed ? colours.muted : INK;
      const room = textRight - textLeft;
      pen.fillText(titleOf(slice, room), textLeft, top + HEIGHT - 4.5, room);
    }
    const painted = view.time(right);
    // What ends in a painted pixel is skipped, unless it may be a match behind a dimmed slice.
    if (slices[++place]?.end < painted && !isDimmed) {
      place = firstAfter(slices, (next) => next.end < painted, place);
    }
  }
  pen.globalAlpha = 1;
  strip.paint(pen, top, HEIGHT);
}
