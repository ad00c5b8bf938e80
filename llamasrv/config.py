"""The server's settings, and their defaults."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from llamasrv.fields import Fields, Text
from llamasrv.machine import usable_cores


class SystemPrompt(Fields):
    prompt: Text = ""
    anti_prompt: Text = ""
    assistant_name: Text = ""


@dataclass(frozen=True)
class Config:
    model: Path | None = None
    hf_repo: str | None = None
    hf_file: str | None = None
    alias: str | None = None
    rope_freq_base: float = 0
    rope_freq_scale: float = 0
    model_draft: Path | None = None
    draft_max: int = 15
    draft_min: int = 0

    ctx_size: int = 0
    parallel: int = 0
    batch_size: int = 2048
    ubatch_size: int = 512
    n_predict: int = -1
    context_shift: bool = True
    cache_ram: int = 8192
    cache_type_k: Literal["f16", "q8_0"] = "f16"
    cache_type_v: Literal["f16", "q8_0"] = "f16"
    system_prompt: SystemPrompt = field(default_factory=SystemPrompt)
    spm_infill: bool = False

    threads: int = field(default_factory=usable_cores)
    mlock: bool = False

    host: str = "127.0.0.1"
    port: int = 8080
    timeout: int = 600
    drain_timeout: int = 8
    max_body: int = 32
    max_queue: int = 1024
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    api_prefix: str = ""
    ssl_key_file: Path | None = None
    ssl_cert_file: Path | None = None
    path: Path | None = None
    webui: bool = True
    embedding: bool = False
    pooling: Literal["none", "mean", "cls", "last"] | None = None
    slots: bool = True
    props: bool = False

    verbose: bool = False
    log_format: Literal["json", "text"] = "json"
    log_file: Path | None = None

    request_defaults: dict[str, Any] = field(default_factory=dict)
    """Request fields that flags have given other defaults."""
    ignored_flags: tuple[str, ...] = ()
