// Buttons that change something at the gateway: they ask first, and say when it failed.

import { call } from "./api.js";
import { $, html } from "./dom.js";

/** Has the page that is open read its data again. */
export const refresh = () => dispatchEvent(new Event("stale"));

/** The second click of a double click lands on whatever the first has put in its place. */
const isRepeat = (click) => click.detail > 1;

export function report(error) {
  $("#failure-reason").textContent = error.message;
  $("#failure").showModal();
}

function confirmed(verb, subject, effect) {
  const dialog = $("#question");
  $("#question-title").textContent = `${verb} ${subject}?`;
  $("#question-effect").textContent = effect;
  $("#question .danger").textContent = verb;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

/** `subject` must tell its row from all others. With an `effect` to warn of, the button asks before it acts. */
export function action(verb, subject, method, path, effect) {
  async function click(event) {
    if (isRepeat(event)) return;
    if (effect && !(await confirmed(verb, subject, effect))) return;
    await call(method, path).catch(report);
    refresh();
  }
  return html("button", { "aria-label": `${verb} ${subject}`, "data-subject": subject, click }, verb);
}

$("#question").addEventListener("click", (event) => isRepeat(event) && event.preventDefault());
