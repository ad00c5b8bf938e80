"""Log-probabilities that llama.cpp gives for tiny random models, which pin down what each setting means."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.support.backends import all_logits, cpu, plan_of, reference
from tests.support.models import TinyModel

CASES = {
    "qwen2": (
        {"architecture": "qwen2", "biases": True, "settings": {"rope.freq_base": 1e6}},
        {164: -3.389, 154: -3.677, 281: -3.961, 65: -4.188},
    ),
    "linear scaling": (
        {"settings": {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}},
        {198: -3.489, 112: -3.673, 131: -3.737, 20: -3.848},
    ),
    "rope_freqs and tied embeddings": (
        {"tied": True, "tensors": {"rope_freqs.weight": np.linspace(1, 8, 8)}},
        {277: -0.081, 114: -4.660, 14: -4.932, 243: -5.223},
    ),
}


@pytest.mark.parametrize("make", [reference, cpu])
@pytest.mark.parametrize("name", CASES)
def test_log_probabilities_match_llama_cpp(tmp_path, make, name):
    changes, expected = CASES[name]
    with make(plan_of(TinyModel(Type.F32, width=96, **changes).write(tmp_path / "model.gguf"))) as backend:
        logits = all_logits(backend, list(range(1, 280, 4)))[-1]
    log_probabilities = logits - np.logaddexp.reduce(logits)
    assert {token: log_probabilities[token] for token in expected} == pytest.approx(expected, abs=2e-3)
