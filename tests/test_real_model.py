"""The README's command, on a model that knows something."""

import pytest

from llamasrv.errors import ModelError
from llamasrv.hub.fetch import fetch_model
from tests.support.server import Command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 120
FILLER = (
    "We set out at dawn and walked along the coast. The wind was cold, the gulls were loud, and the path was steep. "
    "At noon we ate bread and cheese on a rock. In the evening we reached a small town, found an inn beside the "
    "harbour, and sat by the fire until our boots were dry. "
)


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    try:
        fetch_model(MODEL)
    except ModelError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    flags = ("-hf", MODEL, "-c", WINDOW, "--embedding", "--pooling", "mean")
    with Command(tmp_path_factory.mktemp("smol"), *flags) as command:
        yield command.ready()


def test_it_knows_the_capital_of_france(smol):
    prompt = "The capital of France is"
    whole = smol.complete(prompt)["content"]
    assert "Paris" in whole
    assert "".join(event["content"] for event in smol.stream(prompt, n_predict=4, temperature=0)) == whole


def test_it_ends_its_turn(smol):
    # Without a system message, stopping and going on are nearly tied.
    prompt = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    prompt += "<|im_start|>user\nWhat is the capital of Italy?<|im_end|>\n<|im_start|>assistant\n"
    answer = smol.complete(prompt, n_predict=60, ignore_eos=False)
    assert (answer["stop_type"], "Rome" in answer["content"], "<|" in answer["content"]) == ("eos", True, False)


def test_it_sees_the_far_end_of_its_window(smol):
    recalled = f'Our boat was named "Crimson Otter". {FILLER}We talked of our boat, which was named "'
    assert WINDOW * 2 // 3 < len(smol.tokenize(recalled)) < WINDOW - 10
    answer = smol.complete(FILLER * 3 + recalled, n_predict=6)
    assert answer["truncated"]
    assert "Crimson Otter" in answer["content"]


def test_sentences_of_one_meaning_have_the_nearer_embeddings(smol):
    texts = ["The cat sleeps on the sofa.", "A kitten naps on the couch.", "int main(void) { return 0; }"]
    cat, *others = (item["embedding"][0] for item in smol.post("/embedding", content=texts))
    kitten, program = (sum(x * y for x, y in zip(cat, other, strict=True)) for other in others)
    assert kitten > program
