// Lists, makes and revokes the stored keys.

import { action, refresh, report } from "./actions.js";
import { call, list, now } from "./api.js";
import { $, html, show } from "./dom.js";
import { time } from "./format.js";
import { table } from "./table.js";
import { badge, name, note, rates } from "./widgets.js";

const MOST_SUGGESTIONS = 20;

const form = $("#new-key");
let tenants = [];
/** A disabled button would lose the focus. */
let isMaking = false;

function state({ revoked, expires }) {
  if (revoked) return [badge("Revoked", "bad"), note(time(revoked))];
  return expires && new Date(expires) <= now() ? badge("Expired", "warn") : badge("Active", "good");
}

function revoke({ id, name, tenant }) {
  const effect = `${name || "This key"}, of the tenant ${tenant}, stops working on every replica. This cannot be undone.`;
  return action("Revoke", id, "DELETE", `keys/${id}`, effect);
}

const listing = table($("#key-list"), {
  noun: "keys",
  none: "No key has been made yet.",
  words: (it) => [it.name, it.id, it.tenant],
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

async function make(event) {
  event.preventDefault();
  if (isMaking) return;
  const given = [...form.querySelectorAll("input")].filter(({ value }) => value);
  const order = Object.fromEntries(
    given.map(({ name, type, value }) => [name, type === "number" ? Number(value) : value]),
  );
  isMaking = true;
  try {
    $("#secret").value = (await (await call("POST", "keys", order)).json()).key;
    $("#copy").textContent = "Copy";
    $("#made").showModal();
    $("#secret").select();
    form.reset();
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
  const keys = await list("keys").catch(listing.fail);
  listing.fill(keys.reverse());
  tenants = await list("tenants");
  suggest();
}

form.addEventListener("submit", make);
form.elements.tenant.addEventListener("input", suggest);
$("#copy").addEventListener("click", copy);
$("#made").addEventListener("close", () => ($("#secret").value = ""));
