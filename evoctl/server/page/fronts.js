// The Pareto front: the first objective against each of the others.

import { element, labelsOf, scale, shape, shown, ticks, widthOf } from "./drawing.js";

export function drawFronts(parent, view, choose) {
  const { front, chosen } = view;
  parent.hidden = !front;
  if (!front) return parent.replaceChildren();
  const [first, ...others] = front.objectives;
  const frames = others.map(() => shape("svg"));
  const place = front.ids.indexOf(chosen);
  const values = front.objectives.map(([name, own]) => `${name} ${shown(own[place] ?? null)}`).join(", ");
  const standing = front.on_front[place] ? "is on the front" : "is dominated";
  const marked = place < 0 ? `Individual ${chosen} cannot be drawn here.` : `Individual ${chosen}, in the blue ring, ${standing}: ${values}.`;
  const note = (text, id = "") => Object.assign(element("p", text), { className: "note", id });
  parent.replaceChildren(
    element("div", ...others.map(([name], i) => element("div", element("h2", `Front: ${name} against ${first[0]}`), frames[i]))),
    note(marked, "marked"),
    note(front.caption),
  );
  if (front.ids.length) others.forEach(([, own], i) => drawFront(frames[i], view, first[1], own, choose));
}

function drawFront(svg, { front: { ids, on_front }, winner, chosen }, across, up, choose) {
  const { width, height } = svg.getBoundingClientRect();
  const [wide, high] = [across, up].map((values) => [Math.min(...values), Math.max(...values)]);
  const levels = ticks(...high, 5);
  const left = widthOf(labelsOf(levels));
  const labelWidth = widthOf(labelsOf(ticks(...wide, 10)));
  const stops = ticks(...wide, (width - left) / (labelWidth + 30));
  const [x, y] = [scale(...wide, left + 6, width - labelWidth / 2), scale(...high, height - 26, 10)];
  const everyone = [...ids.keys()];
  const circle = (i, kind, r) => shape("circle", { class: kind, "data-id": ids[i], r, cx: x(across[i]), cy: y(up[i]) });
  const ring = (id, kind, r) => (ids.includes(id) ? [circle(ids.indexOf(id), kind, r)] : []);
  svg.append(
    ...labelsOf(stops).map((label, i) => shape("text", { x: x(stops[i]), y: height - 4, "text-anchor": "middle" }, label)),
    ...labelsOf(levels).map((label, i) => shape("text", { class: "level", x: left - 6, y: y(levels[i]) + 4, "text-anchor": "end" }, label)),
    ...everyone.toSorted((a, b) => on_front[a] - on_front[b]).map((i) => circle(i, on_front[i] ? "front" : "dominated", 3.5)),
    ...ring(winner, "ring winning", 6),
    ...ring(chosen, "ring chosen", 9),
  );
  // Dots can be too small to hit, so a click beside them takes the nearest.
  svg.onclick = ({ target, clientX, clientY }) => {
    const box = svg.getBoundingClientRect();
    const distance = (i) => Math.hypot(x(across[i]) + box.left - clientX, y(up[i]) + box.top - clientY);
    choose(Number(target.dataset.id ?? ids[everyone.reduce((a, b) => (distance(b) < distance(a) ? b : a))]));
  };
}
