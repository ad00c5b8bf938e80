"""The tensors of a safetensors repository, checked against its config and given their GGUF names."""

from dataclasses import dataclass

from pydantic import BaseModel

from llamasrv.errors import ModelError
from llamasrv.hub.documents import read_document
from llamasrv.hub.llama_config import LlamaConfig
from llamasrv.hub.repository import Repository

_INDEX = "model.safetensors.index.json"
_EMBEDDING = "model.embed_tokens.weight"
_OUTPUT = "lm_head.weight"


class _Index(BaseModel):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    shard: str
    name_in_shard: str


def list_weights(repository: Repository, config: LlamaConfig) -> list[Weight]:
    """Needs only the shards' headers, so a model is refused before its weights are downloaded."""
    stored = {
        name: (shard, info)
        for shard in _list_shards(repository)
        for name, info in repository.list_tensors(shard).items()
        if not name.endswith(".rotary_emb.inv_freq")  # old checkpoints keep what the config already says
    }
    layout = _layout(config)
    if config.tie_word_embeddings and not {_EMBEDDING, _OUTPUT} <= stored.keys():
        # Two tied tensors are saved under either one of their names.
        layout[_OUTPUT if _OUTPUT in stored else _EMBEDDING] = layout[_EMBEDDING]
        del layout[_EMBEDDING if _OUTPUT in stored else _OUTPUT]
    if unknown := stored.keys() - layout.keys():
        raise ModelError(f"the tensor {min(unknown)} is no part of the llama architecture")
    weights = []
    for name, (gguf_name, shape) in layout.items():
        if name in stored:
            shard, (dtype, stored_shape) = stored[name]
            if dtype not in ("BF16", "F16", "F32"):
                raise ModelError(f"{name} is {dtype}; only BF16, F16 and F32 can be converted")
            if stored_shape != shape:
                raise ModelError(f"{name} has the shape {stored_shape}, but config.json implies {shape}")
            weights.append(Weight(gguf_name, shape, shard, name))
        elif not name.endswith(".bias"):
            raise ModelError(f"the tensor {name} is missing")
    return weights


def _list_shards(repository: Repository) -> list[str]:
    if "model.safetensors" in repository.files or _INDEX not in repository.files:
        return ["model.safetensors"]
    return sorted(set(read_document(repository.download(_INDEX), _Index).weight_map.values()))


def _layout(config: LlamaConfig) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Every tensor that a checkpoint may hold, with its GGUF name and its shape."""
    width, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * config.head_size, config.kv_heads * config.head_size
    layer: dict[str, tuple[str, tuple[int, ...]]] = {
        "input_layernorm": ("attn_norm", (width,)),
        "self_attn.q_proj": ("attn_q", (queries, width)),
        "self_attn.k_proj": ("attn_k", (keys, width)),
        "self_attn.v_proj": ("attn_v", (keys, width)),
        "self_attn.o_proj": ("attn_output", (width, queries)),
        "post_attention_layernorm": ("ffn_norm", (width,)),
        "mlp.gate_proj": ("ffn_gate", (inner, width)),
        "mlp.up_proj": ("ffn_up", (inner, width)),
        "mlp.down_proj": ("ffn_down", (width, inner)),
    }
    layout: dict[str, tuple[str, tuple[int, ...]]] = {
        _EMBEDDING: ("token_embd.weight", (config.vocab_size, width)),
        _OUTPUT: ("output.weight", (config.vocab_size, width)),
        "model.norm.weight": ("output_norm.weight", (width,)),
    }
    for index in range(config.num_hidden_layers):
        for module, (name, shape) in layer.items():
            layout[f"model.layers.{index}.{module}.weight"] = f"blk.{index}.{name}.weight", shape
            if len(shape) == 2:
                layout[f"model.layers.{index}.{module}.bias"] = f"blk.{index}.{name}.bias", shape[:1]
    return layout
