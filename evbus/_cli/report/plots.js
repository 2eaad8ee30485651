// Draws a chart as `view` says. Plotly keeps no state of its own, so no redraw can lose any.

const { runs, axes, charts, alerts } = JSON.parse(document.getElementById("data").textContent);
const view = {
  axis: "step", // a key of `axes`
  smooth: true,
  log: false,
  hidden: new Set(), // of runs, by their index
  zoom: null, // the range of x, which all charts share, so that what lines up happened together
  heights: new Map(), // by chart, the range of y that was dragged
};
const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

const isShown = (run) => !view.hidden.has(run) && (view.axis === "step" || view.axis in runs[run].axes);

function xOf(run, step) {
  if (view.axis === "step") return step;
  const { steps, amounts } = runs[run].axes[view.axis];
  return interpolate(steps, amounts, step);
}

function xRange() {
  const ends = runs.flatMap(({ steps }, run) => (isShown(run) ? steps.map((step) => xOf(run, step)) : []));
  return view.zoom ?? padded(extent(ends) ?? [0, 1], 0.015);
}

function where(run, first, last = first) {
  const steps = first === last ? `step ${inFull(first)}` : `steps ${inFull(first)} to ${inFull(last)}`;
  if (view.axis === "step") return steps;
  const { label, unit } = axes[view.axis];
  return `${steps} · ${label} ${amount(xOf(run, last), unit, 3)}`;
}

// A trace's `tell` gives the tooltip of one of its points: a value, where it is, and whose it is.
function lineTraces(line, unit, company) {
  const { run, mean } = line;
  const color = theme(`c${line.color}`);
  const whose = runs.length > 1 ? `${runs[run].name} · ${line.name}` : line.name;
  const common = { meta: run, hoverinfo: "none", mode: "lines" };
  const isAlone = (y, i) => y !== null && (line.y[i - 1] ?? null) === null && (line.y[i + 1] ?? null) === null;
  const sizes = line.y.map((y, i) => (isAlone(y, i) ? 6 : line.y.length <= 40 && company <= 8 ? 4 : 0));
  const points = {
    ...common, x: line.x.map((step) => xOf(run, step)), y: line.y, line: { color, width: 1.7 },
    ...(sizes.some(Boolean) && { mode: "lines+markers", marker: { color, size: sizes, opacity: 1, line: { width: 0 } } }),
    tell: (i) => [amount(line.y[i], unit), where(run, line.x[i]), whose], steps: line.x,
  };
  if (!(mean && view.smooth)) return [points];
  const smoothed = {
    ...common, x: mean.y.map((_, i) => xOf(run, (mean.first[i] + mean.last[i]) / 2)), y: mean.y, line: { color, width: 2 },
    tell: (i) => [amount(mean.y[i], unit), `mean of ${where(run, mean.first[i], mean.last[i])}`, whose], steps: mean.last,
  };
  // The noise of many runs would bury their means.
  if (runs.length > 1 && company > 4) return [smoothed];
  return [{ ...points, line: { color, width: 1 }, opacity: company > 2 ? 0.25 : 0.42 }, smoothed];
}

// A trace's values between two x, with those at which it crosses them.
function within({ x, y }, [low, high]) {
  const values = [];
  y.forEach((value, i) => {
    if (value === null) return;
    for (const edge of [low, high]) {
      if (i && y[i - 1] !== null && x[i - 1] < edge && edge < x[i])
        values.push(interpolate([x[i - 1], x[i]], [y[i - 1], value], edge));
    }
    if (low <= x[i] && x[i] <= high) values.push(value);
  });
  return values;
}

// A trace up to where its run began to diverge, and at least its first point.
function soundPart({ x, y, steps, meta }) {
  const until = runs[meta].sound_until ?? Infinity;
  return { x, y: y.filter((_, i) => !i || steps[i] <= until) };
}

