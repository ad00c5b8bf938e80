"""A card's pages: their memory, and the copies and moves among them."""

import numpy as np

from llamasrv_kernels.backend import PAGE_TOKENS, Batch, Capacity, PageImage
from llamasrv_kernels.cuda.compiler import Launch
from llamasrv_kernels.cuda.device import Device
from llamasrv_kernels.cuda.paged import Layer, Slab, fill_slabs, image_views
from llamasrv_kernels.cuda.store import Rotation, by_head, move_kernel, turns_of
from llamasrv_kernels.cuda.workspace import Workspace
from llamasrv_kernels.plan import Heads, Plan

_ENTRY_BYTES = 24


def layer_page_bytes(heads: Heads, capacity: Capacity) -> int:
    return heads.keys * Slab.of(heads, capacity.cache_types).size


def page_bytes(heads: Heads, layers: int, capacity: Capacity) -> int:
    """A spare layer holds the sources of moves while their pages are overwritten."""
    return (layers + 1) * layer_page_bytes(heads, capacity) + PAGE_TOKENS * _ENTRY_BYTES


class Pool:
    def __init__(self, plan: Plan, capacity: Capacity, space: Workspace) -> None:
        self._plan, self.slab = plan, Slab.of(plan.heads, capacity.cache_types)
        self._page_bytes = layer_page_bytes(plan.heads, capacity)
        self._layer_bytes = capacity.pages * self._page_bytes
        self._start = space.memory.allocate(capacity.pages * page_bytes(plan.heads, plan.layers, capacity))
        self._spare, self._entries = self._address(plan.layers, 0), self._address(plan.layers + 1, 0)
        self._turns = {
            heads: space.constant(turns_of(heads.frequencies)) for heads in {plan.heads, *plan.layer_heads.values()}
        }

    def _address(self, layer: int, page: int) -> int:
        return self._start + layer * self._layer_bytes + page * self._page_bytes

    def layer(self, index: int) -> Layer:
        heads = self._plan.heads
        return Layer(self._address(index, 0), heads.keys, heads.queries, heads.size)

    def rotation(self, layer: int) -> Rotation:
        heads = self._plan.heads_of(layer)
        return Rotation(self._turns[heads], len(heads.frequencies), heads.adjacent_pairs)

    def moving(self, layer: int, tokens: int) -> Launch:
        arguments = (self._entries, self._spare, self.layer(layer), self.rotation(layer))
        return by_head(move_kernel(self.slab), self._plan.heads.keys, *arguments)(tokens)

    def rearrange(self, device: Device, batch: Batch) -> None:
        moves = [(*pair, move.shift) for move in batch.moves for pair in zip(move.sources, move.targets, strict=True)]
        if moves:
            device.upload(self._entries, entries := np.array(moves, np.int64))
            device.wait()
            first, last = (int(place) // PAGE_TOKENS for place in (entries[:, 0].min(), entries[:, 0].max()))
        for layer in range(self._plan.layers if moves or batch.copies else 0):
            if moves:
                spare = self._address(self._plan.layers, first)
                device.copy(spare, self._address(layer, first), (last + 1 - first) * self._page_bytes)
            for source, target in batch.copies:
                device.copy(self._address(layer, target), self._address(layer, source), self._page_bytes)
            if moves:
                device.launch(self.moving(layer, len(moves)))

    def read_page(self, device: Device, page: int) -> PageImage:
        slabs = np.empty((self._plan.layers, self._plan.heads.keys), self.slab.dtype)
        for layer, part in enumerate(slabs):
            device.download(part, self._address(layer, page))
        device.wait()
        return {name: view.copy() for name, view in image_views(slabs).items()}

    def write_page(self, device: Device, page: int, image: PageImage) -> None:
        slabs = np.empty((self._plan.layers, self._plan.heads.keys), self.slab.dtype)
        fill_slabs(slabs, image)
        for layer, part in enumerate(slabs):
            device.upload(self._address(layer, page), part)
        device.wait()
