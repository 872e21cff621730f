// Follows one run, and shows the individual that is chosen.

import { drawCurves, drawKey, drawTree, element, shown } from "./drawing.js";

const ANCESTORS = 200;
const $ = (id) => document.getElementById(id);
const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

// What is on show. Choosing a run replaces it whole, so that late answers about the last one go nowhere.
let current = null;

async function get(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== undefined);
  const response = await fetch(`${path}?${new URLSearchParams(given)}`);
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.detail);
  return answer;
}

function complain(error) {
  $("problem").hidden = !error;
  $("problem").textContent = error instanceof TypeError ? "The server does not answer." : (error?.message ?? error);
}

function offer(select, options) {
  const listed = JSON.stringify(options);
  if (select.dataset.listed === listed) return; // Replacing the options would close an open menu.
  const chosen = select.value;
  select.dataset.listed = listed;
  select.replaceChildren(...options.map(([text, value]) => new Option(text, value)));
  if (options.some(([, value]) => value === chosen)) select.value = chosen;
}

const row = (tag, cells) => element("tr", ...cells.map((cell) => element(tag, cell)));
const bare = (column) => column.replace(/^(trait|metric)_/, "");

function showStatus({ name, state, generation, generations, error }) {
  document.title = `${name} · ${state}`;
  $("state").textContent = $("state").className = state;
  const reached = generation === null ? "no individuals yet" : `generation ${generation} of ${generations}`;
  $("progress").textContent = error ? `${reached}: ${error}` : reached;
}

async function showView(run) {
  const ticket = ++run.views;
  const view = await get(`${run.path}/view`, { column: run.column, last: run.last });
  if (run !== current || ticket !== run.views || !view) return;
  run.view = view;
  document.querySelector("main").hidden = false;
  offer($("column"), view.columns.map((column) => [column.replace("_", ": "), column]));
  $("column").value = view.colour.column;
  $("findings").replaceChildren(...view.findings.map((line) => element("li", line)));
  const width = view.window.generations.at(-1) - view.window.generations[0];
  $("scroll").hidden = width === view.generation;
  Object.assign($("last"), { min: width, max: view.generation, value: run.last ?? view.generation });
  draw(run);
  if (run.chosen === "best" && run.line[0] !== view.winner) await showIndividual(run, "best");
}

function draw(run) {
  drawCurves($("curves"), run.view.curves);
  drawKey($("key"), run.view.colour);
  run.mark = drawTree($("tree"), run.view, choose);
  run.mark(run.line);
}

async function showIndividual(run, id) {
  const ticket = ++run.choices;
  const path = `${run.path}/individuals/${encodeURIComponent(id)}/ancestors`;
  const ancestors = await get(path, { limit: ANCESTORS });
  if (run !== current || ticket !== run.choices) return;
  const [own] = ancestors;
  run.line = ancestors.map((ancestor) => ancestor.id);
  run.mark(run.line);
  $("chosen").textContent = `${id === "best" ? "Best:" : "Individual"} ${own.id}`;

  const columns = (start) => Object.keys(own).filter((column) => column.startsWith(start));
  const lines = (names) => names.map((column) => row("td", [bare(column), shown(own[column])]));
  const group = (title, names) => (names.length ? [row("th", [title, ""]), ...lines(names)] : []);
  $("details").replaceChildren(
    ...lines(["generation", "parent_id", "risk", "fitness", ...columns("partition")]),
    ...lines(own.error ? ["error"] : []),
    ...group("Traits", columns("trait_")),
    ...group("Metrics", columns("metric_")),
  );

  const listed = ["generation", "risk", ...columns("trait_")];
  const link = ({ id }) => Object.assign(element("button", id), { onclick: () => choose(id) });
  $("ancestry").replaceChildren(
    row("th", ["id", ...listed.map(bare)]),
    ...ancestors.map((ancestor) => row("td", [link(ancestor), ...listed.map((key) => shown(ancestor[key], 4))])),
  );
  const earlier = ancestors.at(-1).generation;
  $("earlier").textContent = earlier ? `${earlier} more come before these: click the last id.` : "";
}

function choose(id) {
  current.chosen = id;
  complain(null);
  showIndividual(current, id).catch(complain);
}

async function follow(id) {
  const run = { path: `runs/${id}`, chosen: "best", line: [], views: 0, choices: 0 };
  current = run;
  history.replaceState(null, "", `#${id}`);
  document.querySelector("main").hidden = true;
  complain(null);
  for (let after, failed; run === current; ) {
    let live = false;
    try {
      const status = await get(run.path, { after });
      if (run !== current) return;
      showStatus(status);
      if (status.generation !== null && status.generation !== run.view?.generation) await showView(run);
      after = run.view?.generation ?? -1;
      live = status.state === "running";
      if (failed) complain(null);
      failed = false;
    } catch (error) {
      if (run === current) complain(error);
      failed = true;
    }
    await sleep(live ? 0.5 : 3); // A run that has ended may be resumed.
  }
}

async function listRuns() {
  for (;;) {
    try {
      const runs = await get("runs");
      const twice = ({ name }) => runs.filter((other) => other.name === name).length > 1;
      offer($("run"), runs.map((run) => [twice(run) ? `${run.name} (${run.id})` : run.name, run.id]));
      if (!runs.length) $("progress").textContent = "No runs yet.";
      else if (!current) {
        const named = runs.find(({ id }) => `#${id}` === location.hash);
        $("run").value = (named ?? runs.find(({ state }) => state === "running") ?? runs[0]).id;
        follow($("run").value);
      }
    } catch (error) {
      if (!current) complain(error);
    }
    await sleep(current ? 10 : 1);
  }
}

function change(setting) {
  showView(Object.assign(current, setting)).catch(complain);
}

$("run").onchange = () => follow($("run").value);
$("column").onchange = () => change({ column: $("column").value });
$("last").onchange = ({ target }) => change({ last: target.value === target.max ? undefined : target.value });
$("best").onclick = () => choose("best");
$("find").onsubmit = (event) => {
  event.preventDefault();
  choose($("wanted").value.trim() || "best");
};
onresize = () => current?.view && draw(current);
listRuns();
