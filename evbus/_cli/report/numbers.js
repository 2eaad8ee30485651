// Numbers with their units, and where an axis has its ticks. Plotly's own ticks know no minutes,
// no GiB and no whole steps, and on a log axis they lose the unit.

const UNITS = {
  "": [["", 1]],
  s: [[" ns", 1e-9], [" us", 1e-6], [" ms", 1e-3], [" s", 1], [" min", 60], [" h", 3600], [" d", 86400]],
  B: [[" B", 1], [" KiB", 2 ** 10], [" MiB", 2 ** 20], [" GiB", 2 ** 30], [" TiB", 2 ** 40]],
};
const unitOf = (value, unit) =>
  UNITS[unit].findLast(([, size]) => size <= (Math.abs(value) || 1) * (1 + 1e-9)) ?? UNITS[unit][0];

const inFull = new Intl.NumberFormat("en", { maximumSignificantDigits: 21 }).format;
const inShort = new Intl.NumberFormat("en", { maximumSignificantDigits: 6, notation: "compact" }).format;

function number(value, digits) {
  const size = Math.abs(value);
  if (size >= 10 ** digits && size < 1e15) return inFull(Math.round(value));
  const rounded = Number(value.toPrecision(digits)) || 0;
  return size && (size < 0.99e-4 || size >= 1e15) ? rounded.toExponential() : inFull(rounded);
}

function amount(value, unit, digits = unit ? 4 : 5) {
  const [name, size] = unitOf(value, unit);
  return number(value / size, digits) + name;
}

const isLarge = (value) => Math.abs(value) >= 1e5 && Math.abs(value) < 1e15;

// Up to `most` round values, as [value, label], all in one unit.
function evenTicks([low, high], unit, most, isWhole = false) {
  const largest = Math.max(-low, high);
  const [name, size] = unitOf(largest / 2, unit);
  const least = Math.max((high - low) / size / most, isWhole ? 1 : 1e-320);
  const power = 10 ** Math.floor(Math.log10(least));
  const stride = power * [1, 2, 5, 10].find((times) => times * power >= least);
  const isShort = isLarge(largest / size) && stride > largest / size / 1000;
  const first = Math.ceil(low / size / stride);
  return Array.from({ length: most + 1 }, (_, place) => (first + place) * stride || 0)
    .filter((value) => value * size <= high)
    .map((value) => [value * size, (isShort ? inShort(value) : number(value, 12)) + name]);
}

function logTicks([low, high], unit, most) {
  const round = (multiples) => UNITS[unit].flatMap(([, size]) => {
    const values = [];
    for (let power = Math.floor(Math.log10(low / size)); 10 ** power * size <= high; power++)
      values.push(...multiples.map((times) => Number(`${times}e${power}`) * size));
    return values.filter((value) => low <= value && value <= high && unitOf(value, unit)[1] === size);
  });
  const fine = round([1, 2, 5]);
  if (fine.length < 3) return evenTicks([low, high], unit, most);
  const ticks = [];
  const room = (Math.log(high) - Math.log(low)) / (most + 3);
  for (const value of fine.length <= most + 2 ? fine : round([1])) {
    if (ticks.length && Math.log(value / ticks.at(-1)[0]) < room) continue;
    ticks.push([value, !unit && isLarge(value) ? inShort(value) : amount(value, unit)]);
  }
  return ticks;
}

// The lowest and the highest, or null if there are none.
function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    if (value < low) low = value;
    if (value > high) high = value;
  }
  return low <= high ? [low, high] : null;
}

// A range with some room at both ends. It is never empty, and its length never overflows.
function padded(range, share) {
  const [low, high] = range.map((end) => Math.min(Math.max(end, -1e300), 1e300));
  const size = Math.max(-low, high);
  const room = high - low > size * 1e-9 ? (high - low) * share : size * 0.1 || 1;
  return [low - room, high + room];
}

// The value at `x` on the straight lines through rising `xs` and their `ys`. It is level beyond them.
function interpolate(xs, ys, x) {
  let [low, high] = [0, xs.length - 1];
  if (x <= xs[low]) return ys[low];
  if (x >= xs[high]) return ys[high];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (xs[middle] <= x) low = middle;
    else high = middle;
  }
  return ys[low] + ((ys[high] - ys[low]) * (x - xs[low])) / (xs[high] - xs[low]);
}
