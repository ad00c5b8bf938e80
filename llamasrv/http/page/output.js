// Generated text, tinted by how unlikely its tokens were.

import { element } from "./dom.js";
import { inspectable } from "./inspector.js";

export class Output {
  node = element("span", { className: "output" });
  #unshown;

  /** Outputs of one stream share `unshown`, the tokens whose text has yet to come. */
  constructor(unshown = []) {
    this.#unshown = unshown;
  }

  get text() {
    return this.node.textContent;
  }

  /** Text lags its tokens when one is half a character or may begin a stop, so a piece can stand for several. */
  add(text, tokens = []) {
    this.#unshown.push(...tokens);
    if (!text) return;
    const shown = this.#unshown.splice(0);
    if (!shown.length) return this.node.append(text);
    const piece = element("span", { className: "token" }, text);
    piece.classList.toggle("newline", text.startsWith("\n"));
    piece.style.setProperty("--doubt", 1 - Math.exp(shown.reduce((sum, token) => sum + token.logprob, 0)));
    this.node.append(piece);
    inspectable(piece, shown);
  }
}
