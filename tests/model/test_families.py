"""Log-probabilities that llama.cpp gives for tiny random models, which pin down what each setting means."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.support.backends import all_logits, cpu, plan_of, reference
from tests.support.models import FAMILY_MODELS, TinyModel

MODELS = FAMILY_MODELS | {
    "linear scaling": TinyModel(
        Type.F32, width=96, settings={"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}
    ),
    "rope_freqs, tied": TinyModel(Type.F32, width=96, tied=True, tensors={"rope_freqs.weight": np.linspace(1, 8, 8)}),
}
EXPECTED = {
    "linear scaling": {198: -3.489, 112: -3.673, 131: -3.737, 20: -3.848},
    "rope_freqs, tied": {277: -0.081, 114: -4.660, 14: -4.932, 243: -5.223},
    "qwen2": {164: -3.389, 154: -3.677, 281: -3.961, 65: -4.188},
    "yarn": {164: -3.574, 13: -3.745, 154: -3.746, 207: -4.075},
    "qwen3": {28: -0.893, 277: -0.924, 52: -3.098, 191: -3.731},
    "gemma2": {277: -0.887, 243: -3.140, 161: -3.462, 226: -3.557},
    "gemma3": {231: -3.518, 79: -3.557, 188: -3.958, 97: -3.963},
    "phi3": {131: -3.644, 33: -3.836, 251: -3.863, 198: -3.982},
    "starcoder2": {127: -3.308, 284: -3.398, 280: -3.771, 1: -3.827},
    "mixtral": {188: -3.351, 255: -3.562, 153: -3.740, 230: -3.767},
    "qwen3moe": {167: -3.662, 131: -3.764, 176: -3.991, 271: -4.041},
}
EXPECTED["mixtral, expert by expert"] = EXPECTED["mixtral"]


@pytest.mark.parametrize("make", [reference, cpu])
@pytest.mark.parametrize("name", MODELS)
def test_log_probabilities_match_llama_cpp(tmp_path, make, name):
    with make(plan_of(MODELS[name].write(tmp_path / "model.gguf"))) as backend:
        logits = all_logits(backend, list(range(1, 280, 4)))[-1]
    log_probabilities, expected = logits - np.logaddexp.reduce(logits), EXPECTED[name]
    limit = 5e-3 if name.startswith("gemma") else 2e-3  # llama.cpp looks GELU up in a table of halves
    assert {token: log_probabilities[token] for token in expected} == pytest.approx(expected, abs=limit)


@pytest.mark.parametrize("name", ["gemma3", "qwen3moe"])
def test_a_server_slides_its_window_over_a_family(serve, name):
    answer = serve("-c", 48, model=FAMILY_MODELS[name]).complete(
        prompt=list(range(5, 45)), n_predict=30, ignore_eos=True
    )
    assert (answer["tokens_predicted"], answer["truncated"]) == (30, True)