function curves(chart, range) {
  const lines = chart.lines.filter((line) => isShown(line.run));
  const traces = lines.flatMap((line) => lineTraces(line, chart.unit, lines.length));
  // A run that diverged may leave the chart, as it would otherwise flatten all the others.
  const hasSound = lines.some((line) => runs[line.run].sound_until === null);
  const values = traces.flatMap((trace) => within(hasSound ? soundPart(trace) : trace, range));
  const positive = view.log && values.every((value) => value >= 0) && extent(values.filter((value) => value > 0));
  const dragged = view.heights.get(chart);
  let yaxis;
  if (positive) {
    const ends = dragged?.[1] > positive[0] ? [dragged[0] > 0 ? dragged[0] : positive[0], dragged[1]] : positive;
    const powers = padded(ends.map(Math.log10), ends === positive ? 0.05 : 0);
    const ticks = logTicks(powers.map((power) => 10 ** Math.min(Math.max(power, -300), 300)), chart.unit, 5);
    yaxis = { type: "log", range: powers, ...ticked(ticks) };
  } else {
    const [low, high] = extent(values) ?? [0, 1];
    const fitted = padded([chart.from_zero && !view.zoom ? Math.min(low, 0) : low, high], 0.05);
    yaxis = { type: "linear", range: dragged ?? fitted, ...ticked(evenTicks(dragged ?? fitted, chart.unit, 6)) };
  }
  const broken = lines.flatMap(({ run, name, color, nonfinite }) => nonfinite.slice(0, runs.length > 1 ? 1 : undefined).map(([step, value]) => ({
    run, step, color: theme(runs.length > 1 ? `c${color}` : "bad"),
    told: [value, where(run, step), runs.length > 1 ? `${runs[run].name} · ${name}` : name],
  })));
  return { traces, yaxis, broken };
}

// `members` are the rows to draw, from the top.
function heatMap({ names, unit, heat }, range, members, width, height) {
  const { first, last, labels } = heat;
  const between = first.slice(1).map((step, i) => (last[i] + step) / 2);
  const x = [first[0] - 0.5, ...between, last.at(-1) + 0.5].map((step) => xOf(0, step));
  // A family that was logged only once would be narrower than a pixel.
  const lack = Math.max((range[1] - range[0]) / 40 - (x.at(-1) - x[0]), 0) / 2;
  x[0] -= lack;
  x[x.length - 1] += lack;
  const cells = members.map((member) => heat.cells[member]);
  const values = cells.flatMap((row) => row.filter((cell, i) => cell !== null && x[i + 1] >= range[0] && x[i] <= range[1]));
  const ends = extent(values) ?? [0, 1];
  const positive = ends[0] >= 0 && extent(values.filter((value) => value > 0));
  const isLog = positive && (view.log || positive[1] > 100 * positive[0]);
  // On a log scale, zero has a place of its own, well below the smallest other value.
  const [low, high] = isLog ? padded(positive.map(Math.log10), 0) : [];
  const shade = (value) => (!isLog || value === null ? value : value > 0 ? Math.log10(value) : low - (high - low) / 3);
  const [zmin, zmax] = padded(ends.map(shade), 0);
  const ticks = isLog ? logTicks([10 ** low, 10 ** high], unit, 5) : evenTicks([zmin, zmax], unit, 5);
  if (isLog && ends[0] === 0) ticks.unshift([0, "0"]);
  const grid = { type: "heatmap", x, y: [...members.keys(), members.length].map((row) => row - 0.5), hoverinfo: "none", hoverongaps: false };
  const teller = (say) => ([row, i]) => [say(members[row], i), where(0, first[i], last[i]), names[members[row]]];
  const traces = [{
    ...grid, z: cells.map((row) => row.map(shade)), zmin, zmax, colorscale: "Viridis",
    colorbar: { thickness: 10, outlinewidth: 0, xpad: 4, ypad: 0, ...ticked(ticks.map(([value, label]) => [shade(value), label])) },
    tell: teller((member, i) => (first[i] === last[i] ? "" : heat.are_means ? "mean " : "up to ") + amount(heat.cells[member][i], unit)),
  }];
  if (members.some((member) => heat.nonfinite[member].length)) {
    const isBroken = members.map((member) => new Set(heat.nonfinite[member]));
    traces.push({
      ...grid, z: isBroken.map((broken) => first.map((_, i) => (broken.has(i) ? 1 : null))), showscale: false,
      colorscale: [[0, theme("bad")], [1, theme("bad")]], tell: teller(() => "NaN or infinite"),
    });
  }
  // Plotly reads its labels as HTML. These are the only ones that may hold any text.
  const literal = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
  const half = width > 500 ? 12 : 6;
  const brief = (text) => (text.length > 2 * half + 1 ? `${text.slice(0, half)}…${text.slice(-half)}` : text);
  const stride = Math.ceil((members.length * 14) / (height - 60));
  const named = members.map((member, row) => [row, literal(brief(labels[member]))]).filter(([row]) => row % stride === 0);
  return { traces, broken: [], yaxis: { range: [members.length - 0.5, -0.5], fixedrange: true, showgrid: false, ...ticked(named) } };
}

