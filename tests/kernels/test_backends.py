"""Holds the CPU back end to the reference, and to itself in any batch."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from llamasrv_kernels.backend import PAGE_TOKENS, Batch, Move
from tests.support.backends import add_chunk, all_logits, cpu, pages_of, plan_of, random_tokens, reference
from tests.support.models import TinyModel

TOKENS = random_tokens(75)
FLOAT = {"type": Type.F16}
WIDE = {"width": 256, "feed_forward": 512, "heads": 12, "key_heads": 4, "head_size": 64}
FLOAT_MODELS = {
    "grouped queries": TinyModel(**FLOAT),
    "one key head for each query": TinyModel(**FLOAT, heads=2, key_heads=2, head_size=80),
    "seven queries to a key": TinyModel(**FLOAT, heads=7, key_heads=1, head_size=64),
    "odd widths": TinyModel(**FLOAT, width=50, feed_forward=77, heads=3, key_heads=1, head_size=10),
    "tied embeddings": TinyModel(**FLOAT, tied=True),
    "partly rotated heads": TinyModel(**FLOAT, settings={"rope.dimension_count": 6}),
    "rope_freqs": TinyModel(**FLOAT, tensors={"rope_freqs.weight": np.linspace(1, 8, 8)}),
    "qwen2": TinyModel(**FLOAT, architecture="qwen2", biases=True),
}
QUANTIZED_MODELS = {
    "Q8_0": TinyModel(tied=True),
    "Q4_K_M": TinyModel(Type.Q4_K, **WIDE, types={"attn_v": Type.Q6_K, "ffn_down": Type.Q6_K, "output": Type.Q6_K}),
    "mixed": TinyModel(Type.Q4_0, **WIDE, types={"attn_k": Type.F16, "attn_v": Type.Q8_0, "ffn_up": Type.Q4_K}),
}


def error(got, expected):
    """The worst row's, relative to its size."""
    return np.max(np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1))


def compare(plan, types=(), **placement):
    with cpu(plan, types=types) as backend, reference(plan, types) as oracle:
        return error(all_logits(backend, TOKENS, **placement), all_logits(oracle, TOKENS, **placement))


@pytest.fixture
def planned(tmp_path):
    return lambda model: plan_of(model.write(tmp_path / "model.gguf"))


@pytest.mark.parametrize("name", FLOAT_MODELS)
@pytest.mark.parametrize("window", [None, 21])
def test_float_models_match_the_reference(planned, name, window):
    assert compare(planned(FLOAT_MODELS[name]), window=window) < 1e-3


@pytest.mark.parametrize("name", QUANTIZED_MODELS)
def test_quantized_models_match_the_reference_but_for_rounded_activations(planned, name):
    assert compare(planned(QUANTIZED_MODELS[name])) < 0.06


@pytest.mark.parametrize(("window", "keep", "offset"), [(40, 33, 0), (70, 32, 0), (2, 1, 0), (50, 4, 3_000_000)])
def test_windows_match_the_reference_at_any_position(planned, window, keep, offset):
    assert compare(planned(TinyModel(**FLOAT)), window=window, keep=keep, offset=offset) < 1e-3


@pytest.mark.parametrize("types", [("q8_0", "q8_0"), ("q8_0", "f16"), ("f16", "q8_0")])
def test_quantized_caches_match_the_reference(planned, types):
    plan = planned(TinyModel(**FLOAT, head_size=48, layers=1))
    with reference(plan, types) as rounded, reference(plan) as plain:
        effect = error(all_logits(rounded, TOKENS, window=40), all_logits(plain, TOKENS, window=40))
    assert compare(plan, types, window=40) < effect / 4
    assert effect < 0.03


@pytest.mark.parametrize("name", ["grouped queries", *QUANTIZED_MODELS])
def test_no_chunk_size_or_thread_count_changes_a_bit(planned, name):
    plan = planned((FLOAT_MODELS | QUANTIZED_MODELS)[name])
    with cpu(plan, threads=1) as backend:
        whole = all_logits(backend, TOKENS, window=50)
    with cpu(plan, threads=3) as backend:
        for chunk in (1, 2, 3, 5, 9, 10, 65):
            assert all_logits(backend, TOKENS, chunk, window=50).tobytes() == whole.tobytes(), chunk


