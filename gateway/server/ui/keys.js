// Lists, makes and revokes the stored keys.

import { action, refresh, report } from "./actions.js";
import { call, list, now } from "./api.js";
import { $, html, show } from "./dom.js";
import { fromNow, time } from "./format.js";
import { contains, table } from "./table.js";
import { isOutOfBudget } from "./tenants.js";
import { badge, name, note, rates } from "./widgets.js";

const MOST_SUGGESTIONS = 20;

const form = $("#new-key");
let tenants = [];
/** A disabled button would lose the focus. */
let isMaking = false;

const hasExpired = ({ expires }) => Boolean(expires) && new Date(expires) <= now();

/** `owner` is the key's tenant, `null` if that is gone, and `undefined` if the tenants could not be listed. */
function state(key) {
  const { revoked, owner, isStale } = key;
  if (revoked) return [badge("Revoked", "bad"), note(time(revoked))];
  if (hasExpired(key)) return badge("Expired", "warn");
  if (isStale || owner === undefined) return badge("Unknown");
  if (!owner) return [badge("No tenant", "bad"), note("It works again if a tenant of this name returns.")];
  if (owner.suspended) return badge("Tenant suspended", "bad");
  if (owner.models?.length === 0) return badge("No models", "bad");
  return isOutOfBudget(owner) ? badge("Refused by budget", "bad") : badge("Active", "good");
}

/** Live keys come first. */
const rank = (key) => (key.revoked ? 3 : hasExpired(key) ? 2 : key.owner === null ? 1 : 0);

function revoke({ id, name, tenant }) {
  const effect = `${name || "This key"}, of the tenant ${tenant}, stops working on every replica. This cannot be undone.`;
  return action("Revoke", id, "DELETE", `keys/${id}`, effect);
}

const listing = table($("#key-list"), {
  noun: "keys",
  none: "No key has been made yet.",
  id: (it) => it.id,
  matches: (it, wanted) => contains([it.name, it.id, it.tenant], wanted),
  columns: {
    Key: (it) => [name(it.name || "Unnamed"), note(html("code", {}, it.id))],
    Tenant: (it) => html("bdi", {}, it.tenant),
    State: state,
    Made: (it) => time(it.created),
    Expires: (it) => (it.expires ? time(it.expires) : "Never"),
    Rates: (it) => rates(it, "Default"),
    Action: (it) => !it.revoked && revoke(it),
  },
});

function suggest() {
  const typed = form.elements.tenant.value.toLowerCase();
  const found = tenants.filter(({ name }) => name.toLowerCase().includes(typed)).slice(0, MOST_SUGGESTIONS);
  show(
    $("#tenant-names"),
    found.map(({ name }) => html("option", { value: name })),
  );
}

const expiry = (expires) =>
  expires ? `It expires on ${time(expires)}, ${fromNow((new Date(expires) - now()) / 1000)}.` : "It never expires.";

/** The gateway reads the text, so that the date shown is the one that the key gets. */
async function previewExpiry() {
  const typed = form.elements.expires.value;
  show($("#expiry"), !typed && expiry(null));
  if (!typed) return;
  const text = await call("GET", `expiry?${new URLSearchParams({ expires: typed })}`)
    .then(async (response) => expiry((await response.json()).expires))
    .catch((error) => error.message);
  const hint = /^\s*\d+\s*m\s*$/i.test(typed) && ` For months, write ${parseInt(typed)}mo.`;
  if (typed === form.elements.expires.value) show($("#expiry"), text, hint);
}

async function make(event) {
  event.preventDefault();
  if (isMaking) return;
  const given = [...form.querySelectorAll("input")].filter(({ value }) => value);
  const order = Object.fromEntries(
    given.map(({ name, type, value }) => [name, type === "number" ? Number(value) : value]),
  );
  isMaking = true;
  try {
    const made = await (await call("POST", "keys", order)).json();
    $("#secret").value = made.key;
    $("#made-expiry").textContent = expiry(made.expires);
    $("#copy").textContent = "Copy";
    $("#made").showModal();
    $("#secret").select();
    form.reset();
    previewExpiry();
    refresh();
  } catch (error) {
    report(error);
  }
  isMaking = false;
}

function copy() {
  $("#secret").select();
  // Unlike `navigator.clipboard`, this is there on a page that came by plain HTTP.
  $("#copy").textContent = document.execCommand("copy") ? "Copied" : "Copy it by hand";
}

export async function loadKeys() {
  let outage;
  const unlisted = (error) => void (outage = error);
  const [keys, listed] = await Promise.all([list("keys").catch(listing.fail), list("tenants").catch(unlisted)]);
  const byName = new Map(listed?.map((tenant) => [tenant.name, tenant]));
  const rows = keys.map((key) => ({ ...key, owner: listed && (byName.get(key.tenant) ?? null) }));
  listing.fill(rows.reverse().sort((a, b) => rank(a) - rank(b)));
  if (outage) throw outage;
  tenants = listed;
  suggest();
}

form.addEventListener("submit", make);
form.elements.tenant.addEventListener("input", suggest);
form.elements.expires.addEventListener("input", previewExpiry);
$("#copy").addEventListener("click", copy);
$("#made").addEventListener("close", () => ($("#secret").value = ""));
previewExpiry();
