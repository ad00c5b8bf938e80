// The sampler settings. Only those that the user has changed are sent, so the rest stay the server's.

import { $, element } from "./dom.js";

const RIVALS = 5;
const NUMBERS = [
  { name: "temperature", label: "Temperature", slider: { min: 0, max: 2, step: 0.05 } },
  { name: "top_k", label: "Top-k", slider: { min: 0, max: 100, step: 1 } },
  { name: "top_p", label: "Top-p", slider: { min: 0, max: 1, step: 0.01 } },
  { name: "min_p", label: "Min-p", slider: { min: 0, max: 1, step: 0.01 } },
  { name: "repeat_penalty", label: "Repeat penalty", slider: { min: 1, max: 2, step: 0.01 } },
  { name: "n_predict", label: "Max tokens", unset: { value: -1, word: "no limit" } },
  { name: "seed", label: "Seed", unset: { value: 2 ** 32 - 1, word: "random" } },
];
const form = $("#sampling");

function numberField({ name, label, slider }) {
  const box = element("input", { type: "number", name, step: "any" });
  const field = element("div", { className: "number" }, element("label", {}, label, box));
  if (slider) {
    // The keyboard has the box, which also takes values past the slider's ends.
    const range = element("input", { type: "range", id: `${name}-slider`, tabIndex: -1, ariaHidden: true, ...slider });
    range.addEventListener("input", () => (box.value = range.value));
    box.addEventListener("input", () => (range.value = box.value || box.defaultValue));
    field.append(range);
  }
  return field;
}

/** A field that the user has edited keeps its value. */
export function setDefaults(params) {
  for (const { name, slider, unset } of NUMBERS) {
    const box = form.elements[name];
    const isUnset = params[name] === unset?.value;
    box.defaultValue = isUnset ? "" : params[name];
    box.placeholder = isUnset ? unset.word : params[name];
    if (slider) $(`#${name}-slider`).defaultValue = params[name];
  }
}

/** Points at the first field that holds no number, if there is one. */
export const settingsAreValid = () => form.reportValidity();

/** How many of the likeliest tokens to ask for at each step. */
export const rivalCount = () => (form.elements.probabilities.checked ? RIVALS : 0);

export function samplingFields() {
  const boxes = NUMBERS.map(({ name }) => form.elements[name]);
  const changed = boxes.filter((box) => box.value && box.value !== box.defaultValue);
  const fields = Object.fromEntries(changed.map((box) => [box.name, box.valueAsNumber]));
  const stop = form.elements.stop.value.split("\n").filter(Boolean);
  return stop.length ? { ...fields, stop: stop.map((text) => text.replaceAll("\\n", "\n")) } : fields;
}

export function setUpSettings() {
  const toggle = $("#settings-toggle");
  $("#numbers").append(...NUMBERS.map(numberField));
  toggle.addEventListener("click", () => (toggle.ariaExpanded = toggle.ariaExpanded !== "true"));
  form.addEventListener("invalid", () => (toggle.ariaExpanded = true), { capture: true });
}
