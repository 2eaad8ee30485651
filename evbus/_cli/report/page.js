// What the reader does: each control changes `view`, and the charts near the window are redrawn.

const one = (selector, parent = document) => parent.querySelector(selector);
const all = (selector, parent = document) => [...parent.querySelectorAll(selector)];
const plots = all(".plot");

// Drawing. Only charts near the window are drawn, one to a task, so that scrolling never waits.

const near = new Set();
const current = new Map(); // the plots that show the present view, with their width then
const isDue = (plot) => plot.clientWidth && current.get(plot) !== plot.clientWidth;
let timer;

function update(plot) {
  const isNew = !plot.data;
  current.set(plot, plot.clientWidth);
  draw(plot, all("tbody tr:not([hidden])", plot.closest(".chart")).map((row) => Number(row.dataset.member)));
  if (isNew) listen(plot);
}

function drawNext() {
  clearTimeout(timer);
  const plot = [...near].find(isDue);
  document.body.ariaBusy = Boolean(plot);
  if (!plot) return;
  timer = setTimeout(drawNext);
  update(plot);
}

function redraw() {
  current.clear();
  document.body.ariaBusy = true;
  timer = setTimeout(drawNext); // not at once, as Plotly may be in the middle of an event
}

const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) near[isIntersecting ? "add" : "delete"](target);
  drawNext();
}, { rootMargin: "300px" });
plots.forEach((plot) => watcher.observe(plot));
new ResizeObserver(() => setTimeout(drawNext)).observe(document.body);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
addEventListener("beforeprint", () => plots.filter(isDue).forEach(update));

// Tooltips and zooming

const tip = one("#tip");

function showTip({ points: [point], event }) {
  point.data.tell(point.pointNumber).forEach((text, place) => (tip.children[place].textContent = text));
  tip.hidden = false;
  const { clientWidth, clientHeight } = document.documentElement;
  const beside = (at, size, room) => `${Math.max(at + 14 + size < room ? at + 14 : at - 14 - size, 4)}px`;
  tip.style.left = beside(event.clientX, tip.offsetWidth, clientWidth);
  tip.style.top = beside(event.clientY, tip.offsetHeight, clientHeight);
}

function zoomTo(range) {
  const { whole } = axes[view.axis];
  view.zoom = range && (whole ? [Math.floor(range[0]), Math.ceil(range[1])] : padded(range, 0));
  view.heights.clear();
  one("#reset").disabled = !range;
  redraw();
}

function listen(plot) {
  plot.on("plotly_hover", showTip);
  plot.on("plotly_unhover", () => (tip.hidden = true));
  plot.on("plotly_doubleclick", () => zoomTo(null));
  plot.on("plotly_relayout", (change) => {
    const [x, y] = ["x", "y"].map((axis) => [0, 1].map((end) => change[`${axis}axis.range[${end}]`]));
    if (x[0] !== undefined) zoomTo(x);
    if (y[0] === undefined) return;
    view.heights.set(charts[plot.dataset.chart], plot.layout.yaxis.type === "log" ? y.map((power) => 10 ** power) : y);
    one("#reset").disabled = false;
    redraw();
  });

  // Plotly would take every touch as a zoom. Kept from it, a swipe up or down scrolls, which
  // cancels the pointer, and a tap becomes the mouse events that show a tooltip.
  plot.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
  let start;
  plot.addEventListener("pointerdown", (event) => (start = event.clientX));
  plot.addEventListener("pointerup", ({ pointerType, clientX }) => {
    if (pointerType !== "touch" || Math.abs(clientX - start) < 30) return;
    const { left, right } = one(".draglayer .xy .nsewdrag", plot).getBoundingClientRect();
    zoomTo(extent([start, clientX].map((x) => interpolate([left, right], xRange(), x))));
  });
}
addEventListener("scroll", () => (tip.hidden = true), { passive: true });

// The filter. Like `evbus show --names`, it takes part of a name, or all of it with * and ?.

