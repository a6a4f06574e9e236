// The form that makes a key, and the dialog that changes one.

import { refresh, report, savedBy } from "./actions.js";
import { call, now } from "./api.js";
import { $, html, show } from "./dom.js";
import { fromNow, time } from "./format.js";
import { changesIn, fillForm, quotaFields } from "./quota.js";
import { isAtLeast, me, ownTenant } from "./user.js";

const MOST_SUGGESTIONS = 20;

const form = $("#new-key");
const dialog = $("#key-dialog");
let tenants = [];
let editedId;
/** A disabled button would lose the focus. */
let isMaking = false;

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
  const order = changesIn(form);
  if (!me.operator) order.tenant = ownTenant().name;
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

/** Fits the form to the user's role. `listed` are the tenants that an operator can choose from. */
export function fitKeyForm(listed) {
  const { tenant, owner } = form.elements;
  tenant.closest("label").hidden = tenant.disabled = !me.operator;
  owner.closest("label").hidden = !isAtLeast("admin");
  owner.placeholder = me.subject ? "The team, or “me”" : "The team";
  tenants = listed ?? tenants;
  suggest();
}

export function editKey(key) {
  editedId = key.id;
  $("#key-dialog-title").textContent = `Change ${key.name || key.id}`;
  fillForm(dialog.querySelector("form"), key);
  dialog.showModal();
}

$("#new-key-quota").append(...quotaFields("", "Default"));
$("#key-quota").append(...quotaFields("", "Default"));
savedBy(dialog, (edited) => call("PATCH", `keys/${editedId}`, changesIn(edited)));
form.addEventListener("submit", make);
form.elements.tenant.addEventListener("input", suggest);
form.elements.expires.addEventListener("input", previewExpiry);
$("#copy").addEventListener("click", copy);
$("#made").addEventListener("close", () => ($("#secret").value = ""));
previewExpiry();
