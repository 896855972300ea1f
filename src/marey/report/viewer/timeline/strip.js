// A row's narrow slices as one line of pixels. Without a GPU, thousands of rectangles are far slower.

const canvas = new OffscreenCanvas(1, 1);
const stripPen = /** @type {OffscreenCanvasRenderingContext2D} */ (
  canvas.getContext("2d", { willReadFrequently: true })
);

export class Strip {
  /** @type {ImageData | undefined} */
  #image;

  /** @param {number} width */
  constructor(width) {
    this.width = Math.ceil(width);
  }

  /** @param {number} left @param {number} right @param {number[]} channels @param {number} alpha */
  fill(left, right, channels, alpha) {
    const { data } = (this.#image ??= new ImageData(this.width, 1));
    for (let at = 4 * Math.max(left, 0); at < 4 * Math.min(right, this.width); at += 4) {
      // A dimmed neighbour in the same pixel must not hide a search's match.
      if (255 * alpha < data[at + 3] / 2) continue;
      data[at] = channels[0];
      data[at + 1] = channels[1];
      data[at + 2] = channels[2];
      data[at + 3] = 255 * alpha;
    }
  }

  /** @param {CanvasRenderingContext2D} pen @param {number} top @param {number} height */
  paint(pen, top, height) {
    if (!this.#image) return;
    if (canvas.width !== this.width) canvas.width = this.width;
    stripPen.putImageData(this.#image, 0, 0);
    pen.imageSmoothingEnabled = false;
    pen.drawImage(canvas, 0, top, this.width, height);
  }
}
