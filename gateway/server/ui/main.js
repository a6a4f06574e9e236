// Shows the page that the address names, and keeps it fresh.

import { call, get, hasKey, list } from "./api.js";
import { loadAudit } from "./audit.js";
import { drawBackends } from "./backends.js";
import { $, html, show } from "./dom.js";
import { record } from "./history.js";
import { loadKeys } from "./keys.js";
import { Metrics } from "./metrics.js";
import { drawPlayground } from "./playground.js";
import { loadRequests } from "./requests.js";
import { askToSignIn, onKey } from "./sign-in.js";
import { loadStart } from "./start.js";
import { loadTenants } from "./tenants.js";
import { drawTraffic } from "./traffic.js";
import { drawTrials } from "./trials.js";
import { loadUsage } from "./usage.js";
import { chooseTenant, isAtLeast, me, ownTenant, setMe } from "./user.js";
import { badge } from "./widgets.js";

const BEAT_MS = 1000;
/** For those who are no operators, the beat only asks whether their roles have changed. */
const SLOW_BEAT_MS = 5000;

/**
 * A page is drawn from each beat's state, or loads its own: when it opens, after an action, and at its own pace.
 * Each has the least `role` that may open it. The first that somebody may open is their home.
 */
const PAGES = {
  overview: { role: "operator", draw: (state) => [drawTraffic, drawBackends, drawTrials].forEach((draw) => draw(state)) },
  start: { role: "member", isPersonal: true, load: loader("start", loadStart, 10_000) },
  tenants: { role: "admin", load: loader("tenants", loadTenants, 5000) },
  keys: { role: "member", load: loader("keys", loadKeys, 10_000) },
  usage: { role: "member", load: loader("usage", loadUsage) },
  requests: { role: "member", load: loader("requests", loadRequests) },
  audit: { role: "admin", load: loader("audit", loadAudit, 10_000) },
  playground: { role: "operator", draw: drawPlayground },
};

/** The latest backends, models and metrics, which only an operator gets. */
let state = null;

const allowed = () =>
  Object.keys(PAGES).filter((name) => isAtLeast(PAGES[name].role) && (!PAGES[name].isPersonal || ownTenant()));

const current = () => allowed().find((name) => name === location.hash.slice(1)) ?? allowed()[0];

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
    const user = await get("me");
    if (user.operator) {
      const metrics = call("GET", "metrics").then((it) => it.text());
      const [backends, models, text] = await Promise.all([list("backends"), list("models"), metrics]);
      state = { backends, models, metrics: new Metrics(text) };
      record(state.metrics, backends);
    }
    const hasChanged = JSON.stringify(user) !== JSON.stringify(me);
    setMe(user);
    connection(badge("Live", "good"));
    if (hasChanged) open();
    else PAGES[current()]?.draw?.(state);
    if (!user.operator) return SLOW_BEAT_MS;
  } catch (error) {
    if (error.status === 401) return signedOut();
    const advice = me ? "Trying again; what is shown may be old." : "Trying again.";
    connection(badge("Offline", "bad"), `${error.message.replace(/\.$/, "")}. ${advice}`);
  }
  return BEAT_MS;
});

/** Each page has its own, so that a slow store does not hold up the list of requests. */
function loader(name, load, ms) {
  return repeated(async () => {
    if (name !== current()) return;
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
    const link = $(`nav [href="#${name}"]`);
    $(`#${name}`).hidden = name !== current();
    link.hidden = !allowed().includes(name);
    link.ariaCurrent = name === current() ? "page" : null;
  }
  $("nav").hidden = !current();
  $("#no-role").hidden = !me || Boolean(current());
  $("#sign-out").hidden = !me || !(hasKey() || me.subject);
  show($("#user"), me?.subject && me.name);
  const choice = $("#own-tenant");
  choice.hidden = !(me?.tenants.length > 1);
  show(choice, me?.tenants.map(({ name }) => html("option", { value: name }, name)));
  choice.value = ownTenant()?.name;
  if (me) $("#sign-in").hidden = true;
  PAGES[current()]?.draw?.(state);
  PAGES[current()]?.load?.();
}

async function signedOut() {
  // The next person at this browser is not to find what the last one was shown.
  if (me && !hasKey()) return location.reload();
  setMe(null);
  connection(badge("Signed out"));
  open();
  await askToSignIn();
}

onKey(beat);
$("#own-tenant").addEventListener("change", ({ target }) => {
  chooseTenant(target.value);
  // No page is to keep rows of the other tenant.
  location.reload();
});
addEventListener("hashchange", open);
addEventListener("stale", () => (PAGES[current()]?.load ?? beat)());
beat();
