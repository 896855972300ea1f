// What the timeline says about itself: what it lacks, and how it was cut down.

import { link } from "../address.js";
import { button, el, sentence } from "../dom.js";
import { bytes, duration, words } from "../format.js";

/** @param {Layout} layout @param {About} about @param {import("./view.js").View} view @returns {Child[]} */
export function noticesOf({ left_out = [], exact, health, notes }, about, view) {
  const budget = bytes(about.budget_bytes ?? 0);
  return [
    left_out.length > 0 &&
      el(
        "p",
        {},
        sentence(
          `Cut down to keep this report under ${budget}. ${left_out.join(" ")} \`marey view\` shows all. `,
        ),
        exact &&
          button(`Go to the ${duration(exact[1] - exact[0])} with every event`, "", () =>
            view.show(...exact),
          ),
      ),
    health.length > 0 &&
      el("p", {}, link({ page: "overview" }, "Health"), ` notes: ${health.map(words).join(", ")}.`),
    ...notes.map((each) => el("p", {}, sentence(each))),
  ];
}
