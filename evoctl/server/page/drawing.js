// The curves and the genealogy as SVG. Whatever a run names is only ever set as text.

const RAMP = ["#440154", "#46327e", "#365c8d", "#277f8e", "#1fa187", "#4ac16d", "#a0da39", "#d8e219"];
const KINDS = ["#2f6db3", "#e8912d", "#2a9d74", "#9467bd", "#56b4e9", "#a6611a", "#d677b0", "#9aa53a"];
const GREY = "#79808a";

export function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

export function shown(value, digits = 5) {
  if (value === null) return "–";
  if (typeof value !== "number" || Number.isSafeInteger(value)) return String(value);
  const rounded = Number(value.toPrecision(digits));
  return Math.abs(rounded) < 1e-3 ? rounded.toExponential() : String(rounded);
}

/** Labels for an axis, with as few digits as tell its values apart and say where each one is. */
export function labelsOf(values) {
  const gap = Math.min(...values.slice(1).map((value, i) => Math.abs(1 - values[i] / value) || Infinity));
  const digits = Math.min(Math.max(3, 2 - Math.floor(Math.log10(gap))), 17);
  return values.map((value) => (Math.abs(value) >= 1e7 ? Number(value.toPrecision(digits)).toExponential() : shown(value, digits)));
}

/** The pixels that the widest of these labels takes, with a gap. */
export const widthOf = (labels) => 10 + 7 * Math.max(...labels.map((label) => label.length));

