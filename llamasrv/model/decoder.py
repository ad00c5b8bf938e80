"""Builds the plan of a decoder-only transformer."""

from dataclasses import dataclass

from llamasrv.errors import ModelError
from llamasrv.model.gguf_file import GgufFile
from llamasrv.model.parts import Parts
from llamasrv.model.rope import RopeOverrides, rope_frequencies
from llamasrv_kernels.plan import (
    Attention,
    Embed,
    GatedActivation,
    Heads,
    KeepOutputs,
    Logits,
    Matmul,
    Norm,
    Operation,
    Plan,
    RopeStore,
)

_LARGEST_HEAD = 4096


@dataclass(frozen=True)
class Decoder:
    plan: Plan
    trained_context: int


def build_decoder(file: GgufFile, rope: RopeOverrides) -> Decoder:
    parts = Parts(file)
    if parts.count("expert_count", 0, least=0):
        raise ModelError("mixtures of experts, such as Mixtral, are not supported")
    tokens = file.metadata.get("tokenizer.ggml.tokens")
    if not isinstance(tokens, list):
        raise ModelError("the file has no vocabulary: tokenizer.ggml.tokens is missing")
    vocabulary_size = len(tokens)
    layers, width = parts.count("block_count"), parts.count("embedding_length")
    epsilon = parts.number("attention.layer_norm_rms_epsilon")
    heads = _heads(parts, width, rope)
    widths = {
        **dict.fromkeys(("hidden", "normed"), width),
        **dict.fromkeys(("queries", "attended"), heads.queries * heads.size),
        **dict.fromkeys(("keys", "values"), heads.keys * heads.size),
        **dict.fromkeys(("gate", "up", "activated"), parts.count("feed_forward_length")),
    }

    def norm(name: str) -> Norm:
        return Norm("hidden", parts.tensor(f"{name}.weight", width), epsilon, "normed")

    def linear(name: str, source: str, out: str) -> Matmul:
        weight = parts.tensor(f"{name}.weight", widths[out], widths[source])
        return Matmul(source, weight, out, parts.optional_tensor(f"{name}.bias", widths[out]), out == "hidden")

    table = parts.tensor("token_embd.weight", vocabulary_size, width)
    operations: list[Operation] = [Embed(table, "hidden")]
    for layer in range(layers):
        block = f"blk.{layer}"
        operations += [
            norm(f"{block}.attn_norm"),
            linear(f"{block}.attn_k", "normed", "keys"),
            linear(f"{block}.attn_v", "normed", "values"),
            linear(f"{block}.attn_q", "normed", "queries"),
            RopeStore(layer, "keys", "values"),
            Attention(layer, "queries", "attended"),
        ]
        if layer == layers - 1:  # from here on, nothing reaches the cache
            operations.append(KeepOutputs(("hidden", "attended")))
        operations += [
            linear(f"{block}.attn_output", "attended", "hidden"),
            norm(f"{block}.ffn_norm"),
            linear(f"{block}.ffn_gate", "normed", "gate"),
            linear(f"{block}.ffn_up", "normed", "up"),
            GatedActivation("gate", "up", "activated"),
            linear(f"{block}.ffn_down", "activated", "hidden"),
        ]
    output = parts.optional_tensor("output.weight", vocabulary_size, width) or table
    operations += [norm("output_norm"), Logits("normed", output)]
    parts.require_all_used()
    return Decoder(Plan(tuple(operations), widths, layers, heads), parts.count("context_length"))


def _heads(parts: Parts, width: int, rope: RopeOverrides) -> Heads:
    queries = parts.count("attention.head_count")
    keys = parts.count("attention.head_count_kv", queries)
    size = parts.count("attention.key_length", width // queries)
    if queries % keys:
        raise ModelError(f"{queries} query heads cannot share {keys} key heads evenly")
    if size > _LARGEST_HEAD or parts.count("attention.value_length", size) != size:
        raise ModelError(f"key and value heads must have one size, of at most {_LARGEST_HEAD}")
    return Heads(queries, keys, size, rope_frequencies(parts, size, rope), parts.family.adjacent_rotary_pairs)
