// The chosen individual, and its ancestry.

import { element, shown } from "./drawing.js";

const ROLES = { centre: "the centre", member: "a member: the centre plus noise, and never the best" };
const $ = (id) => document.getElementById(id);
const row = (tag, cells) => element("tr", ...cells.map((cell) => element(tag, cell)));
const columnsOf = (individual, start) => Object.keys(individual).filter((column) => column.startsWith(start));

const label = (column, goal) => (column === "risk" ? goal.name : column.replace(/^(trait|metric)_/, ""));

function link(id, choose, kind = "") {
  return Object.assign(element("button", id), { className: kind, onclick: () => choose(id) });
}

function value(individual, column, goal, choose, digits) {
  const cell = individual[column];
  if (column === "donor_ids") return cell.length ? element("span", ...cell.map((id) => link(id, choose, "donor"))) : "–";
  if (column === "parent_id" && cell !== null) return link(cell, choose);
  if (column !== "risk") return shown(cell, digits);
  return cell === null ? "not finite" : shown(goal.sign * cell, digits);
}

export function showDetails({ rows: [own], copies: [isCopy] }, isBest, { goal, role }, choose) {
  $("chosen").textContent = `${isBest ? "Best:" : "Individual"} ${own.id}`;
  const lines = (names) => names.map((column) => row("td", [label(column, goal), value(own, column, goal, choose)]));
  const group = (title, names) => (names.length ? [row("th", [title, ""]), ...lines(names)] : []);
  const general = ["generation", "parent_id", "donor_ids", "island", "era", "risk", "fitness", "partition"];
  $("details").replaceChildren(
    ...lines(general.filter((column) => column in own && !(role && column === "fitness"))),
    ...(role ? [row("td", ["role", ROLES[role]])] : []),
    ...(isCopy ? [row("td", ["birth", "an unchanged copy of its parent"])] : []),
    ...lines(own.error ? ["error"] : []),
    ...group("Traits", columnsOf(own, "trait_")),
    ...group("Metrics", columnsOf(own, "metric_")),
  );
}

/** `rows` begins with the individual itself. With `keepPlace`, the generation that is at the top stays there. */
export function showAncestry({ rows, copies }, goal, choose, keepPlace) {
  const [table, box] = [$("ancestry"), $("ancestry").parentElement];
  const depth = (line) => line.getBoundingClientRect().top - box.getBoundingClientRect().top;
  const top = keepPlace && box.scrollTop ? [...table.rows].slice(1).find((line) => depth(line) >= 0) : undefined;
  const [generation, offset, scrolled] = [top?.dataset.generation, top && depth(top), keepPlace ? box.scrollTop : 0];

  const listed = ["generation", "risk", ...columnsOf(rows[0], "trait_"), ...columnsOf(rows[0], "donor_ids")];
  const titles = ["id", ...listed.map((column) => (column === "donor_ids" ? "donors" : label(column, goal)))];
  const line = (one, place) => {
    const id = element("span", link(one.id, choose), copies[place] ? " (copy)" : "");
    const made = row("td", [id, ...listed.map((column) => value(one, column, goal, choose, 4))]);
    [...made.cells].forEach((cell, i) => (cell.dataset.label = titles[i]));
    made.dataset.generation = one.generation;
    return made;
  };
  table.replaceChildren(row("th", titles), ...rows.map(line));
  fitAncestry();
  const same = [...table.rows].find((other) => top && other.dataset.generation === generation);
  box.scrollTop = same ? box.scrollTop + depth(same) - offset : scrolled;

  const earlier = rows.at(-1).generation;
  $("ancestors").textContent = `Ancestry, from generation ${rows[0].generation} back to ${earlier}`;
  $("earlier").hidden = !earlier;
  $("earlier").textContent = `${earlier} more come before these: show the next`;
}

/** A table that is wider than its box would show numbers cut short, so there each row wraps instead. */
export function fitAncestry() {
  const table = $("ancestry");
  table.classList.remove("wrapped");
  table.classList.toggle("wrapped", table.offsetWidth > table.parentElement.clientWidth);
}
