// Signs in, shows the page that the address names, and keeps it fresh.

import { call, hasKey, list, setKey } from "./api.js";
import { drawBackends } from "./backends.js";
import { $, show } from "./dom.js";
import { record } from "./history.js";
import { loadKeys } from "./keys.js";
import { Metrics } from "./metrics.js";
import { drawPlayground } from "./playground.js";
import { loadRequests } from "./requests.js";
import { loadTenants } from "./tenants.js";
import { drawTraffic } from "./traffic.js";
import { drawTrials } from "./trials.js";
import { badge } from "./widgets.js";

const BEAT_MS = 1000;

/** A page is drawn from each beat's state, or loads its own: when it opens, after an action, and at its own pace. */
const PAGES = {
  overview: { draw: (state) => [drawTraffic, drawBackends, drawTrials].forEach((draw) => draw(state)) },
  tenants: { load: loader("tenants", loadTenants, 5000) },
  keys: { load: loader("keys", loadKeys, 10_000) },
  requests: { load: loader("requests", loadRequests) },
  playground: { draw: drawPlayground },
};

const signIn = $("#sign-in");
/** The latest backends, models and metrics. There is none until the gateway has let us in. */
let state = null;

const current = () => (Object.hasOwn(PAGES, location.hash.slice(1)) ? location.hash.slice(1) : "overview");

/**
 * Returns a function that runs `work` soon, but never twice at once, so that an old answer cannot replace a newer.
 * `work` resolves to the time until it should run again, if it should. A hidden tab asks for nothing.
 */
function repeated(work) {
  let timer, isRunning, isWanted;
  return async function run() {
    clearTimeout(timer);
    isWanted = true;
    if (isRunning) return;
    [isRunning, isWanted] = [true, false];
    const ms = document.hidden ? BEAT_MS : await work();
    isRunning = false;
    if (isWanted || ms) timer = setTimeout(run, isWanted ? 0 : ms);
  };
}

/** On every page, so that the plots have their past when the overview opens. */
const beat = repeated(async () => {
  try {
    const backends = await list("backends");
    const [models, text] = await Promise.all([list("models"), call("GET", "metrics").then((it) => it.text())]);
    const isFirst = !state;
    state = { backends, models, metrics: new Metrics(text) };
    record(state.metrics, backends);
    connection(badge("Live", "good"));
    if (isFirst) open();
    else PAGES[current()].draw?.(state);
  } catch (error) {
    if (error.status === 401) return askForKey();
    const advice = state ? "Trying again; what is shown may be old." : "Trying again.";
    connection(badge("Offline", "bad"), `${error.message.replace(/\.$/, "")}. ${advice}`);
  }
  return BEAT_MS;
});

/** Each page has its own, so that a slow store does not hold up the list of requests. */
function loader(name, load, ms) {
  return repeated(async () => {
    if (!state || name !== current()) return;
    show($(`#${name} > .problem`), await load().catch((error) => error.message));
    return ms;
  });
}

function connection(status, outage) {
  show($("#connection"), status);
  show($("#outage"), outage);
}

function open() {
  for (const name of Object.keys(PAGES)) {
    $(`#${name}`).hidden = !state || name !== current();
    $(`nav [href="#${name}"]`).ariaCurrent = name === current() ? "page" : null;
  }
  $("nav").hidden = !state;
  $("#sign-out").hidden = !state || !hasKey();
  if (!state) return;
  signIn.hidden = true;
  PAGES[current()].draw?.(state);
  PAGES[current()].load?.();
}

function askForKey() {
  show($("#sign-in .problem"), hasKey() && "The gateway did not accept that key.");
  setKey(null);
  state = null;
  connection(badge("Signed out"));
  open();
  signIn.hidden = false;
  signIn.elements.key.focus();
}

signIn.addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(signIn.elements.key.value.trim());
  signIn.reset();
  beat();
});
$("#sign-out").addEventListener("click", () => {
  setKey(null);
  location.reload();
});
addEventListener("hashchange", open);
addEventListener("stale", () => (PAGES[current()].load ?? beat)());
beat();
