// Reads the packed forms that both sources use.

/** @param {string} base64 */
export function bytesOf(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let place = 0; place < text.length; place++) bytes[place] = text.charCodeAt(place);
  return bytes;
}

/** `_timeline.pyi` describes the format. */
function slicesOf(
  /** @type {number} */ index,
  /** @type {Uint8Array} */ bytes,
  /** @type {Label[]} */ labels,
  /** @type {number} */ start,
) {
  let place = 0;
  // Shifts would overflow at 32 bits.
  const next = () => {
    for (let [value, scale] = [0, 1]; ; scale *= 128) {
      const byte = bytes[place++];
      value += (byte & 127) * scale;
      if (!(byte & 128)) return value;
    }
  };
  /** @type {Slice[]} */
  const slices = [];
  while (place < bytes.length) {
    start += next();
    const end = start + next();
    const code = next();
    const count = next();
    const idle = count > 1 ? next() : 0;
    const isUnfinished = code % 2 === 1;
    slices.push({ index, start, end, label: labels[code >> 1], count, idle, isUnfinished });
    index += count;
  }
  return slices;
}

/**
 * @param {{rows: number[], counters: number[]}} numbers
 * @param {{slices: PackedSlices, points: Points[]}} packed
 * @returns {Picture}
 */
export function pictureOf(numbers, { slices, points }) {
  const labels = slices.labels.map(([name, category, kind]) => ({ name, category, kind }));
  return {
    rows: new Map(
      slices.rows.map(([first, text], place) => [
        numbers.rows[place],
        slicesOf(first, bytesOf(text), labels, slices.base),
      ]),
    ),
    points: new Map(points.map((each, place) => [numbers.counters[place], each])),
  };
}

/** @param {Record<string, unknown[]>} columns @param {number} place */
export const eventAt = (columns, place) =>
  /** @type {any} */ (
    Object.fromEntries(Object.entries(columns).map(([key, values]) => [key, values[place]]))
  );
