"""One user of a chat model: what drafting gains and costs, a cached prompt's first token, and Python's share."""

import argparse
import inspect
import shlex
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.server import LLAMASRV, Server, launch

_TIMED = shlex.join([sys.executable, "-m", "benchmarks.timed_server"])
_MANUAL = Path(__file__).parents[1] / "docs/api.md"
_LETTER = (
    "Dear Committee, thank you for your letter of 3 March. I am sorry to say that the roof of the village hall is in "
    "a worse state than we feared, and that the money set aside last year will cover less than half of the repair. "
    "The builder found rot in two of the beams above the stage, and water has reached the wiring in the kitchen. I "
    "suggest that we meet next week to decide whether to borrow the rest or to close the hall until the summer fair. "
    "In the meantime the playgroup has agreed to move to the school, and the choir will rehearse in the church."
)


def _chat(request: str, opening: str = "") -> str:
    return f"<|im_start|>user\n{request}<|im_end|>\n<|im_start|>assistant\n{opening}"


def _cases() -> dict[str, dict[str, Any]]:
    code = inspect.getsource(launch)
    renaming = f"Rewrite this code, renaming `launch` to `start`:\n```python\n{code}```"
    redating = f"Rewrite this letter, changing the date to 9 April:\n{_LETTER}"
    return {
        "rewriting code": {"prompt": _chat(renaming, "```python\n@contextmanager\ndef start("), "temperature": 0},
        "rewriting text": {
            "prompt": _chat(redating, "Dear Committee, thank you for your letter of 9"),
            "temperature": 0,
        },
        "a new story": {"prompt": _chat("Write a long story about a fox."), "seed": 1, "ignore_eos": True},
        "new code": {"prompt": _chat("Write a Python class for a queue of limited size, with tests."), "seed": 1},
    }


def _drafting(drafting: Server, plain: Server, rounds: int) -> None:
    for name, fields in _cases().items():
        ratios = []
        for _ in range(rounds):
            with_drafts, without = (s.post("/completion", fields | {"n_predict": 200}) for s in (drafting, plain))
            if with_drafts["content"] != without["content"]:
                raise SystemExit(f"drafting changed the output of {name}")
            timings = with_drafts["timings"]
            ratios.append(without["timings"]["predicted_ms"] / timings["predicted_ms"])
        counts = f"{timings.get('draft_n_accepted', 0)} of {timings.get('draft_n', 0)} guesses kept"
        print(f"{name}: {statistics.median(ratios):.2f} times undrafted; {counts}, {timings['predicted_n']} tokens")


def _first_token(server: Server, rounds: int) -> None:
    text = server.post("/tokenize", {"content": _MANUAL.read_text()})["tokens"][:2000]
    fields = {"prompt": server.post("/detokenize", {"tokens": text})["content"], "ignore_eos": True}
    ratios = []
    for _ in range(4 * rounds):
        step = server.post("/completion", fields | {"n_predict": 9})["timings"]["predicted_ms"] / 8
        began = time.perf_counter()
        server.post("/completion", fields | {"n_predict": 1})
        ratios.append(1000 * (time.perf_counter() - began) / step)
    print(f"first token of a cached 2,000-token prompt: {statistics.median(ratios):.2f} decode steps at that depth")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model that uses ChatML")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--draft", help="a smaller model to draft with, beside lookup")
    args = parser.parse_args()
    flags = ("-m", args.model, *(("-md", args.draft) if args.draft else ()))
    with launch(LLAMASRV, *flags) as drafting, launch(LLAMASRV, "-m", args.model, "--draft-max", 0) as plain:
        _drafting(drafting, plain, args.rounds)
        _first_token(plain, args.rounds)
    with launch(_TIMED, "-m", args.model, "--draft-max", 0) as timed:
        for _ in range(args.rounds):
            timed.post("/completion", {"prompt": "Once", "n_predict": 128, "ignore_eos": True})
        time.sleep(0.1)
        shares = [line["share"] for line in timed.log() if line["message"] == "python share"]
    print(f"outside the compiled step: {statistics.median(shares):.1%} of decoding")


if __name__ == "__main__":
    main()
