// The figures at the foot of the page.

import { $, element } from "./dom.js";

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
let frame;

function show(id, figure, unit) {
  $(id).replaceChildren(element("b", {}, figure), " ", unit);
}

function showSpeed(id, perSecond, count) {
  show(id, perSecond < 100 ? perSecond.toFixed(1) : whole(perSecond), "tok/s");
  $(id).append(element("span", { className: "detail" }, ` · ${whole(count)} ${count === 1 ? "token" : "tokens"}`));
}

function drawTimings(timings) {
  showSpeed("#generation-speed", timings.predicted_per_second, timings.predicted_n);
  showSpeed("#prompt-speed", timings.prompt_per_second, timings.prompt_n);
  show("#cache-hits", whole(timings.cache_n), `of ${whole(timings.cache_n + timings.prompt_n)}`);
}

/** Tokens can come much faster than frames. */
export function showTimings(timings) {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(() => drawTimings(timings));
}

function slotLight({ id, is_processing, next_token }) {
  const state = is_processing ? `busy, ${whole(next_token[0].n_decoded)} tokens generated` : "idle";
  return element("i", { className: is_processing ? "busy" : "", title: `Slot ${id}: ${state}` });
}

export function showSlots(slots) {
  $("#slots-meter").hidden = !slots.length;
  show("#slots-busy", whole(slots.filter((slot) => slot.is_processing).length), `of ${slots.length} busy`);
  $("#slots").replaceChildren(...slots.map(slotLight));
}
