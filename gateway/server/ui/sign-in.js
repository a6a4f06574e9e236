// The form for those who are not signed in, and signing out.

import { report } from "./actions.js";
import { call, hasKey, setKey } from "./api.js";
import { $, show } from "./dom.js";

const form = $("#sign-in");

/** The gateway leaves the cause of a failed sign-in in a cookie. */
function takeProblem() {
  const [, problem] = /(?:^|; )roundhouse_problem=([^;]+)/.exec(document.cookie) ?? [];
  if (problem) document.cookie = "roundhouse_problem=; Path=/ui; Max-Age=0";
  return problem && `The sign-in failed: ${decodeURIComponent(problem)}.`;
}

export async function askToSignIn() {
  show($("#sign-in .problem"), hasKey() ? "The gateway did not accept that key." : takeProblem());
  setKey(null);
  const ways = await fetch("/ui/ways-in")
    .then((response) => response.json())
    .catch(() => ({ admin_key: true }));
  $("#by-provider").hidden = !ways.oidc;
  $("#by-key").hidden = !ways.admin_key;
  $("#by-key button").className = ways.oidc ? "" : "primary";
  form.hidden = false;
  (ways.oidc ? $("#by-provider") : form.elements.key).focus();
}

/** `signedIn` is called when a key has been entered. */
export function onKey(signedIn) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    setKey(form.elements.key.value.trim());
    form.reset();
    signedIn();
  });
}

$("#sign-out").addEventListener("click", async () => {
  try {
    if (!hasKey()) await call("DELETE", "session");
  } catch (error) {
    if (error.status !== 401) return report(error);
  }
  setKey(null);
  location.reload();
});
