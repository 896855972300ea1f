// Reads the data that a report carries, each block when it is first needed.

import { excerptOf } from "./excerpt.js";
import { bytesOf } from "./unpack.js";

/** @type {Map<string, Promise<any>>} */
const blocks = new Map();

/** @param {string} name */
async function unpack(name) {
  const packed = bytesOf(document.getElementById(`data-${name}`)?.textContent ?? "");
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json().catch(() => {
    throw new Error("this report is damaged or cut short. Write it again with `marey report`.");
  });
}

/** @param {string} name */
function block(name) {
  const found = blocks.get(name) ?? unpack(name);
  blocks.set(name, found);
  return found;
}

/** @returns {Source} */
export function embeddedSource() {
  /** @type {ReturnType<typeof excerptOf> | undefined} */
  let excerpt;
  return {
    about: () => block("about"),
    section: block,
    timeline: async (choice) => (await (excerpt ??= excerptOf(block)))(choice),
  };
}
