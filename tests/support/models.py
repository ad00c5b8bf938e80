"""Writes tiny GGUF models with random weights, in any tensor type."""

from dataclasses import dataclass, field

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

from llamasrv_kernels.formats import FLOATS, QUANTIZED

BOS, EOS = 1, 2
MARKERS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>")
WORDS = ("▁", *"abcdefghijklmnopqrstuvwxyz", "th", "▁th", "▁the", "▁a", "in", "er", "an", "▁an", "▁and", "é", "鑫")


def random_tensor(rng, rows, columns, kind, spread=None):
    """Raw bytes that use every bit of the format, and decode to values of about `spread`."""
    spread = spread or columns**-0.5
    if kind in FLOATS:
        values = (spread * rng.standard_normal((rows, columns))).astype(np.float32)
        return gguf.quants.quantize(values, kind).view(np.uint8)
    stored = QUANTIZED[kind]
    blocks = rng.integers(0, 256, (rows * columns // stored.block, stored.size), np.uint8)
    offsets = [offset for offset in (stored.d, stored.dmin) if offset is not None]
    factors = rng.uniform(0.5, 1.5, (len(offsets), len(blocks), 1)) * rng.choice([-1, 1], (len(blocks), 1))

    def scale_by(scale):
        for offset, factor in zip(offsets, factors, strict=True):
            blocks[:, offset : offset + 2] = (scale * factor).astype(np.float16).view(np.uint8)

    scale_by(1)
    scale_by(spread / gguf.quants.dequantize(blocks, kind).std())
    return blocks.reshape(rows, -1)


@dataclass(frozen=True)
class TinyModel:
    type: Type = Type.Q8_0
    architecture: str = "llama"
    layers: int = 2
    width: int = 64
    feed_forward: int = 96
    heads: int = 6
    key_heads: int = 2
    head_size: int = 16
    context: int = 512
    tied: bool = False
    biases: bool = False
    markers: tuple = MARKERS
    seed: int = 0
    types: dict = field(default_factory=dict)
    """Other types for some matrices, by the end of their name, such as "attn_v"."""
    settings: dict = field(default_factory=dict)
    """Metadata to add or replace, by its name after the architecture's. None removes it."""
    tensors: dict = field(default_factory=dict)
    """Float arrays to add or replace. None removes one."""

    @property
    def vocabulary(self):
        """Spellings and their types."""
        special = [("<unk>", TokenType.UNKNOWN), ("<s>", TokenType.CONTROL), ("</s>", TokenType.CONTROL)]
        single_bytes = [(f"<0x{byte:02X}>", TokenType.BYTE) for byte in range(256)]
        words = [(word, TokenType.NORMAL) for word in WORDS]
        return special + single_bytes + words + [(marker, TokenType.CONTROL) for marker in self.markers]

    def write(self, path):
        writer = gguf.GGUFWriter(path, self.architecture)
        for name, value in self._settings().items():
            if value is not None:
                add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}[type(value)]
                add(f"{self.architecture}.{name}", value)
        spellings, kinds = zip(*self.vocabulary, strict=True)
        writer.add_tokenizer_model("llama")
        writer.add_token_list(spellings)
        writer.add_token_types(kinds)
        writer.add_token_scores([-float(token) for token in range(len(spellings))])
        writer.add_bos_token_id(BOS)
        writer.add_eos_token_id(EOS)
        for name, (data, kind) in self._tensors().items():
            if name not in self.tensors:
                writer.add_tensor(name, data, raw_dtype=kind)
        for name, data in self.tensors.items():
            if data is not None:
                writer.add_tensor(name, np.asarray(data, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def _settings(self):
        return {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.feed_forward,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.key_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": 1e-5,
        } | self.settings

    def _tensors(self):
        rng, tensors = np.random.default_rng(self.seed), {}

        def vector(name, size, mean):
            tensors[name] = (rng.normal(mean, 0.2, size).astype(np.float32), None)

        def matrix(name, rows, columns, spread=None):
            kind = self.types.get(name.split(".")[-1], self.type)
            tensors[f"{name}.weight"] = (random_tensor(rng, rows, columns, kind, spread), kind)

        queries, keys = self.heads * self.head_size, self.key_heads * self.head_size
        matrix("token_embd", len(self.vocabulary), self.width, spread=0.3)
        for block in (f"blk.{layer}" for layer in range(self.layers)):
            for name, rows in (("attn_q", queries), ("attn_k", keys), ("attn_v", keys)):
                matrix(f"{block}.{name}", rows, self.width)
                if self.biases:
                    vector(f"{block}.{name}.bias", rows, 0)
            matrix(f"{block}.attn_output", self.width, queries)
            matrix(f"{block}.ffn_gate", self.feed_forward, self.width)
            matrix(f"{block}.ffn_up", self.feed_forward, self.width)
            matrix(f"{block}.ffn_down", self.width, self.feed_forward)
            vector(f"{block}.attn_norm.weight", self.width, 1)
            vector(f"{block}.ffn_norm.weight", self.width, 1)
        vector("output_norm.weight", self.width, 1)
        if not self.tied:
            matrix("output", len(self.vocabulary), self.width)
        return tensors
