// Follows the run that the address names. Controls change the address, and the page follows from that.

import { hashOf, queryOf, readAddress } from "./address.js";
import { drawCurves, drawKey, drawTraining, drawTree, element } from "./drawing.js";
import { drawFronts } from "./fronts.js";
import { fitAncestry, showAncestry, showDetails } from "./panel.js";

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
// Whether the next individual that is shown should be scrolled to. One that is chosen on the front is marked there.
let scrollsToPanel = true;
let isDragging = false;
const problems = { stores: "", listing: "", status: "", view: "", typed: "" };

async function get(path, query = {}, seconds = STATUS_WAIT) {
  let response, answer;
  try {
    response = await fetch(path + queryOf(query), { signal: AbortSignal.timeout(1000 * seconds) });
    answer = await response.json();
  } catch {
    throw new Error("The server does not answer, so what is shown may be out of date.");
  }
  if (!response.ok) throw Object.assign(new Error(answer.detail), { status: response.status });
  if (path === "runs") {
    const causes = JSON.parse(response.headers.get("Evo-Unreachable") ?? "[]");
    complain("stores", causes.map((cause) => `Some runs cannot be listed: ${cause.replace(/\.?$/, ".")}`).join(" "));
  }
  return answer;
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
  const options = runs.map((run) => [run.label ?? run.name, keyOf(run)]);
  // A run whose store does not answer stays on show.
  if (current && !runs.some((run) => keyOf(run) === current.key)) options.push([current.label, current.key]);
  offer($("run"), current ? options : [["Choose a run", ""], ...options], current?.key ?? "");
}

function showStatus(label, { state, generation, generations, ahead, error }, earlyEnd) {
  document.title = `${label} · ${state}`;
  $("state").textContent = $("state").className = state;
  const reached = generation === null ? "no individuals yet" : `generation ${generation} of ${generations}`;
  const waiting = ahead ? `, and ${ahead} more trained but not yet stored` : "";
  $("progress").textContent = state === "unknown" ? "" : `${reached}${waiting}${earlyEnd ? `, ${earlyEnd}` : ""}${error ? `: ${error}` : ""}`;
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
  const anew = found.length ? [] : runs.filter(({ replaces }) => replaces?.includes(address.run));
  if (!found.length && !anew.length && problems.stores) {
    // It may well be there, behind the store that does not answer.
    if (current?.key !== address.run) showNothing();
    complain("listing");
    return offerRuns();
  }
  if (found.length !== 1 && anew.length !== 1) {
    showNothing();
    const cause = found.length ? "Several runs go by" : "There is no run";
    complain("listing", address.run ? `${cause} ${address.run} here. Choose one from the list.` : "");
    $("progress").textContent = runs.length ? "" : "No runs yet.";
    return offerRuns();
  }
  const [status] = [...anew, ...found];
  const [key, label] = [keyOf(status), status.label ?? status.name];
  history.replaceState(null, "", hashOf(anew.length ? { run: key } : { ...address, run: key }));
  complain("listing");
  if (current?.key !== key) {
    showNothing();
    current = { key, label, path: `runs/${encodeURIComponent(key)}`, ticket: 0 };
    if (anew.length) complain("typed", `${label} has been made anew, and this is the new run.`);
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
      showStatus(run.label, status, status.state === "finished" && run.earlyEnd);
      complain("status");
      after = status.generation ?? -1;
      isLive = status.state === "running";
      if (!run.isLoading || !isLive) await catchUp(run, status);
    } catch (error) {
      if (run !== current) return;
      showStatus(run.label, { state: "unknown" });
      complain("status", error.message);
      if (error.status) await listRuns();
    }
    await sleep(isLive ? 0.5 : 3); // A run that has ended may be resumed, or restored from a copy.
  }
}

/** Draws the run again if it is not what the view was made from. */
async function catchUp(run, status) {
  // This reads the table, which the first time may take as long as a view.
  const { revision, early_end } = await get(`${run.path}/view/standing`, {}, run.view ? STATUS_WAIT : VIEW_WAIT);
  if (run !== current) return;
  showStatus(run.label, status, (run.earlyEnd = early_end));
  if (!run.isLoading && (run.hasFailed || revision !== run.revision)) showView(run, revision);
}

