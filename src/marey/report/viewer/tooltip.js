import { el, fill } from "./dom.js";

const GAP = 14;

const box = el("div", { class: "tooltip", role: "tooltip", hidden: "" });
document.body.append(box);

/** @param {MouseEvent} pointer @param {Child[]} content Empty hides it. */
export function showTooltip(pointer, content) {
  box.hidden = !content.length;
  if (box.hidden) return;
  fill(box, content);
  const { offsetWidth: width, offsetHeight: height } = box;
  const isLow = pointer.clientY + GAP + height > innerHeight;
  box.style.left = `${Math.max(Math.min(pointer.clientX + GAP, innerWidth - width - GAP), 0)}px`;
  box.style.top = `${Math.max(pointer.clientY + (isLow ? -GAP - height : GAP), 0)}px`;
}

export function hideTooltip() {
  box.hidden = true;
}

/**
 * @template {HTMLElement} Target
 * @param {Target} target
 * @param {(pointer: MouseEvent) => Child[]} describe
 */
export function withTooltip(target, describe) {
  target.addEventListener("mousemove", (pointer) => showTooltip(pointer, describe(pointer)));
  target.addEventListener("mouseleave", hideTooltip);
  return target;
}