const ticked = (ticks) => ({ tickmode: "array", tickvals: ticks.map(([value]) => value), ticktext: ticks.map(([, label]) => label) });

// As many as there is room for. The first says what they count, if that takes a short word.
function xTicks(range, width) {
  const { label, unit, whole } = axes[view.axis];
  const word = label.match(/(?:^|\/)(\w{1,8})$/)?.[1];
  for (let most = 7; ; most--) {
    const ticks = evenTicks(range, unit, most, whole);
    if (ticks.length && word) ticks[0][1] = `${word} ${ticks[0][1]}`;
    const letters = ticks.length > 1 ? (ticks[0][1].length + ticks.at(-1)[1].length) / 2 : 0;
    if (!letters || most === 1 || ((ticks[1][0] - ticks[0][0]) / (range[1] - range[0])) * width > letters * 6.5 + 10) return ticks;
  }
}

// Marks have no value, so they sit on an axis of their own, in a strip above the curves.
function markTrace(marks, symbol, height) {
  return {
    x: marks.map(({ run, step }) => xOf(run, step)), y: marks.map(() => height), yaxis: "y2", mode: "markers",
    marker: { symbol, color: marks.map((mark) => mark.color), size: 9 }, cliponaxis: false, hoverinfo: "none",
    tell: (i) => marks[i].told,
  };
}

function draw(plot, members) {
  const chart = charts[plot.dataset.chart];
  const range = xRange();
  const { clientWidth: width, clientHeight: height } = plot;
  const { traces, yaxis, broken } = chart.heat ? heatMap(chart, range, members, width, height) : curves(chart, range);
  const raised = chart.alerts.map((index) => alerts[index]).map(({ kind, step, text }) =>
    ({ run: 0, step, color: theme("warn"), told: [kind, where(0, step), text] }));
  if (broken.length) traces.push(markTrace(broken, "x", 0.25));
  if (raised.length) traces.push(markTrace(raised, "triangle-down", 0.9));
  const strip = broken.length || raised.length ? 1 - 22 / (height - 40) : 1;
  const axis = { gridcolor: theme("grid"), zeroline: false, automargin: true, ticklabelstandoff: 4, tickangle: 0 };
  return Plotly.react(plot, traces, {
    width, height, margin: { l: 48, r: 12, t: 12, b: 28 }, showlegend: false, hovermode: "closest",
    paper_bgcolor: theme("card"), plot_bgcolor: theme("card"),
    font: { family: theme("sans"), size: 11, color: theme("soft") },
    xaxis: {
      ...axis, type: "linear", range: [...range], ...ticked(xTicks(range, width - (chart.heat ? (width > 500 ? 230 : 150) : 70))),
      showgrid: false, showline: true, linecolor: theme("rule"),
      showspikes: true, spikemode: "toaxis", spikethickness: 1, spikedash: "solid", spikecolor: theme("soft"), spikesnap: "hovered data",
    },
    yaxis: { ...axis, ...yaxis, range: [...yaxis.range], domain: [0, strip] },
    yaxis2: { domain: [Math.min(strip, 0.99), 1], range: [0, 1], visible: false, fixedrange: true },
    shapes: raised.map(({ step }) => ({
      type: "line", x0: xOf(0, step), x1: xOf(0, step), yref: "paper", y0: 0, y1: 1, layer: "below", opacity: 0.6,
      line: { color: theme("warn"), width: 1, dash: "dot" },
    })),
  }, { displayModeBar: false, showTips: false, typesetMath: false, doubleClick: false, showAxisDragHandles: false });
}