export function shape(tag, attributes = {}, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

export function scale(low, high, from, to, log = false) {
  const along = log ? Math.log : (value) => value;
  const span = along(high) - along(low);
  return (value) => from + (to - from) * (span ? (along(value) - along(low)) / span : 0.5);
}

export function ticks(low, high, most, whole = false) {
  const rough = Math.max((high - low) / Math.max(most, 1), whole ? 1 : 0);
  if (rough <= 1e-14 * Math.abs(high)) return [low];
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((multiple) => multiple * power >= rough);
  const first = Math.ceil(low / step);
  const steps = Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
  return steps.length || whole ? steps : [low, high];
}

function generationLabels(first, last, x, y, width) {
  return ticks(first, last, width / 70, true).map((number) =>
    shape("text", { x: x(number), y, "text-anchor": "middle" }, number),
  );
}

/** A dotted line at each generation after which the run was forked or changed. */
function turns(marks, first, last, x, height) {
  const shownHere = marks.filter((generation) => first <= generation && generation <= last);
  return shownHere.map((generation) =>
    shape("path", { class: "turn", d: `M${x(generation)},0V${height - 20}` }, shape("title", {}, "A fork or a change")),
  );
}

export function drawCurves(parent, curves, marks) {
  const frames = curves.map(() => shape("svg"));
  const title = ({ name, log }) => element("h2", log ? `${name} (geometric mean)` : name);
  parent.replaceChildren(...curves.map((curve, i) => element("div", title(curve), frames[i])));
  curves.forEach((curve, i) => drawCurve(frames[i], curve, marks));
}

/** What training logged along the chosen individual's line. */
export function drawTraining(section, { note, axis, curves }) {
  section.hidden = !note;
  section.querySelector("p").textContent = curves.length ? `${note} They are drawn against the ${axis}.` : note;
  const lines = curves.map(({ name, places, values }) => ({ name, generations: places, mean: values, low: values, high: values }));
  drawCurves(section.querySelector("div"), lines, []);
}

function drawCurve(svg, { generations, mean, low, high, log }, marks) {
  const { width, height } = svg.getBoundingClientRect();
  const known = [...generations.keys()].filter((i) => mean[i] !== null);
  if (!known.length) return;
  const values = known.flatMap((i) => [mean[i], low[i] ?? mean[i], high[i] ?? mean[i]]);
  const [least, most] = [Math.min(...values), Math.max(...values)];
  log ||= least > 0 && most > 1000 * least;
  const levels = log && most > 3 * least ? [least, Math.sqrt(least * most), most] : ticks(least, most, 5);
  const labels = labelsOf(levels);
  const left = widthOf(labels);
  const x = scale(0, generations.at(-1), left, width - 10);
  const y = scale(least, most, height - 22, 8, log);
  const points = (series, order) => order.map((i) => `${x(generations[i])},${y(series[i] ?? mean[i])}`).join("L");
  levels.forEach((value, i) =>
    svg.append(
      shape("path", { class: "grid", d: `M${left},${y(value)}H${width - 10}` }),
      shape("text", { class: "level", x: left - 6, y: y(value) + 4, "text-anchor": "end" }, labels[i]),
    ),
  );
  svg.append(
    shape("path", { class: "band", d: `M${points(low, known)}L${points(high, known.toReversed())}Z` }),
    shape("path", { class: "mean", d: known.map((i) => `${mean[i - 1] == null ? "M" : "L"}${points(mean, [i])}h0`).join("") }),
    ...turns(marks, 0, generations.at(-1), x, height),
    ...generationLabels(0, generations.at(-1), x, height - 4, width),
  );
}

function painter({ labels, range, log }) {
  if (labels) return (code) => KINDS[code] ?? GREY;
  const position = scale(...range, 0, RAMP.length - 1, log);
  return (value) => {
    if (value === null) return GREY;
    const at = Math.min(Math.max(position(value), 0), RAMP.length - 1);
    const below = Math.floor(at);
    return `color-mix(in srgb, ${RAMP[Math.ceil(at)]} ${Math.round(100 * (at - below))}%, ${RAMP[below]})`;
  };
}

export function drawKey(parent, { labels, range }) {
  const swatch = (background, kind = "") => {
    const made = Object.assign(element("i"), { className: kind });
    made.style.background = background;
    return made;
  };
  const parts = labels
    ? labels.slice(0, KINDS.length + 1).flatMap((label, code) => (KINDS[code] ? [swatch(KINDS[code]), label] : [swatch(GREY), "others"]))
    : labelsOf(range).toSpliced(1, 0, swatch(`linear-gradient(to right, ${RAMP})`, "ramp"));
  parent.replaceChildren(...parts);
}

export function drawTree(svg, { window: tree, colour, winner, chosen, marks, shores, donations }, choose) {
  svg.classList.toggle("crowded", tree.rows > 60);
  const { width, height } = svg.getBoundingClientRect();
  const [first, last] = [tree.generations[0], tree.generations.at(-1)];
  const x = scale(first, Math.max(last, first + 4), 14, width - 14);
  const y = scale(0, 1, height - 22, 2);
  const radius = Math.min(6, Math.max(1.6, Math.min((0.33 * height) / tree.rows, (0.3 * width) / (last - first + 1))));
  const everyone = [...tree.ids.keys()];
  const place = (i) => ({ cx: x(tree.generations[i]), cy: y(tree.heights[i]) });
  const edge = (i) => `M${x(tree.generations[i] - 1)},${y(tree.parent_heights[i])}L${place(i).cx},${place(i).cy}`;
  const at = (i) => `${place(i).cx},${place(i).cy}`;
  const edges = (kind, wanted) => {
    const children = everyone.filter((i) => tree.generations[i] > first && wanted(i));
    return shape("path", { class: kind, d: children.map(edge).join("") });
  };
  const ring = (id, kind, gap) =>
    everyone.filter((i) => tree.ids[i] === id).map((i) => shape("circle", { class: kind, r: radius + gap, ...place(i) }));
  const paint = painter(colour);
  const cross = ({ cx, cy }, r = 0.8 * radius) => `M${cx - r},${cy - r}l${2 * r},${2 * r}m0,${-2 * r}l${-2 * r},${2 * r}`;
  const mark = (i) =>
    tree.diverged[i]
      ? shape("path", { "data-id": tree.ids[i], class: "diverged", d: cross(place(i)) })
      : shape("circle", { "data-id": tree.ids[i], r: radius, fill: paint(tree.values[i]), ...place(i) });
  svg.replaceChildren(
    ...turns(marks, first, last, x, height),
    edges("traced", (i) => tree.traced[i]),
    ...shores.map((height) => shape("path", { class: "shore", d: `M0,${y(height)}H${width}` })),
    shape("path", { class: "donation", d: donations.children.map((child, i) => `M${at(child)}L${at(donations.donors[i])}`).join("") }),
    edges("dead", (i) => !tree.surviving[i]),
    edges("surviving", (i) => tree.surviving[i]),
    edges("winning", (i) => tree.winning[i]),
    ...everyone.map(mark),
    ...ring(winner, "ring winning", 2),
    ...ring(chosen, "ring", 5),
    ...generationLabels(first, last, x, height - 4, width),
  );
  // Dots can be too small to hit, so a click takes the nearest.
  svg.onclick = ({ clientX, clientY }) => {
    const { left, top } = svg.getBoundingClientRect();
    const distance = (i) => Math.hypot(place(i).cx + left - clientX, place(i).cy + top - clientY);
    choose(tree.ids[everyone.reduce((a, b) => (distance(b) < distance(a) ? b : a))]);
  };
}
