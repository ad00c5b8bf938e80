"""Four layers in the shape of Llama 2 70B. A real card takes seconds, and a pretend one many minutes."""

from contextlib import closing

import numpy as np

from benchmarks.shaped_model import write_shaped_model
from llamasrv.machine import usable_cores
from llamasrv_kernels.backend import Batch, Capacity
from llamasrv_kernels.cpu.backend import CpuBackend
from llamasrv_kernels.cuda.cards import check_device, spread
from tests.support.backends import add_chunk, all_logits, plan_of, random_tokens
from tests.support.gpu.driver import IS_REAL, devices


def test_the_card_agrees_with_the_cpu_and_with_itself(tmp_path):
    plan, capacity = plan_of(write_shaped_model(tmp_path / "70b.gguf", "70b", layers=4)), Capacity(256, 256, 256, 32)
    tokens = random_tokens(200 if IS_REAL else 2)
    with closing(CpuBackend(plan, capacity, usable_cores())) as backend:
        expected = all_logits(backend, tokens)
    with devices() as [device, *_]:
        check_device(device, plan, capacity.cache_types)
        with closing(spread(plan, capacity, [(device, 4)], usable_cores())) as backend:
            got = all_logits(backend, tokens)
            assert np.linalg.norm(got - expected) < 0.06 * np.linalg.norm(expected)
            for count in (1, 16, 40) if IS_REAL else (1,):
                again = backend.run(add_chunk(Batch(), tokens, len(tokens) - count, len(tokens))).logits
                assert again.tobytes() == got[-count:].tobytes()
