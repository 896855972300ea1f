// The states of a sampled thread, as every page names and colours them.

import { legend, swatch } from "./pages/chart.js";
import { colourOf, titleOfKind } from "./palette.js";

export const STATE_CATEGORY = "thread_state";
export const STATES = ["running", "gil", "core", "lock", "io", "sleep", "unknown"];

/** @param {string} state */
const kindOf = (state) => `state_${STATES.includes(state) ? state : "unknown"}`;

/** @param {string} state */
export const titleOfState = (state) => titleOfKind(kindOf(state));

/** @param {string} state */
export const colourOfState = (state) => colourOf(kindOf(state));

export const stateLegend = (states = STATES) =>
  legend(["A thread is:", ...states.map((it) => swatch(colourOfState(it), titleOfState(it)))]);
