// Streams one prompt from two backends, side by side.

import { chat } from "./api.js";
import { backendsOf } from "./backends.js";
import { $, html, show } from "./dom.js";
import { count, duration, short } from "./format.js";

/** Chunks that come this soon after the first were generated before it came. */
const TOGETHER_MS = 5;

const form = $("#ask");
const { prompt, max_tokens, temperature, send, stop } = form.elements;
const sides = ["Left", "Right"].map(side);

function side(label) {
  const parts = {
    choice: html("select", { "aria-label": `${label} backend` }),
    reasoning: html("pre", { class: "reasoning", dir: "auto" }),
    text: html("pre", { class: "text", dir: "auto" }),
    problem: html("p", { class: "problem", role: "alert" }),
    figures: html("dl"),
  };
  $("#replies").append(html("article", { class: "card", "aria-label": `${label} reply` }, Object.values(parts)));
  return parts;
}

/** Resolves to the reply's reasoning, text and finish reason, or to `null` if it did not finish. */
async function stream({ choice, reasoning, text, problem, figures }, request, signal) {
  for (const part of [reasoning, text, problem]) part.replaceChildren();
  const [model, backend] = JSON.parse(choice.value);
  const began = performance.now();
  let first, last, tokens, finish;
  let [chunks, laterChunks] = [0, 0];
  function measure() {
    const all = {
      "First token": duration((first - began) / 1000),
      "Tokens a second": short((tokens * (laterChunks / chunks || NaN) * 1000) / (last - first)),
      Tokens: count(tokens),
      Finish: finish ?? "…",
    };
    show(
      figures,
      Object.entries(all).map(([label, it]) => html("div", {}, html("dt", {}, label), html("dd", {}, it))),
    );
  }
  measure();
  try {
    for await (const { choices, usage } of chat(backend, { ...request, model }, signal)) {
      const { content, reasoning_content } = choices[0]?.delta ?? {};
      if (content || reasoning_content) {
        last = performance.now();
        first ??= last;
        chunks += 1;
        if (last - first > TOGETHER_MS) laterChunks += 1;
      }
      if (content) text.append(content);
      if (reasoning_content) reasoning.append(reasoning_content);
      tokens = usage?.completion_tokens ?? tokens;
      finish = choices[0]?.finish_reason ?? finish;
      measure();
    }
    return { reasoning: reasoning.textContent, text: text.textContent, finish };
  } catch (error) {
    finish = signal.aborted ? "stopped" : "error";
    if (!signal.aborted) problem.textContent = error.message;
    measure();
    return null;
  }
}

/** Marks `part` of both replies from where they differ, and returns the number of that character. */
function markParting(part, replies) {
  const [left, right] = replies.map((reply) => [...reply[part]]);
  const parting = [...left, null].findIndex((character, index) => character !== right[index]);
  [left, right].forEach((characters, index) => {
    const rest = html("mark", {}, characters.slice(parting).join(""));
    sides[index][part].replaceChildren(characters.slice(0, parting).join(""), rest);
  });
  return count(parting + 1);
}

/** Marks each difference, and returns the verdict. */
function compare(replies, isSampled) {
  const [left, right] = replies;
  if (!left || !right) return "The replies did not both finish.";
  const found = [];
  if (left.reasoning !== right.reasoning) {
    found.push(`The reasoning parts at character ${markParting("reasoning", replies)}.`);
  }
  if (left.text !== right.text) found.push(`The replies part at character ${markParting("text", replies)}.`);
  if (left.finish !== right.finish) {
    for (const { figures } of sides) {
      const finish = figures.lastChild.lastChild;
      finish.replaceChildren(html("mark", {}, finish.textContent));
    }
    found.push(`The finish reasons differ: ${left.finish} and ${right.finish}.`);
  }
  if (!found.length) return "The replies are the same.";
  if (isSampled) found.push("Above temperature 0, even one backend's replies differ.");
  return found.join(" ");
}

function setBusy(isBusy) {
  const hadFocus = [send, stop].includes(document.activeElement);
  for (const control of [send, ...sides.map(({ choice }) => choice)]) control.disabled = isBusy;
  stop.disabled = !isBusy;
  if (hadFocus) (isBusy ? stop : send).focus();
}

async function ask(event) {
  event.preventDefault();
  const request = {
    messages: [{ role: "user", content: prompt.value }],
    max_tokens: max_tokens.valueAsNumber,
    temperature: temperature.valueAsNumber,
  };
  const asking = new AbortController();
  stop.onclick = () => asking.abort();
  setBusy(true);
  $("#verdict").textContent = "";
  const replies = await Promise.all(sides.map((it) => stream(it, request, asking.signal)));
  $("#verdict").textContent = compare(replies, request.temperature > 0);
  setBusy(false);
}

export function drawPlayground({ models }) {
  const pairs = models.filter((it) => it.can_chat).flatMap((model) => backendsOf(model).map((it) => [model.name, it]));
  const values = pairs.map((pair) => JSON.stringify(pair));
  sides.forEach(({ choice }, index) => {
    const chosen = values.includes(choice.value) ? choice.value : (values[index] ?? values[0]);
    show(
      choice,
      pairs.map(([model, backend], at) => html("option", { value: values[at] }, `${backend} · ${model}`)),
    );
    if (choice.value !== chosen) choice.value = chosen;
  });
  form.hidden = $("#replies").hidden = !pairs.length;
  show($("#playground > .problem"), !pairs.length && "No model of this gateway can chat.");
}

form.addEventListener("submit", ask);
prompt.addEventListener(
  "keydown",
  ({ key, ctrlKey, metaKey }) => key === "Enter" && (ctrlKey || metaKey) && send.click(),
);