def test_other_sequences_change_no_bit_even_when_they_are_not_finite(planned):
    poisoned = np.random.default_rng(0).normal(size=(len(TinyModel().vocabulary), 64))
    poisoned[300] = np.nan
    with cpu(planned(TinyModel(tensors={"token_embd.weight": poisoned}))) as backend:
        alone = all_logits(backend, TOKENS[:40], sequence=1)
        assert np.isnan(all_logits(backend, [300] * 64, sequence=2)).all()  # and its pages stay full of NaN
        batch = add_chunk(Batch(), [300] * 3, 0, 3, sequence=0)
        add_chunk(batch, [*TOKENS[:40], 300], 0, 41, sequence=2)
        add_chunk(batch, random_tokens(30, seed=1), 0, 30, sequence=3)
        assert backend.run(batch).logits[3:43].tobytes() == alone.tobytes()


def test_states_and_logits_come_from_the_rows_that_asked(planned):
    plan = planned(TinyModel(**FLOAT))
    batch = add_chunk(Batch(), TOKENS, 0, 20)
    batch.outputs, batch.states = [7, 19], [0, 1, 12]
    with cpu(plan) as backend, reference(plan) as oracle:
        (logits, states), expected = backend.run(batch), oracle.run(batch)
        assert (logits.shape[0], states.shape) == (2, (3, 64))
        assert max(error(logits, expected.logits), error(states, expected.states)) < 1e-3
        batch.outputs, batch.states = [], []
        assert [len(part) for part in backend.run(batch)] == [0, 0]


@pytest.mark.parametrize("make", [cpu, reference])
@pytest.mark.parametrize(("types", "limit"), [((), 2e-3), (("q8_0", "q8_0"), 0.02)])
@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_moving_tokens_down_equals_evaluating_them_there(planned, make, types, limit, architecture):
    """With one layer a token's keys depend on nothing but its position. The move overwrites its own sources."""
    plan = planned(TinyModel(**FLOAT, layers=1, head_size=48, architecture=architecture))
    places = [pages_of(0)[p // PAGE_TOKENS] * PAGE_TOKENS + p % PAGE_TOKENS for p in range(70)]
    shortened = TOKENS[:10] + TOKENS[23:]
    with make(plan, types=types) as backend:
        all_logits(backend, TOKENS[:70])
        batch = add_chunk(Batch(moves=[Move(places[23:], places[10:57], -13)]), shortened, 57, 62)
        moved = backend.run(batch).logits.copy()
        assert error(moved, all_logits(backend, shortened)[57:]) < limit


@pytest.mark.parametrize("make", [cpu, reference])
def test_a_copied_page_continues_its_sequence(planned, make):
    with make(planned(TinyModel())) as backend:
        all_logits(backend, TOKENS[:20])
        expected = backend.run(add_chunk(Batch(), TOKENS, 20, 25)).logits.copy()
        batch = add_chunk(Batch(copies=[(pages_of(0)[0], pages_of(1)[0])]), TOKENS, 20, 25, sequence=1)
        assert backend.run(batch).logits.tobytes() == expected.tobytes()


@pytest.mark.parametrize(("giver", "taker"), [(cpu, reference), (reference, cpu), (cpu, cpu)])
@pytest.mark.parametrize("types", [(), ("q8_0", "f16"), ("f16", "q8_0")])
def test_a_page_image_continues_its_sequence_on_any_back_end(planned, giver, taker, types):
    plan = planned(TinyModel(**FLOAT, head_size=48))
    with giver(plan, types=types) as first, taker(plan, types=types) as second:
        all_logits(first, TOKENS[:50])
        images = [first.read_page(page) for page in pages_of(0)[:2]]
        expected = first.run(add_chunk(Batch(), TOKENS, 50, 55)).logits
        for page, image in zip(pages_of(1), images, strict=False):
            second.write_page(page, image)
            np.testing.assert_equal(second.read_page(page), image)
        got = second.run(add_chunk(Batch(), TOKENS, 50, 55, sequence=1)).logits
        assert error(got, expected) <= (0 if giver is taker else 3e-3)
