// What the modes share: a button that runs and stops, a line for how it went, and one for errors.

import { stream } from "./api.js";
import { refresh } from "./connection.js";
import { $ } from "./dom.js";
import { showTimings } from "./meters.js";
import { followEnd } from "./scrolling.js";
import { samplingFields, settingsAreValid } from "./settings.js";

let metered = null;

export class Runner {
  #stopper = null;
  #scrollToEnd;

  /** `start` is called when the user asks for a run. */
  constructor(panel, start) {
    this.form = $("form", panel);
    this.#scrollToEnd = followEnd($(".scroller", panel));
    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.#stopper && settingsAreValid()) start();
    });
    this.form.elements.run.addEventListener("click", (event) => {
      if (!this.#stopper) return;
      event.preventDefault();
      this.#stopper.abort();
    });
    document.addEventListener("keydown", (event) => {
      if (panel.hidden || event.isComposing) return;
      if (event.key === "Escape") this.#stopper?.abort();
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) this.form.requestSubmit();
    });
  }

  report(status, error = "") {
    $("[role=status]", this.form).textContent = status;
    $("[role=alert]", this.form).textContent = error;
  }

  /** `take` is given each event, and returns why the answer ended once it knows. */
  async run(path, fields, take) {
    const button = this.form.elements.run;
    const label = button.textContent;
    const body = { ...samplingFields(), timings_per_token: true, return_progress: true, ...fields };
    this.#stopper = new AbortController();
    metered = this;
    button.textContent = "Stop";
    this.report("Waiting…");
    this.#scrollToEnd();
    try {
      this.report(await this.#read(stream(path, body, this.#stopper.signal), take));
    } catch (error) {
      if (this.#stopper.signal.aborted) this.report("Stopped");
      else this.report("", error.message);
    }
    this.#stopper.abort();
    this.#stopper = null;
    button.textContent = label;
    refresh();
  }

  async #read(events, take) {
    let ending = null;
    let lastStatus = null;
    for await (const event of events) {
      const progress = event.prompt_progress;
      const status = progress ? `Reading ${Math.floor((100 * progress.processed) / progress.total)}%` : "Writing…";
      if (!lastStatus) refresh(); // the task has its slot now
      if (status !== lastStatus) this.report((lastStatus = status));
      if (event.timings && metered === this) showTimings(event.timings);
      ending = take(event) ?? ending;
    }
    if (!ending) throw new Error("The answer was cut off");
    return ending;
  }
}
