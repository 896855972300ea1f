// The wheel, dragging, and W, A, S and D.

import { hideTooltip, showTooltip } from "../tooltip.js";
import { describe } from "./hover.js";

const LEAST_DRAG = 4;
const PIXELS_OF_A_LINE = 32;
const WHEEL_PIXELS_TO_DOUBLE = 240;
const KEY_MS_TO_DOUBLE = 220;
const KEY_PIXELS_PER_MS = 1.1;
const MS_OF_A_TAP = 50;

/**
 * @typedef {import("./stage.js").Stage} Stage
 * @typedef {{x: number, y: number}} Point
 * @typedef {{onClick: (slice?: Slice) => void, onRegion: (region: Region) => void}} Listeners
 */

/** @param {Stage} stage @param {Point} one @param {Point} other @param {boolean} hasAllTracks */
function regionBetween({ view, bands }, one, other, hasAllTracks) {
  const [from, to] = [one.x, other.x].sort((a, b) => a - b).map((x) => Math.round(view.time(x)));
  if (hasAllTracks) return { from, to };
  const crossed = bands.between(Math.min(one.y, other.y), Math.max(one.y, other.y));
  const ids = crossed.flatMap(({ track }) => track?.id ?? []);
  return ids.length ? { from, to, first: ids[0], last: ids.at(-1) } : undefined;
}

/** @param {Stage} stage @param {HTMLCanvasElement} canvas @param {Listeners} listeners */
function watchDrags(stage, canvas, { onClick, onRegion }) {
  const isRuler = canvas === stage.ruler;
  /** @type {{down: PointerEvent, last: PointerEvent, start: Point, hasMoved: boolean} | undefined} */
  let drag;
  canvas.addEventListener("pointerdown", (down) => {
    if (down.button !== 0) return;
    canvas.setPointerCapture(down.pointerId);
    drag = { down, last: down, start: stage.pointOf(down), hasMoved: false };
    hideTooltip();
  });
  canvas.addEventListener("pointermove", (move) => {
    if (!drag) return showTooltip(move, isRuler ? [] : describe(stage, stage.pointOf(move)));
    const { down, last, start } = drag;
    drag.hasMoved ||=
      Math.hypot(move.clientX - down.clientX, move.clientY - down.clientY) > LEAST_DRAG;
    if (!drag.hasMoved) return;
    drag.last = move;
    if (isRuler || down.shiftKey) {
      stage.marks.region = regionBetween(stage, start, stage.pointOf(move), isRuler);
      stage.redraw();
    } else {
      stage.scroller.scrollTop += last.clientY - move.clientY;
      stage.view.pan(last.clientX - move.clientX);
    }
  });
  canvas.addEventListener("pointerup", () => {
    if (!drag) return;
    const { region } = stage.marks;
    if (!drag.hasMoved) onClick(isRuler ? undefined : stage.sliceAt(drag.start));
    else if (region && (isRuler || drag.down.shiftKey)) onRegion(region);
    drag = undefined;
  });
  canvas.addEventListener("pointercancel", () => (drag = undefined));
  canvas.addEventListener("pointerleave", hideTooltip);
}

/** @param {Stage} stage @param {WheelEvent} wheel */
function turn(stage, wheel) {
  wheel.preventDefault();
  hideTooltip();
  const [across, down] = [wheel.deltaX, wheel.deltaY].map(
    (it) => it * (wheel.deltaMode ? PIXELS_OF_A_LINE : 1),
  );
  if (wheel.shiftKey || Math.abs(across) > Math.abs(down)) stage.view.pan(across || down);
  else stage.view.zoom(2 ** (down / WHEEL_PIXELS_TO_DOUBLE), stage.pointOf(wheel).x);
}

/** Whether a key is meant for the timeline. @param {Stage} stage @param {KeyboardEvent} key */
export const isCommand = (stage, key) =>
  stage.scroller.isConnected &&
  !(key.ctrlKey || key.metaKey || key.altKey) &&
  !(key.target instanceof HTMLInputElement || key.target instanceof HTMLSelectElement);

/** Keys go by their place, so that they form the same cross on any keyboard. @param {Stage} stage */
function watchKeys(stage) {
  const { view, canvas } = stage;
  /** @type {number | undefined} */
  let pointerX;
  canvas.addEventListener("pointermove", (move) => (pointerX = stage.pointOf(move).x));
  canvas.addEventListener("pointerleave", () => (pointerX = undefined));
  const zoom = (/** @type {number} */ ms) =>
    view.zoom(2 ** (ms / KEY_MS_TO_DOUBLE), pointerX ?? view.width / 2);
  /** @type {Record<string, (ms: number) => void>} */
  const moves = {
    KeyW: (ms) => zoom(-ms),
    KeyS: zoom,
    KeyA: (ms) => view.pan(-ms * KEY_PIXELS_PER_MS),
    KeyD: (ms) => view.pan(ms * KEY_PIXELS_PER_MS),
  };
  const held = new Set();
  addEventListener("keydown", (key) => {
    const move = moves[key.code];
    if (!move || held.has(key.code) || !isCommand(stage, key)) return;
    held.add(key.code);
    hideTooltip();
    move(MS_OF_A_TAP);
    let before = performance.now();
    requestAnimationFrame(function goOn() {
      if (!held.has(key.code)) return;
      const now = performance.now();
      move(Math.min(now - before, MS_OF_A_TAP));
      before = now;
      requestAnimationFrame(goOn);
    });
  });
  addEventListener("keyup", (key) => held.delete(key.code));
  addEventListener("blur", () => held.clear());
}

/** @param {Stage} stage @param {Listeners} listeners */
export function watchGestures(stage, listeners) {
  for (const canvas of [stage.ruler, stage.canvas]) {
    watchDrags(stage, canvas, listeners);
    canvas.addEventListener("wheel", (wheel) => turn(stage, wheel), { passive: false });
  }
  watchKeys(stage);
}
