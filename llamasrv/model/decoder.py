"""Builds the plan of a decoder-only transformer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from llamasrv.errors import ModelError
from llamasrv.model.adapters import Adapter
from llamasrv.model.attention import read_attention
from llamasrv.model.gguf_file import GgufFile
from llamasrv.model.parts import Parts
from llamasrv.model.rope import RopeOverrides
from llamasrv.model.weights import Rows
from llamasrv_kernels.plan import (
    Attention,
    Embed,
    Experts,
    GatedActivation,
    KeepOutputs,
    Logits,
    Matmul,
    Norm,
    Operation,
    Plan,
    RopeStore,
    ScaleByAdapter,
    Weight,
)


@dataclass(frozen=True)
class Decoder:
    plan: Plan
    trained_context: int


def build_decoder(file: GgufFile, rope: RopeOverrides, adapters: Sequence[GgufFile] = ()) -> Decoder:
    parts = Parts(file)
    loras = [Adapter(adapter, index, parts) for index, adapter in enumerate(adapters)]
    builder = _Builder(parts, rope, loras)
    operations = tuple(builder.operations())
    parts.require_all_used()
    for lora in loras:
        lora.require_all_used()
    attention = builder.attention
    sliding = [layer for layer in range(builder.layers) if attention.window_of(layer)]
    layer_heads = dict.fromkeys(sliding, attention.sliding_heads) if attention.sliding_heads != attention.heads else {}
    plan = Plan(operations, builder.widths, builder.layers, attention.heads, layer_heads, len(loras))
    return Decoder(plan, attention.context)


class _Builder:
    def __init__(self, parts: Parts, rope: RopeOverrides, adapters: Sequence[Adapter]) -> None:
        self._parts, self._family, self._adapters = parts, parts.family, adapters
        self.layers, self._width = parts.count("block_count"), parts.count("embedding_length")
        self._epsilon = parts.number(f"attention.layer_norm{'' if parts.family.centered_norms else '_rms'}_epsilon")
        self.attention = read_attention(parts, rope)
        heads = self.attention.heads
        self.widths = {
            **dict.fromkeys(("hidden", "normed"), self._width),
            **dict.fromkeys(("queries", "attended"), heads.queries * heads.size),
            **dict.fromkeys(("keys", "values"), heads.keys * heads.size),
        }
        if parts.family.post_norms:
            self.widths["added"] = self._width
        if experts := parts.count("expert_count", 0, least=0):
            if not parts.family.experts:
                raise ModelError(f"the {parts.architecture} architecture has no mixture of experts")
            self.widths["scores"] = experts
        else:
            self.widths |= dict.fromkeys(("gate", "up", "activated"), parts.count("feed_forward_length"))

    def operations(self) -> Iterator[Operation]:
        parts, family = self._parts, self._family
        tokens = parts.file.metadata.get("tokenizer.ggml.tokens")
        if not isinstance(tokens, list):
            raise ModelError("the file has no vocabulary: tokenizer.ggml.tokens is missing")
        table = parts.tensor("token_embd.weight", len(tokens), self._width)
        yield Embed(table, "hidden", self._width**0.5 if family.scaled_embeddings else 1)
        for layer in range(self.layers):
            block = f"blk.{layer}"
            yield from self._attend(block, layer)
            if layer == self.layers - 1:  # from here on, nothing reaches the cache
                yield KeepOutputs(("hidden", "attended"))
            yield from self._add(f"{block}.attn_output", "attended", f"{block}.post_attention_norm")
            yield self._norm(f"{block}.ffn_norm")
            yield from self._mix_experts(block) if "scores" in self.widths else self._feed_forward(block)
        output = parts.optional_tensor("output.weight", *table.shape) or table
        yield self._norm("output_norm")
        yield Logits("normed", output, parts.number("final_logit_softcapping", family.logit_cap))

    def _attend(self, block: str, layer: int) -> Iterator[Operation]:
        yield self._norm(f"{block}.attn_norm")
        if self._family.fused:
            yield from self._linear(f"{block}.attn_qkv", "normed", "queries", "keys", "values")
        else:
            for out in ("keys", "values", "queries"):
                yield from self._linear(f"{block}.attn_{out[0]}", "normed", out)
        for heads in ("keys", "queries") if self._family.head_norms else ():
            weight = self._parts.tensor(f"{block}.attn_{heads[0]}_norm.weight", self.attention.heads.size)
            yield Norm(heads, weight, self._epsilon, heads)
        yield RopeStore(layer, "keys", "values")
        window = self.attention.window_of(layer)
        yield Attention(layer, "queries", "attended", window, self.attention.scale, self.attention.cap)

    def _feed_forward(self, block: str) -> Iterator[Operation]:
        family = self._family
        if family.fused:
            yield from self._linear(f"{block}.ffn_up", "normed", "gate", "up")
        else:
            for out in ("gate", "up") if family.gated else ("up",):
                yield from self._linear(f"{block}.ffn_{out}", "normed", out)
        gate, up = ("gate", "up") if family.gated else ("up", None)
        yield GatedActivation(gate, up, "activated", family.activation)
        yield from self._add(f"{block}.ffn_down", "activated", f"{block}.post_ffw_norm")

    def _mix_experts(self, block: str) -> Iterator[Operation]:
        parts, count = self._parts, self.widths["scores"]
        if (used := parts.count("expert_used_count")) > count:
            raise ModelError(f"a token cannot use {used} of {count} experts")
        inner = parts.count("expert_feed_forward_length", 0, least=0) or parts.count("feed_forward_length")

        def matrices(name: str, rows: int, columns: int) -> tuple[Weight, ...]:
            if f"{block}.{name}.0.weight" in parts.file.tensors:  # as the first Mixtral files have them
                return tuple(parts.tensor(f"{block}.{name}.{i}.weight", rows, columns) for i in range(count))
            merged = parts.tensor(f"{block}.{name}_exps.weight", count, rows, columns)
            return tuple(Rows(merged, i * rows, rows) for i in range(count))

        yield from self._linear(f"{block}.ffn_gate_inp", "normed", "scores")
        gates, ups = (matrices(name, inner, self._width) for name in ("ffn_gate", "ffn_up"))
        yield Experts("normed", "scores", used, gates, ups, matrices("ffn_down", self._width, inner), "hidden")

    def _norm(self, name: str) -> Norm:
        weight, centered = self._parts.tensor(f"{name}.weight", self._width), self._family.centered_norms
        bias = self._parts.tensor(f"{name}.bias", self._width) if centered else None
        return Norm("hidden", weight, self._epsilon, "normed", bias, centered)

    def _add(self, name: str, source: str, post_norm: str) -> Iterator[Operation]:
        """Add a product to the hidden state."""
        yield from self._linear(name, source, "added" if self._family.post_norms else "hidden")
        if self._family.post_norms:
            yield replace(self._norm(post_norm), source="added", out="hidden", accumulate=True)

    def _linear(self, name: str, source: str, *outs: str) -> Iterator[Operation]:
        """The matrix's rows are shared out among `outs`, in order."""
        counts = [self.widths[out] for out in outs]

        def split(whole: Weight) -> Iterator[tuple[Weight, str]]:
            for i, out in enumerate(outs):
                yield Rows(whole, sum(counts[:i]), counts[i]) if len(outs) > 1 else whole, out

        weight = self._parts.tensor(f"{name}.weight", sum(counts), self.widths[source])
        bias = self._parts.optional_tensor(f"{name}.bias", *counts) if len(outs) == 1 else None
        yield from (Matmul(source, rows, out, bias, out == "hidden") for rows, out in split(weight))
        for adapter in self._adapters:
            if pair := adapter.pair(weight):
                a, b = pair
                narrow = f"rank{a.shape[0]}"
                self.widths[narrow] = a.shape[0]
                yield Matmul(source, a, narrow)
                yield ScaleByAdapter(narrow, adapter.index)
                yield from (Matmul(narrow, rows, out, accumulate=True) for rows, out in split(b))
