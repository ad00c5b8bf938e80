// The chat, over /v1/chat/completions.

import { $, element } from "./dom.js";
import { Output } from "./output.js";
import { Runner } from "./runner.js";
import { rivalCount, settingsAreValid } from "./settings.js";

const ENDINGS = { length: "Reached the token limit" };

/** A message and its answer. */
class Turn {
  #unshown = [];
  answer = new Output(this.#unshown);
  reasoning = new Output(this.#unshown);
  #thoughts = element("details", { open: true, hidden: true }, element("summary", {}, "Reasoning"));

  constructor(question) {
    this.question = question;
    this.#thoughts.append(this.reasoning.node);
    const user = element("p", { className: "user" }, question);
    const assistant = element("div", { className: "assistant" }, this.#thoughts, this.answer.node);
    this.node = element("article", {}, user, assistant);
  }

  get messages() {
    return [
      { role: "user", content: this.question },
      { role: "assistant", content: this.answer.text },
    ];
  }

  add({ delta, logprobs }) {
    if (delta.reasoning_content) this.#thoughts.hidden = false;
    this.reasoning.add(delta.reasoning_content, logprobs?.content);
    this.answer.add(delta.content);
  }
}

export function setUpChat() {
  const runner = new Runner($("#chat"), () => {
    const question = message.value;
    message.value = "";
    ask(question);
  });
  const { message, retry, clear } = runner.form.elements;
  const turns = [];

  function takeBack() {
    turns.at(-1).node.remove();
    return turns.pop().question;
  }

  async function ask(content) {
    const system = $("#system").value.trim() ? [{ role: "system", content: $("#system").value }] : [];
    const messages = [...system, ...turns.flatMap((turn) => turn.messages), { role: "user", content }];
    const probabilities = rivalCount() ? { logprobs: true, top_logprobs: rivalCount() } : {};
    const turn = new Turn(content);
    turns.push(turn);
    $("#turns").append(turn.node);
    retry.disabled = clear.disabled = true;
    await runner.run("v1/chat/completions", { messages, ...probabilities }, ({ choices: [choice] }) => {
      if (choice) turn.add(choice);
      if (choice?.finish_reason) return ENDINGS[choice.finish_reason] ?? "Finished";
    });
    // A message that got no answer goes back in the box, to be edited or sent again.
    if (!turn.answer.text && !turn.reasoning.text) {
      message.value = [takeBack(), message.value].filter(Boolean).join("\n");
    }
    retry.disabled = clear.disabled = !turns.length;
  }

  message.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    runner.form.requestSubmit();
  });
  retry.addEventListener("click", () => {
    if (!settingsAreValid()) return;
    runner.form.elements.run.focus();
    ask(takeBack());
  });
  clear.addEventListener("click", () => {
    while (turns.length) takeBack();
    retry.disabled = clear.disabled = true;
    runner.report("");
    message.focus();
  });
}
