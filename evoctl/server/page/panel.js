// The chosen individual, and its ancestry.

import { element, shown } from "./drawing.js";

const $ = (id) => document.getElementById(id);
const row = (tag, cells) => element("tr", ...cells.map((cell) => element(tag, cell)));
const columnsOf = (individual, start) => Object.keys(individual).filter((column) => column.startsWith(start));

const label = (column, goal) => (column === "risk" ? goal.name : column.replace(/^(trait|metric)_/, ""));

function value(individual, column, goal, digits) {
  if (column !== "risk") return shown(individual[column], digits);
  return individual.risk === null ? "not finite" : shown(goal.sign * individual.risk, digits);
}

export function showDetails(own, isBest, goal) {
  $("chosen").textContent = `${isBest ? "Best:" : "Individual"} ${own.id}`;
  const lines = (names) => names.map((column) => row("td", [label(column, goal), value(own, column, goal)]));
  const group = (title, names) => (names.length ? [row("th", [title, ""]), ...lines(names)] : []);
  $("details").replaceChildren(
    ...lines(["generation", "parent_id", ...columnsOf(own, "donor_ids"), ...columnsOf(own, "island"), ...columnsOf(own, "era"), "risk", "fitness", ...columnsOf(own, "partition")]),
    ...lines(own.error ? ["error"] : []),
    ...group("Traits", columnsOf(own, "trait_")),
    ...group("Metrics", columnsOf(own, "metric_")),
  );
}

/** `ancestors` begins with the individual itself. */
export function showAncestry(ancestors, goal, choose) {
  const listed = ["generation", "risk", ...columnsOf(ancestors[0], "trait_")];
  const link = ({ id }) => Object.assign(element("button", id), { onclick: () => choose(id) });
  $("ancestry").replaceChildren(
    row("th", ["id", ...listed.map((column) => label(column, goal))]),
    ...ancestors.map((one) => row("td", [link(one), ...listed.map((column) => value(one, column, goal, 4))])),
  );
  const earlier = ancestors.at(-1).generation;
  $("earlier").hidden = !earlier;
  $("earlier").textContent = `${earlier} more come before these: show the next`;
}
