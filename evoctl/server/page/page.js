// Follows the run that the address names. Controls change the address, and the page follows from that.

import { hashOf, queryOf, readAddress } from "./address.js";
import { drawCurves, drawFronts, drawKey, drawTree, element } from "./drawing.js";
import { showAncestry, showDetails } from "./panel.js";

const ANCESTORS = 200;
const NEWEST = Number.MAX_SAFE_INTEGER;
// Seconds. A status is due within three, and the first view of a huge run takes much longer.
const [STATUS_WAIT, VIEW_WAIT] = [8, 120];
const $ = (id) => document.getElementById(id);
const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
const keyOf = (status) => status.key ?? status.id;

let runs = [];
// What is on show. Another run replaces it whole, so that late answers about the last one go nowhere.
let current = null;
let lastShown = null;
let isDragging = false;
const problems = { listing: "", status: "", view: "", typed: "" };

async function get(path, query = {}, seconds = STATUS_WAIT) {
  let response, answer;
  try {
    response = await fetch(path + queryOf(query), { signal: AbortSignal.timeout(1000 * seconds) });
    answer = await response.json();
  } catch {
    throw new Error("The server does not answer, so what is shown may be out of date.");
  }
  if (response.ok) return answer;
  const detail = typeof answer.detail === "string" ? answer.detail : "The address has a value that is not allowed.";
  throw Object.assign(new Error(detail), { status: response.status });
}

function complain(about, message = "") {
  problems[about] = message;
  $("problem").textContent = [...new Set(Object.values(problems))].join(" ").trim();
  $("problem").hidden = !$("problem").textContent;
  if (problems.view && current?.isRefused) {
    $("problem").append(" ", Object.assign(element("a", "Show the run."), { href: hashOf({ run: current.key }) }));
  }
}

function offer(select, options, value) {
  const listed = JSON.stringify(options);
  // Replacing the options would close an open menu.
  if (select.dataset.listed !== listed) select.replaceChildren(...options.map((option) => new Option(...option)));
  select.dataset.listed = listed;
  select.value = value;
}

function offerRuns() {
  const twice = ({ name }) => runs.filter((other) => other.name === name).length > 1;
  const options = runs.map((run) => [twice(run) ? `${run.name} (${keyOf(run)})` : run.name, keyOf(run)]);
  offer($("run"), current ? options : [["Choose a run", ""], ...options], current?.key ?? "");
}

function showStatus({ name, state, generation, generations, error }) {
  document.title = `${name} · ${state}`;
  $("state").textContent = $("state").className = state;
  const reached = generation === null ? "no individuals yet" : `generation ${generation} of ${generations}`;
  $("progress").textContent = error ? `${reached}: ${error}` : reached;
}

function showNothing() {
  current = null;
  document.title = "evo-ecology";
  document.querySelector("main").hidden = true;
  $("state").textContent = $("state").className = $("progress").textContent = $("wanted").value = "";
  for (const about of ["status", "view", "typed"]) complain(about);
}

/** Shows what the address names, as far as the list of runs has it. */
function show() {
  const address = readAddress();
  let found = runs.filter((run) => keyOf(run) === address.run);
  if (!found.length) found = runs.filter((run) => [run.id, run.name].includes(address.run));
  if (!address.run) found = [runs.find(({ state }) => state === "running") ?? runs[0]].filter(Boolean);
  const hasGone = !found.length && lastShown?.key === address.run;
  const anew = hasGone ? runs.filter(({ name }) => name === lastShown.name) : [];
  if (found.length !== 1 && anew.length !== 1) {
    showNothing();
    const cause = found.length ? "Several runs go by" : "There is no run";
    complain("listing", address.run ? `${cause} ${address.run} here. Choose one from the list.` : "");
    $("progress").textContent = runs.length ? "" : "No runs yet.";
    return offerRuns();
  }
  const [status] = [...anew, ...found];
  const key = keyOf(status);
  history.replaceState(null, "", hashOf(anew.length ? { run: key } : { ...address, run: key }));
  complain("listing");
  if (current?.key !== key) {
    showNothing();
    current = lastShown = { key, name: status.name, path: `runs/${encodeURIComponent(key)}`, ticket: 0, ancestors: [] };
    if (anew.length) complain("typed", `${status.name} has been made anew, and this is the new run.`);
    followStatus(current);
  }
  offerRuns();
  if (current.asked !== location.hash) showView(current);
}

async function followStatus(run) {
  for (let after; run === current; ) {
    let isLive = false;
    try {
      const status = await get(run.path, { after });
      if (run !== current) return;
      showStatus(status);
      complain("status");
      // The same generation may have other settings, and so other verdicts.
      const seen = JSON.stringify([status.generation, status.changes]);
      run.isBehind ||= seen !== (run.seen ?? seen) || (status.generation !== null && !run.view && !run.isRefused);
      run.seen = seen;
      if (run.isBehind && !run.isLoading) showView(run);
      after = status.generation ?? -1;
      isLive = status.state === "running";
    } catch (error) {
      if (run !== current) return;
      showStatus({ ...runs.find((one) => keyOf(one) === run.key), name: run.name, state: "unknown" });
      $("progress").textContent = "";
      complain("status", error.message);
      if (error.status) await listRuns();
    }
    await sleep(isLive ? 0.5 : 3); // A run that has ended may be resumed.
  }
}

