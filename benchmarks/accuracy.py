"""Each server's error in log-probabilities, against transformers in float32. Needs torch and transformers.

At every position of a text, it compares the ten tokens that transformers finds likeliest.
"""

import argparse
import statistics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.server import LLAMASRV, Server, launch

_COMPARED, _REPORTED = 10, 256
_TEXT = '''The lighthouse stood on a shelf of rock a mile from the harbour. Its keeper rowed out on Mondays with oil, \
bread and the week's newspapers, and rowed back on Saturdays if the weather let him. In the winter of 1887 it did not, \
and he stayed for 41 days. He kept a careful log of the wind, the birds that struck the glass, and the tins that were \
left in the cupboard. When the relief boat came at last, he asked only whether anyone had fed his cat.

Water boils at a lower temperature on a mountain than at sea level, because the air above it presses down less. \
That is why rice takes longer to cook in La Paz than in Lisbon, and why a pressure cooker saves time in both.

def median(values):
    """Return the middle value of a list, or the mean of the middle two."""
    ordered = sorted(values)
    middle = len(ordered) // 2
    if len(ordered) % 2 == 1:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2

Question: A train leaves at 9:15 and travels 180 kilometres at 72 kilometres an hour. When does it arrive?
Answer: The journey takes 180 / 72 = 2.5 hours, so the train arrives at 11:45.

Dear Committee, thank you for your letter of 3 March. I am sorry to say that the roof of the village hall is in a \
worse state than we feared, and that the money set aside last year will cover less than half of the repair. I suggest \
that we meet next week to decide whether to borrow the rest or to close the hall until the summer fair.
'''


def mean_error(server: Server, tokens: list[int], expected: torch.Tensor) -> float:
    errors = []
    for length, row in enumerate(expected, 1):
        # A token of a whole character is forced, since llama.cpp reports nothing for part of one.
        fields = {"prompt": tokens[:length], "n_predict": 1, "n_probs": _REPORTED, "logit_bias": [[tokens[0], 100]]}
        answer = server.post("/completion", fields)
        got = {entry["id"]: entry["logprob"] for entry in answer["completion_probabilities"][0]["top_logprobs"]}
        errors += [
            abs(got.get(token, min(got.values())) - float(row[token])) for token in row.topk(_COMPARED)[1].tolist()
        ]
    return statistics.fmean(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", help="the model in transformers' format")
    parser.add_argument("models", nargs="+", help="GGUF files of the same model")
    parser.add_argument("--command", action="append", help="a server; may be repeated")
    args = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(args.repository).encode(_TEXT)
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(args.repository, dtype=torch.float32)
        expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    for path in args.models:
        for command in args.command or [LLAMASRV]:
            with launch(command, "-m", path, "-c", 1024, "-np", 1) as server:
                print(f"{mean_error(server, tokens, expected):.4f} over {len(tokens)} positions: {command} -m {path}")


if __name__ == "__main__":
    main()
