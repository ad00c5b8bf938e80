"""The plan in plain NumPy and float64: slow, and the oracle that the other back ends are tested against."""

import numpy as np
from numpy.typing import NDArray

from llamasrv_kernels.backend import PAGE_TOKENS, Batch, Capacity, Result, Row
from llamasrv_kernels.cache_types import CacheType, decode, encode
from llamasrv_kernels.plan import (
    Attention,
    Embed,
    GatedActivation,
    KeepOutputs,
    Logits,
    Matmul,
    Norm,
    Plan,
    RopeStore,
    read_floats,
)

Floats = NDArray[np.float64]


def _rounded(heads: Floats, kind: CacheType) -> Floats:
    return decode(encode(heads, kind), heads.shape[-1])


class ReferenceBackend:
    def __init__(self, plan: Plan, capacity: Capacity) -> None:
        self._plan = plan
        self._matrices = {weight.name: read_floats(weight).astype(np.float64) for weight in plan.matrices}
        shape = (capacity.pages, PAGE_TOKENS, plan.layers, 2, plan.heads.keys, plan.heads.size)
        self._cache = np.zeros(shape)
        self._types = capacity.cache_types

    def run(self, batch: Batch) -> Result:
        self._rearrange(batch)
        buffers: dict[str, Floats] = {}
        for op in self._plan.operations:
            match op:
                case Embed():
                    buffers[op.out] = self._matrices[op.table.name][[row.token for row in batch.rows]]
                case Norm():
                    x = buffers[op.source]
                    root_mean_square = np.sqrt(np.mean(x * x, axis=1, keepdims=True) + op.epsilon)
                    buffers[op.out] = x / root_mean_square * read_floats(op.weight)
                case Matmul():
                    product = buffers[op.source] @ self._matrices[op.weight.name].T
                    if op.bias:
                        product += read_floats(op.bias)
                    buffers[op.out] = buffers[op.out] + product if op.accumulate else product
                case RopeStore():
                    for row, keys, values in zip(batch.rows, buffers[op.keys], buffers[op.values], strict=True):
                        self._store(batch, row, op.layer, keys, values)
                case Attention():
                    pairs = zip(batch.rows, buffers[op.queries], strict=True)
                    buffers[op.out] = np.array([self._attend(batch, row, op.layer, query) for row, query in pairs])
                case GatedActivation():
                    gate = buffers[op.gate]
                    buffers[op.out] = gate * (1 + np.tanh(gate / 2)) / 2 * buffers[op.up]
                case KeepOutputs():
                    buffers = {name: buffers[name][batch.outputs + batch.states] for name in op.buffers}
                case Logits():
                    outputs, states = np.split(buffers[op.source], [len(batch.outputs)])
                    logits = outputs @ self._matrices[op.weight.name].T
        return Result(logits.astype(np.float32), states.astype(np.float32))

    def close(self) -> None:
        self._matrices.clear()

    def _rearrange(self, batch: Batch) -> None:
        tokens = self._cache.reshape(-1, *self._cache.shape[2:])
        moved = [tokens[move.sources] for move in batch.moves]
        for source, target in batch.copies:
            self._cache[target] = self._cache[source]
        for move, entries in zip(batch.moves, moved, strict=True):
            entries[:, :, 0] = _rounded(self._plan.heads.rotate(entries[:, :, 0], move.shift), self._types.keys)
            tokens[move.targets] = entries

    def _rotate(self, flat: Floats, position: int) -> Floats:
        """[head * size] to [head, size]"""
        return self._plan.heads.rotate(flat.reshape(-1, self._plan.heads.size), position)

    def _store(self, batch: Batch, row: Row, layer: int, keys: Floats, values: Floats) -> None:
        page, offset = divmod(row.position, PAGE_TOKENS)
        entry = self._cache[batch.pages[row.tail_table + page], offset, layer]
        entry[0] = _rounded(self._rotate(keys, row.position), self._types.keys)
        entry[1] = _rounded(values.reshape(entry[1].shape), self._types.values)

    def _attend(self, batch: Batch, row: Row, layer: int, query: Floats) -> Floats:
        heads = self._plan.heads
        spans = [
            (np.arange(row.head), row.head_table, row.head + row.position - row.tail_start),
            (np.arange(row.tail_start, row.position + 1), row.tail_table, row.position),
        ]
        scores, values = [], []
        for positions, table, query_position in spans:
            pages = np.array(batch.pages)[table + positions // PAGE_TOKENS]
            seen = self._cache[pages, positions % PAGE_TOKENS, layer]
            seen = seen.repeat(heads.queries // heads.keys, axis=2)  # [token, key or value, query head, size]
            scores.append(np.einsum("hd,thd->th", self._rotate(query, query_position), seen[:, 0]))
            values.append(seen[:, 1])
        scaled = np.concatenate(scores) / np.sqrt(heads.size)
        weights = np.exp(scaled - scaled.max(axis=0))
        mixed: Floats = np.einsum("th,thd->hd", weights / weights.sum(axis=0), np.concatenate(values))
        return mixed.ravel()
