// The dialog that makes or changes a stored tenant.

import { savedBy } from "./actions.js";
import { call } from "./api.js";
import { $, html } from "./dom.js";
import { changesIn, fillForm, quotaFields } from "./quota.js";

const dialog = $("#tenant-dialog");
const form = dialog.querySelector("form");
/** The name of the tenant that is being changed, or `null` for a new one. */
let edited = null;

const INNER = [
  ["per_key", "Each key", "Unless the key has limits of its own. A member cannot give a key more."],
  ["per_member", "Each member", "All keys of one person together."],
  ["per_end_user", "Each end user", "As the field “user” of a request names them."],
];

$("#tenant-quota").append(...quotaFields("", "No limit"));
$("#tenant-inner").append(
  ...INNER.map(([setting, title, hint]) =>
    html(
      "details",
      { "data-setting": setting },
      html("summary", {}, title),
      html("p", {}, hint),
      html("div", { class: "fields", role: "group", "aria-label": title }, quotaFields(`${setting}.`, "No limit")),
    ),
  ),
);

/** Without a tenant, it makes a new one. */
export function editTenant(tenant) {
  edited = tenant?.name ?? null;
  $("#tenant-dialog-title").textContent = tenant ? `Change ${tenant.name}` : "New tenant";
  fillForm(form, tenant);
  form.elements.name.closest("label").hidden = Boolean(tenant);
  for (const part of form.querySelectorAll("details")) part.open = Boolean(tenant?.[part.dataset.setting]);
  dialog.showModal();
}

savedBy(dialog, () =>
  edited === null
    ? call("POST", "tenants", changesIn(form))
    : call("PATCH", `tenants/${encodeURIComponent(edited)}`, changesIn(form)),
);
$("#add-tenant").addEventListener("click", () => editTenant());
