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

/** A button that opens something. `subject` must tell its row from all others. */
export const opener = (verb, subject, open) =>
  html("button", { "aria-label": `${verb} ${subject}`, "data-subject": `${verb} ${subject}`, click: open }, verb);

/** Has a dialog's form call `save`. The dialog stays open, and shows the error, if that fails. */
export function savedBy(dialog, save) {
  const form = dialog.querySelector("form");
  const problem = dialog.querySelector(".problem");
  let isSaving = false;
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (isSaving) return;
    isSaving = true;
    try {
      await save(form);
      dialog.close();
      refresh();
    } catch (error) {
      problem.textContent = error.message;
      problem.scrollIntoView({ block: "nearest" });
    }
    isSaving = false;
  });
  dialog.querySelector(".back").addEventListener("click", () => dialog.close());
  dialog.addEventListener("close", () => (problem.textContent = ""));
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
