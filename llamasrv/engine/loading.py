"""From a model file and the settings to an engine that is ready to run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamasrv import machine
from llamasrv.cache.window import pages_for
from llamasrv.config import Config
from llamasrv.engine.draft.lookup import Lookup
from llamasrv.engine.draft.model import ModelDrafter
from llamasrv.engine.draft.policy import Drafter, Drafting
from llamasrv.engine.loop import Engine, EngineLimits
from llamasrv.engine.sizing import cache_types, size_engine
from llamasrv.errors import ModelError
from llamasrv.logs import log
from llamasrv.model.decoder import build_decoder
from llamasrv.model.gguf_file import GgufFile
from llamasrv.model.rope import RopeOverrides
from llamasrv.sampling.sampler import warm_up
from llamasrv.text.tokenizer import Tokenizer
from llamasrv_kernels.backend import Capacity
from llamasrv_kernels.cpu.backend import CpuBackend
from llamasrv_kernels.cpu.paged import page_bytes

_DRAFT_WINDOW, _DRAFT_ROWS = 4096, 128
_MOST_DIFFERING_TOKENS = 256  # sizes of one family differ in their padding and special tokens


@dataclass(frozen=True)
class LoadedModel:
    path: Path
    metadata: dict[str, Any]
    tokenizer: Tokenizer
    trained_context: int
    engine: Engine


def load_model(path: Path, config: Config) -> LoadedModel:
    file = GgufFile(path)
    decoder = build_decoder(file, RopeOverrides(config.rope_freq_base, config.rope_freq_scale))
    tokenizer = Tokenizer(file.metadata)
    weight_bytes, bytes_per_page = _weight_bytes(file), page_bytes(decoder.plan, cache_types(config))
    draft_file = GgufFile(config.model_draft) if config.model_draft and config.draft_max else None
    held_bytes = weight_bytes + (_weight_bytes(draft_file) if draft_file else 0)
    limits = size_engine(config, decoder.trained_context, bytes_per_page, held_bytes, machine.free_memory())
    drafters: list[Drafter] = [Lookup()]
    if draft_file:
        drafters.append(_load_drafter(draft_file, tokenizer, limits, weight_bytes, config.threads))
    backend = CpuBackend(decoder.plan, limits.capacity, config.threads)
    warm_up()
    log.info(
        "model loaded",
        model=str(path),
        n_ctx=limits.capacity.window,
        n_ctx_train=decoder.trained_context,
        n_slots=limits.slots,
        weight_bytes=weight_bytes,
        cache_bytes=limits.capacity.pages * bytes_per_page,
    )
    metadata = {key: value for key, value in file.metadata.items() if isinstance(value, str | int | float)}
    engine = Engine(backend, limits, Drafting(drafters, config.draft_max, config.draft_min))
    return LoadedModel(path, metadata, tokenizer, decoder.trained_context, engine)


def _weight_bytes(file: GgufFile) -> int:
    return sum(tensor.nbytes for tensor in file.tensors.values())


def _load_drafter(file: GgufFile, tokenizer: Tokenizer, limits: EngineLimits, main_bytes: int, threads: int) -> Drafter:
    try:
        decoder, pieces = build_decoder(file, RopeOverrides()), Tokenizer(file.metadata).pieces
    except ModelError as error:
        raise ModelError(f"the draft model {file.path}: {error}") from None
    shared = min(len(pieces), len(tokenizer))
    matching = sum(ours == theirs for ours, theirs in zip(tokenizer.pieces, pieces, strict=False))
    if matching < max(len(pieces), len(tokenizer)) - _MOST_DIFFERING_TOKENS or 2 * matching < shared:
        raise ModelError(
            f"the draft model {file.path} has another vocabulary: {matching} of {len(tokenizer)} tokens match"
        )
    window = min(limits.capacity.window, decoder.trained_context, _DRAFT_WINDOW)
    capacity = Capacity(_DRAFT_ROWS, 1, window, limits.slots * pages_for(window))
    return ModelDrafter(CpuBackend(decoder.plan, capacity, threads), capacity, shared, _weight_bytes(file) / main_bytes)
