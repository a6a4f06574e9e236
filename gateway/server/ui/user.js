// Who is signed in, and in which of their tenants they are working.

import { remembered, withQuery } from "./api.js";

const STORED = "roundhouse-tenant";
const RANKS = ["member", "admin", "operator"];

/** The answer of /admin/me. It is `null` until the gateway has let us in. */
export let me = null;

export const setMe = (given) => (me = given);

let chosen = remembered((storage) => storage.getItem(STORED));

export function chooseTenant(name) {
  chosen = name;
  remembered((storage) => storage.setItem(STORED, name));
}

/** It has a `name` and a `role`. There is none for somebody who is in no tenant. */
export const ownTenant = () => me?.tenants.find(({ name }) => name === chosen) ?? me?.tenants[0];

export const isAtLeast = (role) => RANKS.indexOf(me?.operator ? "operator" : ownTenant()?.role) >= RANKS.indexOf(role);

/** A path for what they may see: all tenants for an operator, and otherwise the chosen one. */
export const scoped = (path, parameters = {}) =>
  withQuery(path, me.operator ? parameters : { ...parameters, tenant: ownTenant().name });
