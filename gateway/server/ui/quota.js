// The fields for rates, budgets and models, which the forms for keys and tenants share.

import { html } from "./dom.js";

const FIELDS = [
  ["requests_per_minute", "Requests a minute", { type: "number", min: 1 }],
  ["tokens_per_minute", "Tokens a minute", { type: "number", min: 1 }],
  ["max_concurrent", "Open at once", { type: "number", min: 1 }],
  ["tokens_per_day", "Tokens a day", { type: "number", min: 0 }],
  ["tokens_per_month", "Tokens a month", { type: "number", min: 0 }],
  ["cost_per_day", "Cost a day", { type: "number", min: 0, step: "any" }],
  ["cost_per_month", "Cost a month", { type: "number", min: 0, step: "any" }],
  ["models", "Models", { title: "Apart by commas" }],
];

/** An input's name is the path of its setting, such as `per_key.tokens_per_day`. */
export const quotaFields = (prefix, placeholder) =>
  FIELDS.map(([name, label, attributes]) =>
    html("label", {}, label, html("input", { name: prefix + name, placeholder, ...attributes })),
  );

const controls = (form) => [...form.elements].filter((it) => it.name && it.matches("input, select, textarea"));

function textOf(value) {
  if (Array.isArray(value)) return value.join(", ");
  if (value && typeof value === "object") return Object.entries(value).map((pair) => pair.join("=")).join("\n");
  return String(value ?? "");
}

/** Shows `settings` in a form, and remembers them, so that only what is then changed is sent. */
export function fillForm(form, settings) {
  for (const control of controls(form)) {
    control.value = textOf(control.name.split(".").reduce((table, key) => table?.[key], settings));
    control.dataset.before = control.value;
  }
}

function labelsOf(text) {
  const lines = text.split("\n").filter((line) => line.trim());
  return lines.map((line) => {
    const [, name, value] = /^([^=]*)=(.*)$/s.exec(line) ?? [];
    if (!name) throw new Error(`Write each label as NAME=TEXT, and not as “${line}”.`);
    return [name.trim(), value.trim()];
  });
}

function valueOf({ name, type, value, dataset }) {
  if (name === "labels") {
    const gone = labelsOf(dataset.before ?? "").map(([label]) => [label, null]);
    return Object.fromEntries([...gone, ...labelsOf(value)]);
  }
  if (!value.trim()) return null;
  if (name.endsWith("models")) return value.split(",").map((it) => it.trim()).filter(Boolean);
  return type === "number" ? Number(value) : value;
}

/** The settings that have been changed in a form. One that has been emptied is `null`. */
export function changesIn(form) {
  const changes = {};
  for (const control of controls(form).filter(({ value, dataset }) => value !== (dataset.before ?? ""))) {
    const [first, second] = control.name.split(".");
    changes[first] = second ? { ...changes[first], [second]: valueOf(control) } : valueOf(control);
  }
  return changes;
}
