// Keeps a picture that covers the view. It asks for a little more than shows, one request at a time.

const SPARE_TIME = 0.25;
const SPARE_HEIGHT = 150;

/** @param {number[]} all @param {number[]} some */
const includes = (all, some) => new Set(all).isSupersetOf(new Set(some));

/** @param {Wish} held @param {Wish} needed */
const covers = (held, needed) =>
  held.grain === needed.grain &&
  held.from <= needed.from &&
  held.to >= needed.to &&
  includes(held.rows, needed.rows) &&
  includes(held.counters, needed.counters);

/**
 * @param {import("./view.js").View} view
 * @param {import("./bands.js").Bands} bands
 * @param {Stretch} heights
 * @param {number} spare 0 for just what shows, and 1 for some more.
 * @returns {Wish}
 */
function wishFor(view, bands, heights, spare) {
  const [top, bottom] = [heights[0] - spare * SPARE_HEIGHT, heights[1] + spare * SPARE_HEIGHT];
  return {
    rows: Array.from(bands.rowsBetween(top, bottom), ({ row }) => row),
    counters: bands.between(top, bottom).flatMap(({ counter }) => counter ?? []),
    from: view.from - spare * SPARE_TIME * view.span,
    to: view.to + spare * SPARE_TIME * view.span,
    // Powers of two let small zooms reuse a picture.
    grain: 2 ** Math.max(Math.ceil(Math.log2(view.span / view.width)), 0),
  };
}

export class Feed {
  /** @type {Picture} */
  picture = { rows: new Map(), points: new Map() };
  /** @type {Wish | undefined} */
  #held;
  #isAsking = false;

  /** @param {TimelineSource} source @param {() => void} onPicture @param {(error: unknown) => void} onError */
  constructor(source, onPicture, onError) {
    this.source = source;
    this.onPicture = onPicture;
    this.onError = onError;
  }

  /**
   * True if the picture is the right one. Otherwise that is on its way.
   * @param {import("./view.js").View} view
   * @param {import("./bands.js").Bands} bands
   * @param {Stretch} heights
   */
  ensure(view, bands, heights) {
    if (this.#held && covers(this.#held, wishFor(view, bands, heights, 0))) return true;
    if (!this.#isAsking) this.fetch(view, bands, heights).then(this.onPicture, this.onError);
    return false;
  }

  /**
   * @param {import("./view.js").View} view
   * @param {import("./bands.js").Bands} bands
   * @param {Stretch} heights
   */
  async fetch(view, bands, heights) {
    const wish = wishFor(view, bands, heights, 1);
    this.#isAsking = true;
    try {
      this.picture = await this.source.picture(wish);
      this.#held = wish;
    } finally {
      this.#isAsking = false;
    }
  }
}
