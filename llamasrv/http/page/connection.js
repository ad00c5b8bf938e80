// Keeps in touch with the server: waits for its model, asks for its key, and watches its slots.

import { get, hasKey, setKey } from "./api.js";
import { $ } from "./dom.js";
import { showSlots } from "./meters.js";
import { setDefaults } from "./settings.js";

const POLL_MS = 2000;
let props = null;
let timer;
let latest = Promise.resolve();

function showTrouble(message, needsKey = false) {
  $("#banner").hidden = !message;
  if ($("#trouble").textContent !== message) $("#trouble").textContent = message; // or it is read aloud again
  $("#unlock").hidden = !needsKey;
  if (needsKey) $("#key").select();
}

async function poll() {
  clearTimeout(timer);
  try {
    if (!props) {
      props = await get("props");
      const { params, n_ctx } = props.default_generation_settings;
      $("#model").textContent = `${props.model_alias} · ${n_ctx.toLocaleString("en")}-token context`;
      setDefaults(params);
    }
    if (props.endpoint_slots) showSlots(await get("slots"));
    else await get("health");
    showTrouble("");
  } catch (error) {
    props = null; // it may come back with another model
    showSlots([]);
    if (error.status === 401) return showTrouble(hasKey() ? error.message : "This server needs an API key", true);
    showTrouble(error.message);
  }
  if (!document.hidden) timer = setTimeout(refresh, POLL_MS); // each poll is a line in the server's log
}

/** Polls take turns, so that an old answer never replaces a newer one. */
export function refresh() {
  latest = latest.then(poll);
}

export function connect() {
  $("#unlock").addEventListener("submit", (event) => {
    event.preventDefault();
    setKey($("#key").value.trim());
    refresh();
  });
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  refresh();
}