async function showView(run) {
  const { individual, column, last } = readAddress();
  const ticket = ++run.ticket;
  const isOutdated = () => run !== current || ticket !== run.ticket;
  const isNewAddress = run.asked !== location.hash;
  Object.assign(run, { asked: location.hash, isLoading: true, isBehind: false, isRefused: false });
  try {
    const query = { column, individual, last: last === "newest" ? NEWEST : last };
    const view = await get(`${run.path}/view`, query, VIEW_WAIT);
    if (isOutdated() || !view) return;
    const isAnother = run.ancestors[0]?.id !== view.chosen;
    const ancestors = isAnother ? await ancestorsOf(run, view.chosen) : run.ancestors;
    if (isOutdated()) return;
    Object.assign(run, { view, ancestors });
    complain("view");
    document.querySelector("main").hidden = false;
    showControls(view);
    draw(run);
    showDetails(ancestors[0], (individual ?? "best") === "best", view.goal);
    if (isAnother) showAncestry(ancestors, view.goal, choose);
    if (isAnother) $("ancestry").parentElement.scrollTop = 0;
    if (isAnother && isNewAddress && individual) $("panel").scrollIntoView({ block: "nearest" });
  } catch (error) {
    if (isOutdated()) return;
    run.isRefused = [400, 422].includes(error.status);
    complain("view", error.message);
    run.isBehind = !run.isRefused;
    // What is drawn belongs to another address.
    if (isNewAddress) document.querySelector("main").hidden = true;
  } finally {
    if (!isOutdated()) run.isLoading = false;
  }
}

function ancestorsOf(run, id) {
  return get(`${run.path}/individuals/${encodeURIComponent(id)}/ancestors`, { limit: ANCESTORS }, VIEW_WAIT);
}

function showControls({ columns, colour, findings, generation, goal, shores, donations, window: tree }) {
  const named = (column) => (column === "risk" ? goal.name : column.replace("_", ": "));
  offer($("column"), columns.map((column) => [named(column), column]), colour.column);
  $("findings").replaceChildren(...findings.map((line) => element("li", line)));
  const [first, last] = [tree.generations[0], tree.generations.at(-1)];
  $("scroll").hidden = last - first === generation;
  if (!isDragging) Object.assign($("last"), { min: last - first, max: generation, value: last });
  $("drawn").textContent = [
    last - first < generation && `Generations ${first} to ${last} of ${generation} are drawn.`,
    tree.rows > tree.most_rows && `Only about ${tree.most_rows} of a generation's ${tree.rows} individuals are drawn.`,
    donations.length && "Dashed lines come from donors.",
    shores.length && "Blue lines part the islands.",
    tree.diverged.includes(true) && "A cross is one that diverged or failed.",
  ].filter(Boolean).join(" ");
}

function draw({ view }) {
  drawCurves($("curves"), view.curves, view.marks);
  drawKey($("key"), view.colour);
  drawTree($("tree"), view, choose);
  drawFronts($("fronts"), view.scatters, choose);
}

function go(changes) {
  complain("typed");
  location.hash = hashOf({ ...readAddress(), ...changes });
}

/** The tree stays where it is if it shows the individual, and otherwise goes there. */
function choose(id) {
  const { generation, window: tree } = current.view;
  const last = tree.generations.at(-1);
  go({ individual: id, last: tree.ids.includes(id) && last < generation ? last : undefined });
}

async function listRuns() {
  try {
    runs = await get("runs");
    show();
  } catch (error) {
    if (!current) complain("listing", error.message);
  }
}

$("run").onchange = () => $("run").value && (location.hash = hashOf({ run: $("run").value }));
$("column").onchange = () => go({ column: $("column").value });
$("last").onpointerdown = $("last").oninput = () => (isDragging = true);
onpointerup = onpointercancel = () => (isDragging = false);
$("last").onchange = ({ target }) => {
  isDragging = false;
  const newest = readAddress().individual ? "newest" : undefined;
  go({ last: target.value === target.max ? newest : target.value });
};
$("best").onclick = () => go({ individual: "best", last: undefined });
$("find").onsubmit = async (event) => {
  event.preventDefault();
  const [run, typed] = [current, $("wanted").value.trim() || "best"];
  try {
    const { id } = await get(`${run.path}/individuals/${encodeURIComponent(typed)}`, {}, VIEW_WAIT);
    if (run === current) choose(typed === "best" ? typed : id);
  } catch (error) {
    if (run === current) complain("typed", error.status === 404 ? `There is no individual ${typed}.` : error.message);
  }
};
$("earlier").onclick = async () => {
  const [run, known] = [current, current.ancestors];
  try {
    const earlier = await ancestorsOf(run, known.at(-1).parent_id);
    if (run !== current || known !== run.ancestors) return;
    run.ancestors = [...known, ...earlier];
    showAncestry(run.ancestors, run.view.goal, choose);
  } catch (error) {
    if (run === current) complain("typed", error.message);
  }
};
onresize = () => current?.view && !document.querySelector("main").hidden && draw(current);
onhashchange = () => {
  const isKnown = runs.some((run) => keyOf(run) === readAddress().run);
  if (isKnown) return show();
  showNothing();
  listRuns(); // It may have started since the last look.
};

for (;;) {
  await listRuns();
  await sleep(current ? 10 : 1);
}
