"""A back end may blank all but the highest logits of the rows that are shortlisted."""

import numpy as np
import pytest

from llamasrv_kernels.backend import SHORTLIST
from tests.support.models import TinyModel
from tests.support.server import ThreadServer


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    model = TinyModel(markers=tuple(f"<{number}>" for number in range(700)))
    with ThreadServer("-m", model.write(tmp_path_factory.mktemp("wide") / "wide.gguf")) as server:
        yield server


def bias(count, amount):
    return {"logit_bias": [[token, amount] for token in range(10, 10 + count)]}


@pytest.mark.parametrize(
    ("fields", "is_shortlisted"),
    [
        ({}, True),
        ({"temperature": 0, "top_k": 0}, True),
        ({"top_k": SHORTLIST}, True),
        ({"top_k": SHORTLIST + 1}, False),
        ({"top_k": 0}, False),
        ({"top_k": SHORTLIST - 9, **bias(9, False)}, True),
        ({"top_k": SHORTLIST - 9, **bias(10, False)}, False),
        (bias(99, -2), True),
        (bias(1, 20), False),
        ({"repeat_penalty": 1.5, "frequency_penalty": 1}, True),
        ({"repeat_penalty": 1.5, "repeat_last_n": -1}, False),
        ({"repeat_penalty": 0.1}, False),
        ({"presence_penalty": -9}, False),
        ({"dry_multiplier": 1, "dry_penalty_last_n": 64}, True),
        ({"dry_multiplier": -9, "dry_penalty_last_n": 64}, False),
        ({"samplers": ["top_k", "top_p", "infill"]}, True),
        ({"samplers": ["top_p", "top_k"], "top_p": 0.9}, False),
        ({"top_n_sigma": 3}, False),
        ({"mirostat": 2}, False),
        ({"n_probs": 1}, False),
    ],
    ids=lambda value: str(value)[:50],
)
def test_blanking_changes_no_token(wide, monkeypatch, fields, is_shortlisted):
    request = {"temperature": 5, "top_p": 1, "min_p": 0, "seed": 3, "n_predict": 40, "ignore_eos": False} | fields
    expected, run, blanked = wide.complete("ab" * 9, **request)["tokens"], wide.engine.backend.run, []

    def run_and_blank(batch):
        result = run(batch)
        logits = result.logits.copy()
        for place in batch.shortlisted:
            logits[place, (-logits[place]).argsort(kind="stable")[SHORTLIST:]] = np.finfo(np.float32).min
        blanked.append(batch.shortlisted == set(range(len(batch.outputs))))
        return result._replace(logits=logits)

    monkeypatch.setattr(wide.engine.backend, "run", run_and_blank)
    assert wide.complete("ab" * 9, **request)["tokens"] == expected
    assert set(blanked) == {is_shortlisted}
