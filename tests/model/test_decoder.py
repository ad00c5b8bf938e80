import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from llamasrv.errors import ModelError
from llamasrv.model.decoder import build_decoder
from llamasrv.model.gguf_file import GgufFile
from llamasrv.model.rope import RopeOverrides
from tests.support import models
from tests.support.models import TinyModel

PLAIN = 10000 ** -(np.arange(8) / 8)


def decoder(tmp_path, overrides=None, **changes):
    return build_decoder(GgufFile(TinyModel(**changes).write(tmp_path / "model.gguf")), overrides or RopeOverrides())


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, PLAIN),
        ({"settings": {"rope.freq_base": 1e6}}, 1e6 ** -(np.arange(8) / 8)),
        ({"settings": {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}}, PLAIN / 4),
        ({"settings": {"rope.scale_linear": 2.0}}, PLAIN / 2),
        ({"settings": {"rope.scaling.type": "none", "rope.scaling.factor": 4.0}}, PLAIN),
        ({"settings": {"rope.dimension_count": 4}}, [1, 0.01]),
        ({"tensors": {"rope_freqs.weight": np.arange(1, 9)}}, PLAIN / np.arange(1, 9)),
        ({"settings": {"rope.scale_linear": 2.0}, "overrides": RopeOverrides(100, 0.1)}, PLAIN**0.5 / 10),
    ],
)
def test_rope_frequencies(tmp_path, changes, expected):
    np.testing.assert_allclose(decoder(tmp_path, **changes).plan.heads.frequencies, expected)


def test_older_files_leave_out_the_head_size_and_the_key_heads(tmp_path):
    absent = dict.fromkeys(("attention.key_length", "attention.value_length", "attention.head_count_kv"))
    heads = decoder(tmp_path, heads=4, key_heads=4, settings=absent).plan.heads
    assert (heads.queries, heads.keys, heads.size) == (4, 4, 16)


def test_tied_embeddings_are_held_once(tmp_path):
    assert len(decoder(tmp_path, tied=True).plan.matrices) == len(decoder(tmp_path).plan.matrices) - 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architecture": "mamba"}, "architecture 'mamba' is not supported"),
        ({"settings": {"expert_count": 8}}, "llama.expert_used_count is missing"),
        ({"settings": {"block_count": None}}, "llama.block_count is missing"),
        ({"settings": {"block_count": 0}}, "llama.block_count must be a whole number"),
        ({"settings": {"block_count": 2**31 - 1}}, "tensor blk.2.attn_norm.weight is missing"),
        ({"settings": {"block_count": 1}}, "tensor 'blk.1.attn_k.weight' is not part of"),
        ({"settings": {"context_length": "long"}}, "llama.context_length must be a whole number"),
        ({"settings": {"embedding_length": 128}}, "tensor token_embd.weight has the shape"),
        ({"settings": {"attention.head_count_kv": 4}}, "6 query heads cannot share 4"),
        ({"settings": {"attention.value_length": 32}}, "heads must have one size"),
        ({"settings": {"attention.layer_norm_rms_epsilon": float("nan")}}, "epsilon must be a finite number"),
        ({"settings": {"rope.dimension_count": 18}}, "18 rotary dimensions"),
        ({"settings": {"rope.dimension_count": 7}}, "7 rotary dimensions"),
        ({"settings": {"rope.scaling.type": "ntk"}}, "rope scaling 'ntk' is not supported"),
        ({"settings": {"rope.freq_base": 0.0}}, "not finite"),
        ({"tensors": {"rope_freqs.weight": np.zeros(8)}}, "not finite"),
        ({"tensors": {"output_norm.weight": None}}, "tensor output_norm.weight is missing"),
        ({"tensors": {"blk.0.ffn_up.weight": np.zeros((64, 96))}}, "blk.0.ffn_up.weight has the shape"),
    ],
)
def test_a_model_that_would_mislead_the_kernels_is_refused(tmp_path, changes, cause):
    with pytest.raises(ModelError, match=cause) as refusal:
        decoder(tmp_path, **changes)
    assert "\n" not in str(refusal.value)


def test_an_unsupported_tensor_type_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "random_tensor", lambda _, rows, *__: np.zeros((rows, 66), np.uint8))
    with pytest.raises(ModelError, match=r"token_embd\.weight has the unsupported type IQ2_XXS; supported: F32"):
        decoder(tmp_path, type=Type.IQ2_XXS, width=256)