async function showView(run, revision) {
  const { individual, column, last } = readAddress();
  const ticket = ++run.ticket;
  const isOutdated = () => run !== current || ticket !== run.ticket;
  const isNewAddress = run.asked !== location.hash;
  Object.assign(run, { asked: location.hash, revision, isLoading: true, hasFailed: false, isRefused: false });
  try {
    const query = { column, individual, last: last === "newest" ? NEWEST : last };
    const view = await get(`${run.path}/view`, query, VIEW_WAIT);
    if (isOutdated()) return;
    run.revision = view?.revision ?? null;
    if (!view) return void (document.querySelector("main").hidden = true);
    // A new best is no reason to lose one's place in the ancestry, but a choice of another individual is.
    const keepPlace = run.view && (!isNewAddress || view.chosen === run.view.chosen);
    const isBeingRead = keepPlace && $("ancestry").parentElement.scrollTop > 0;
    const gained = isBeingRead && view.chosen !== run.view.chosen ? view.generation - run.ancestry.rows[0].generation : 0;
    const count = Math.max(ANCESTORS, keepPlace ? run.ancestry.rows.length + gained : 0);
    const ancestry = await ancestryOf(run, view.chosen, count);
    if (isOutdated()) return;
    Object.assign(run, { view, ancestry });
    complain("view");
    document.querySelector("main").hidden = false;
    const frontAt = $("fronts").getBoundingClientRect().top;
    showControls(view);
    draw(run);
    showDetails(ancestry, (individual ?? "best") === "best", view, choose);
    showAncestry(ancestry, view.goal, choose, keepPlace);
    if (!scrollsToPanel) scrollBy(0, $("fronts").getBoundingClientRect().top - frontAt);
    else if (!keepPlace && isNewAddress && individual) $("panel").scrollIntoView({ block: "nearest" });
    scrollsToPanel = true;
  } catch (error) {
    if (isOutdated()) return;
    run.isRefused = error.status === 400;
    run.hasFailed = !run.isRefused;
    complain("view", error.message);
    // What is drawn belongs to another address, or to individuals that the run no longer has.
    if (isNewAddress || run.isRefused) document.querySelector("main").hidden = true;
  } finally {
    if (!isOutdated()) run.isLoading = false;
  }
}

function ancestryOf(run, individual, limit) {
  return get(`${run.path}/view/ancestry`, { individual, limit }, VIEW_WAIT);
}

function showControls({ columns, colour, findings, generation, goal, legend, shores, donations, window: tree }) {
  const named = (column) => (column === "risk" ? goal.name : column.replace("_", ": "));
  offer($("column"), columns.map((column) => [named(column), column]), colour.column);
  $("legend").textContent = $("curves").title = legend;
  $("findings").replaceChildren(...findings.map((line) => element("li", line)));
  const [first, last] = [tree.generations[0], tree.generations.at(-1)];
  $("scroll").hidden = last - first === generation;
  if (!isDragging) Object.assign($("last"), { min: last - first, max: generation, value: last });
  $("drawn").textContent = [
    last - first < generation && `Generations ${first} to ${last} of ${generation} are drawn.`,
    tree.rows > tree.most_rows && `Only about ${tree.most_rows} of a generation's ${tree.rows} individuals are drawn.`,
    donations.caption,
    shores.length && "Blue lines part the islands.",
    tree.diverged.includes(true) && "A cross is one that diverged or failed.",
  ].filter(Boolean).join(" ");
}

function draw({ view }) {
  drawCurves($("curves"), view.curves, view.marks);
  drawTraining($("training"), view.training);
  drawKey($("key"), view.colour);
  drawTree($("tree"), view, choose);
  drawFronts($("fronts"), view, (id) => {
    scrollsToPanel = String(id) === readAddress().individual;
    choose(id);
  });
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
    if (error.status !== 503) return current || complain("listing", error.message);
    runs = [];
    complain("stores", error.message);
    show();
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
  const [run, known] = [current, current.ancestry];
  try {
    const longer = await ancestryOf(run, known.rows[0].id, known.rows.length + ANCESTORS);
    if (run !== current || known.rows[0].id !== run.ancestry.rows[0].id) return;
    showAncestry((run.ancestry = longer), run.view.goal, choose, true);
  } catch (error) {
    if (run === current) complain("typed", error.message);
  }
};
onresize = () => {
  if (!current?.view || document.querySelector("main").hidden) return;
  draw(current);
  fitAncestry();
};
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
