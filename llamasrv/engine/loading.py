"""From a model file and the settings to an engine that is ready to run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamasrv import machine
from llamasrv.config import Config
from llamasrv.engine.loop import Engine
from llamasrv.engine.sizing import size_engine
from llamasrv.logs import log
from llamasrv.model.decoder import build_decoder
from llamasrv.model.gguf_file import GgufFile
from llamasrv.model.rope import RopeOverrides
from llamasrv.sampling.sampler import warm_up
from llamasrv.text.tokenizer import Tokenizer
from llamasrv_kernels.cpu.backend import CpuBackend
from llamasrv_kernels.cpu.paged import page_bytes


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
    weight_bytes = sum(tensor.nbytes for tensor in file.tensors.values())
    limits = size_engine(config, decoder.trained_context, page_bytes(decoder.plan), weight_bytes, machine.free_memory())
    backend = CpuBackend(decoder.plan, limits.capacity, config.threads)
    warm_up()
    log.info(
        "model loaded",
        model=str(path),
        n_ctx=limits.capacity.window,
        n_ctx_train=decoder.trained_context,
        n_slots=limits.slots,
        weight_bytes=weight_bytes,
        cache_bytes=limits.capacity.pages * page_bytes(decoder.plan),
    )
    metadata = {key: value for key, value in file.metadata.items() if isinstance(value, str | int | float)}
    return LoadedModel(path, metadata, tokenizer, decoder.trained_context, Engine(backend, limits))
