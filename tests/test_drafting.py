"""Drafting and the quantized cache over HTTP, on the real back end."""

from dataclasses import replace

import numpy as np
import pytest

from llamasrv.errors import ModelError
from tests.support.models import TinyModel

# Few tokens to choose from, so that the text repeats itself.
NARROW = {"prompt": "the and", "n_predict": 150, "logit_bias": [[token, 30] for token in (260, 261, 262)]}
REQUESTS = [
    NARROW,
    NARROW | {"temperature": 0.3, "seed": 1, "n_probs": 3},
    NARROW | {"temperature": 0.5, "seed": 2, "repeat_penalty": 1.02, "mirostat": 2},
    NARROW | {"temperature": 0.4, "seed": 3, "stop": ["abcab", "cbacb"]},
]


def outcome(answer):
    names = ("tokens", "content", "stop_type", "tokens_cached", "truncated", "completion_probabilities")
    return {name: answer.get(name) for name in names}


@pytest.mark.parametrize("flags", [(), ("-ctk", "q8_0", "-ctv", "q8_0")])
def test_lookup_changes_no_token_or_probability_alone_or_in_company(serve, flags):
    plain, drafting = serve("-c", 64, "--draft-max", 0, *flags), serve("-c", 64, *flags)
    expected = [plain.complete(**request) for request in REQUESTS]
    assert not any("draft_n" in answer["timings"] for answer in expected)
    alone = [drafting.complete(**request) for request in REQUESTS]
    assert all(answer["timings"]["draft_n"] >= answer["timings"]["draft_n_accepted"] > 0 for answer in alone[:2])
    assert list(map(outcome, alone)) == list(map(outcome, expected))
    assert list(map(outcome, drafting.complete_together(REQUESTS[:3]))) == list(map(outcome, expected[:3]))


def test_a_stream_gets_one_event_for_each_drafted_token(server):
    *chunks, last = server.stream(**NARROW, temperature=0)
    assert last["timings"]["draft_n_accepted"] > 0
    assert [chunk["tokens_predicted"] for chunk in chunks] == list(range(1, 151))


def test_a_draft_model_changes_no_token(serve, tmp_path):
    """Only the large model's first layer has any effect, so the small one, which is that layer, guesses right."""
    table, output = np.random.default_rng(0).normal(size=(2, len(TinyModel().vocabulary), 64))
    norm = {"output_norm.weight": np.ones(64), "token_embd.weight": table, "output.weight": output}
    small = TinyModel(layers=1, tensors=norm)
    idle = {f"blk.{i}.{name}.weight": np.zeros((64, 96)) for i in range(1, 9) for name in ("attn_output", "ffn_down")}
    large, fields = replace(small, layers=9, tensors=norm | idle), {"n_predict": 40, "temperature": 0.5, "seed": 1}
    expected = serve("--draft-max", 0, model=large).complete("the", **fields)
    drafted = serve("-md", small.write(tmp_path / "small.gguf"), model=large).complete("the", **fields)
    assert outcome(drafted) == outcome(expected)
    assert drafted["timings"]["draft_n_accepted"] > 15


def test_a_draft_model_that_cannot_serve_is_named(serve, tmp_path):
    with pytest.raises(ModelError, match=r"draft model .*small\.gguf: architecture 'mamba'"):
        serve("-md", TinyModel(architecture="mamba").write(tmp_path / "small.gguf"))
    with pytest.raises(ModelError, match=r"draft model .*small\.gguf has another vocabulary"):
        serve("-md", TinyModel(markers=tuple(f"<{i}>" for i in range(400))).write(tmp_path / "small.gguf"))
