/**
 * The first place from `low` at which `isBefore` fails, in a list sorted by it.
 * @template Item
 * @param {Item[]} items
 * @param {(item: Item) => boolean} isBefore
 */
export function firstAfter(items, isBefore, low = 0) {
  let high = items.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (isBefore(items[middle])) low = middle + 1;
    else high = middle;
  }
  return low;
}