function matcher(pattern) {
  const source = pattern.replace(/[.+^${}()|\\]/g, "\\$&").replace(/\*+/g, ".*").replace(/\?/g, ".").replace(/\[!/g, "[^");
  let whole = null;
  try {
    whole = new RegExp(`^${source}$`, "s");
  } catch {} // such as a bracket that is still open
  return (text) => text.toLowerCase().includes(pattern) || whole?.test(text.toLowerCase());
}

function filter(typed) {
  const wanted = typed.trim().toLowerCase();
  const asTyped = matcher(wanted);
  const isOnePattern = charts.some(({ title, names }) => asTyped(title) || names.some(asTyped));
  const matchers = isOnePattern ? [asTyped] : wanted.split(/\s+/).map(matcher);
  const matches = (text) => matchers.some((match) => match(text));
  for (const plot of plots) {
    const { title, names } = charts[plot.dataset.chart];
    const card = plot.closest(".chart");
    const isNamed = names.some(matches);
    card.hidden = !isNamed && !matches(title);
    for (const row of all("tbody tr", card)) row.hidden = isNamed && !matches(names[row.dataset.member]);
  }
  for (const grid of all(".charts")) grid.closest("section").hidden = !one(".chart:not([hidden])", grid);
  one("#unmatched").hidden = Boolean(one(".chart:not([hidden])"));
  one("#unmatched q").textContent = typed.trim();
}

// The controls. They are the truth, since a browser fills them in again after Back.

const boxes = all("input[data-run]");

function readControls() {
  view.hidden = new Set(boxes.filter((box) => !box.checked).map((box) => Number(box.dataset.run)));
  if (boxes.length) {
    const isMixed = view.hidden.size > 0 && view.hidden.size < boxes.length;
    Object.assign(one("#every"), { checked: !view.hidden.size, indeterminate: isMixed });
  }
  if (!plots.length) return;
  const axis = one("#axis").value;
  if (axis !== view.axis) zoomTo(null);
  Object.assign(view, { axis, smooth: one("#smooth").checked, log: one("#log").checked });
  const lacking = boxes.filter((box) => box.checked && !isShown(Number(box.dataset.run)) && runs[box.dataset.run].steps.length);
  one("#lacking").hidden = !lacking.length;
  one("#lacking span").textContent = lacking.map((box) => runs[box.dataset.run].name).join(", ");
  filter(one("#filter").value);
  redraw();
}
one("#every")?.addEventListener("input", ({ target }) => boxes.forEach((box) => (box.checked = target.checked)));
one("#reset")?.addEventListener("click", () => zoomTo(null));
addEventListener("input", readControls);
addEventListener("pageshow", () => setTimeout(readControls));
readControls();

// Tables. A cell sorts by its `data-sort` number, else by its text. Those with neither come last.

const collator = new Intl.Collator("en", { numeric: true });

function sortBy(head) {
  const table = head.closest("table");
  const sign = head.ariaSort === "ascending" || (!head.ariaSort && head.dataset.first === "max") ? -1 : 1;
  for (const other of all("thead th", table)) other.ariaSort = null;
  head.ariaSort = sign > 0 ? "ascending" : "descending";
  const keyed = [...table.tBodies[0].rows].map((row) => {
    const { dataset: { sort }, textContent } = row.cells[head.cellIndex];
    const key = sort === undefined ? textContent : parseFloat(sort);
    return { row, key, kind: Number.isFinite(key) ? 0 : key ? 1 : 2 };
  });
  keyed.sort((a, b) => a.kind - b.kind || (a.kind === 2 ? 0 : sign * (a.kind ? collator.compare(a.key, b.key) : a.key - b.key)));
  table.tBodies[0].append(...keyed.map(({ row }) => row));
  if (table.closest(".chart")) redraw(); // a heat map has its table's order
}
for (const button of all("thead button")) button.addEventListener("click", () => sortBy(button.closest("th")));

// Pointing at a run's row picks out its curves.
function pickOut(run) {
  for (const trace of all(".plot .scatterlayer .trace"))
    trace.classList.toggle("faint", run !== null && isShown(run) && trace.__data__[0].trace.meta !== run);
}
for (const box of boxes) {
  const row = box.closest("tr");
  row.addEventListener("pointerenter", ({ pointerType }) => pointerType === "mouse" && pickOut(Number(box.dataset.run)));
  row.addEventListener("pointerleave", () => pickOut(null));
  box.addEventListener("input", () => pickOut(null));
}
