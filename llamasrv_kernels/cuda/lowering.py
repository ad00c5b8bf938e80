"""Turns a plan's operations into launches."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress

import numpy as np

from llamasrv_kernels.backend import Capacity, DeviceError
from llamasrv_kernels.cache_types import BLOCK
from llamasrv_kernels.cuda import attention, experts, rowwise, store
from llamasrv_kernels.cuda.compiler import Launch
from llamasrv_kernels.cuda.instruction import WARP
from llamasrv_kernels.cuda.layout import Layout, layout_of
from llamasrv_kernels.cuda.pool import Pool
from llamasrv_kernels.cuda.product import (
    NARROW,
    SINGLE,
    WIDE,
    Matrix,
    Tokens,
    choose_tile,
    product,
    smallest_tile,
    tile_stride,
)
from llamasrv_kernels.cuda.records import Rounding, Target
from llamasrv_kernels.cuda.rowwise import by_span
from llamasrv_kernels.cuda.tables import ALL_ROWS, KEPT_ROWS, OUTPUT_ROWS, TILES, Tables, most_tiles
from llamasrv_kernels.cuda.workspace import Buffer, Workspace
from llamasrv_kernels.plan import (
    Attention,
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

Step = Callable[[int], Launch]
"""The launch for up to some number of rows."""
_ATTENTION_BLOCKS = 16  # for each multiprocessor; its warps loop over any further work


def size_classes(most: int) -> list[int]:
    """The numbers of rows that have graphs."""
    return [size for size in (1, *(NARROW << i for i in range(13))) if size < most] + [most]


def _rounding(weight: Weight) -> Rounding:
    return layout_of(weight.type).rounding


def _uses(op: Operation) -> tuple[list[tuple[str | None, Rounding | None]], list[str]]:
    """The buffers that it reads, each in some rounding or as floats, and those that it writes."""
    match op:
        case Matmul():
            return [(op.source, _rounding(op.weight)), (op.out if op.accumulate else None, None)], [op.out]
        case Logits():
            return [(op.source, _rounding(op.weight)), (op.source, None)], []
        case Norm():
            return [(op.source, None), (op.out if op.accumulate else None, None)], [op.out]
        case ScaleByAdapter():
            return [(op.buffer, None)], [op.buffer]
        case KeepOutputs():
            return [(name, None) for name in op.buffers], list(op.buffers)
        case _:
            names = [name for key, name in vars(op).items() if isinstance(name, str) and key != "out"]
            out = [op.out] if not isinstance(op, RopeStore) else []
            return [(name, None) for name in names + out * isinstance(op, Experts)], out


class Lowering:
    """`sections` run on all rows, on those that are kept, and on those that want logits."""

    def __init__(self, plan: Plan, capacity: Capacity, space: Workspace, pool: Pool, multiprocessors: int) -> None:
        self._plan, self._capacity, self._space, self._pool = plan, capacity, space, pool
        self._multiprocessors, self.tables = multiprocessors, Tables(plan, capacity, space.memory)
        self.sections: list[list[Step]] = [[]]
        self.logits: Buffer | None = None
        self._kept: tuple[str, ...] = ()
        self._rounded: set[tuple[str, Rounding]] = set()  # the records that are up to date
        self.incoming = self.outgoing = self._buffer(plan.stream)
        self._rest = list(plan.operations)
        while self._rest:
            self._lower(self._rest.pop(0))

    @property
    def _count(self) -> int:
        return self.tables.count((ALL_ROWS, KEPT_ROWS, OUTPUT_ROWS)[len(self.sections) - 1])

    def _add(self, step: Step) -> None:
        self.sections[-1].append(step)

    def _buffer(self, name: str) -> Buffer:
        return self._space.buffer(name + " kept" * (name in self._kept), self._capacity.rows, self._plan.widths[name])

    def _written(self, name: str) -> None:
        self._rounded = {entry for entry in self._rounded if entry[0] != name}

    def _target(self, name: str) -> Target:
        """`name`, in every form in which it is read before it is next written."""
        forms: set[Rounding | None] = {None} if name == self._plan.stream else set()
        for reads, writes in map(_uses, self._rest):
            forms |= {form for read, form in reads if read == name}
            if name in writes:
                break
        roundings = {form for form in forms if form}
        self._written(name)
        self._rounded |= {(name, rounding) for rounding in roundings}
        return self._buffer(name).target(roundings, floats=None in forms)

    def _gather(self, source: Buffer, target: Target, indexes: int = 0, scales: int = 0) -> None:
        arguments = (self._count, source.floats, indexes, scales, target)
        self._add(lambda rows: by_span(rowwise.gather, rows, target.width, *arguments))

    def _lower(self, op: Operation) -> None:
        match op:
            case Norm():
                self._norm(op)
            case Matmul():
                self._products(op)
            case RopeStore() if isinstance(following := self._rest.pop(0), Attention):
                self._attention(op, following)
            case GatedActivation():
                gate, up = self._buffer(op.gate).floats, self._buffer(op.up).floats.address if op.up else 0
                arguments = (self._count, gate, up, 0, self._target(op.out))
                self._add(lambda rows: by_span(rowwise.activation_kernel(op.function), rows, gate.width, *arguments))
            case Experts():
                self._experts(op)
            case ScaleByAdapter():
                scales = self.tables.address("kept_scales" if self._kept else "scales", op.adapter)
                self._gather(self._buffer(op.buffer), self._target(op.buffer), scales=scales)
            case KeepOutputs():
                sources, self._kept = [self._buffer(name) for name in op.buffers], op.buffers
                self.sections.append([])
                for name, source in zip(op.buffers, sources, strict=True):
                    self._gather(source, self._target(name), indexes=self.tables.address("kept"))
            case Logits():
                self._logits(op)
            case _:
                raise DeviceError(f"{type(op).__name__} cannot run here on a GPU")

    def _norm(self, op: Norm) -> None:
        source, [width] = self._buffer(op.source).floats, op.weight.shape
        how = rowwise.Norming(self._space.vector(op.weight), self._space.vector(op.bias), op.centered, op.accumulate)
        if width == source.width:
            target = self._target(op.out)
            target = target._replace(floats=self._buffer(op.out).floats.address) if op.accumulate else target
        else:
            target = self._buffer(op.out).target()._replace(width=width)
            self._written(op.out)
        count = self._count
        self._add(lambda rows: rowwise.norm_launch(rows, count, source, how, op.epsilon, target))

    def _products(self, first: Matmul) -> None:
        """Those that follow it on the same source share a launch, if they have one type."""
        group, written = [first], {first.source, first.out}
        for op in () if first.accumulate else self._rest:
            if not isinstance(op, Matmul) or op.accumulate or op.source != first.source or op.out in written:
                break
            group.append(op)
            written.add(op.out)
        del self._rest[: len(group) - 1]
        for kind in dict.fromkeys(op.weight.type for op in group):
            same = [op for op in group if op.weight.type == kind]
            outs, biases = [self._buffer(op.out) for op in same], [op.bias for op in same]
            self._product(first.source, [op.weight for op in same], outs, biases, first.accumulate)
        for op in group:
            self._written(op.out)

    def _product(
        self, name: str, weights: list[Weight], outs: list[Buffer], biases: Sequence[Weight | None], accumulates: bool
    ) -> None:
        source, layout = self._buffer(name), layout_of(weights[0].type)
        if (name, layout.rounding) not in self._rounded:
            self._gather(source, source.target([layout.rounding], floats=False))
            self._rounded.add((name, layout.rounding))
        matrix = self._space.matrix([weights], outs, biases, accumulates)
        tokens = source.tokens(layout.rounding, self._count)
        self._add(
            lambda rows: product(layout, choose_tile(layout, rows, matrix, self._multiprocessors), rows, matrix, tokens)
        )

    def _logits(self, op: Logits) -> None:
        self.sections.append([])
        self.outgoing = self._buffer(op.source)
        self.logits = logits = self._space.buffer("all logits", self._capacity.outputs, op.weight.shape[0])
        self._product(op.source, [op.weight], [logits], (), False)
        if op.cap:
            arguments = (self._count, logits.floats, 0, op.cap, logits.target())
            self._add(lambda rows: by_span(rowwise.activation_kernel("cap"), rows, logits.width, *arguments))

    def _attention(self, storing: RopeStore, op: Attention) -> None:
        heads, slab, seen, most = self._plan.heads_of(op.layer), self._pool.slab, self.tables.rows, self._capacity.rows
        layer, rotation = self._pool.layer(op.layer), self._pool.rotation(op.layer)
        keys, values, queries = (self._buffer(name).floats for name in (storing.keys, storing.values, op.queries))
        turned = self._space.buffer("turned queries", most, heads.queries * BLOCK * slab.blocks).floats.address
        partial_width = heads.queries * attention.SPLITS * attention.partial_bytes(slab.blocks) // 4
        partials = self._space.buffer("partial attention", most, partial_width).floats.address
        new = (heads.magnitude, store.Projections(keys.address, values.address, keys.stride), queries, turned)
        self._add(
            lambda rows: store.by_head(
                store.store_kernel(slab), rows, heads.queries + heads.keys, seen, layer, rotation, *new
            )
        )
        tiles = (self.tables.count(TILES), self.tables.address("tiles"))
        work = attention.Work(*tiles, turned, partials, op.window or attention.NO_WINDOW)
        scale, target = heads.size**-0.5 if op.scale is None else op.scale, self._target(op.out)

        def attend(rows: int) -> Launch:
            items = (
                most_tiles(rows, heads.queries // heads.keys)
                * heads.keys
                * attention.value_parts(slab)
                * attention.SPLITS
            )
            warps = 1 if rows == 1 else attention.MOST_WARPS  # a little work should still reach every multiprocessor
            blocks = min(-(-items // warps), _ATTENTION_BLOCKS * self._multiprocessors)
            return attention.attention_kernel(slab)((blocks,), (WARP, warps), seen, layer, work, scale, op.cap)

        self._add(attend)
        merging = (seen.counter, partials, heads.queries, target)
        self._add(lambda rows: by_span(attention.merge_kernel(heads.size), rows, target.width, *merging))

    def _experts(self, op: Experts) -> None:
        total, count, out = len(op.gates), self._count, self._buffer(op.out).target()
        if total > experts.MOST_EXPERTS:
            raise DeviceError(f"a GPU takes up to {experts.MOST_EXPERTS} experts, not {total}")
        smallest = max(smallest_tile(layout_of(weight.type)) for weight in op.gates + op.ups + op.downs)

        def tile(rows: int) -> int:
            return smallest if rows == SINGLE else WIDE if 2 * rows * op.used >= WIDE * total else NARROW

        def places(rows: int) -> int:
            return min(rows * op.used, rows * op.used // tile(rows) + total) * tile_stride(tile(rows))

        most = max(map(places, {*size_classes(self._capacity.rows)}))
        inner, width = op.gates[0].shape
        source, gate, up, activated, results = (
            self._space.buffer(f"expert {i}", most, size)
            for i, size in enumerate((width, inner, inner, inner, out.width))
        )
        routes = experts.Routes(op.used, *(self._space.buffer(f"route {i}", 1, most).floats.address for i in range(6)))

        def multiply(buffer: Buffer, stacks: Sequence[Sequence[Weight]], outs: list[Buffer]) -> None:
            for kind in dict.fromkeys(weight.type for weight in stacks[0]):
                is_member = np.array([weight.type == kind for weight in stacks[0]])
                members = self._space.constant((is_member.cumsum() * is_member - 1).astype(np.int32))
                matrix = self._space.matrix(list(compress(zip(*stacks, strict=True), is_member)), outs)
                tokens = buffer.tokens(layout_of(kind).rounding, routes.place_count, routes.tiles, members)
                self._add(partial(multiplying, layout_of(kind), matrix, tokens))

        def multiplying(layout: Layout, matrix: Matrix, tokens: Tokens, rows: int) -> Launch:
            return product(layout, tile(rows), places(rows), matrix, tokens)

        scores, rounded = (
            self._buffer(op.scores).floats,
            source.target({*map(_rounding, op.gates + op.ups)}, floats=False),
        )
        self._add(lambda rows: experts.choose((rows,), (WARP,), count, scores, routes))
        self._add(
            lambda rows: experts.sort_pairs(
                (1,), (WARP, -(-total // WARP)), count, routes, tile(rows), tile_stride(tile(rows))
            )
        )
        gathering = (routes.place_count, self._buffer(op.source).floats, routes.rows, 0, rounded)
        self._add(lambda rows: by_span(rowwise.gather, places(rows), width, *gathering))
        if all(gate.type == up.type for gate, up in zip(op.gates, op.ups, strict=True)):
            multiply(source, [op.gates, op.ups], [gate, up])
        else:
            multiply(source, [op.gates], [gate])
            multiply(source, [op.ups], [up])
        activating = (
            routes.place_count,
            gate.floats,
            up.floats.address,
            0,
            activated.target({*map(_rounding, op.downs)}, floats=False),
        )
        self._add(lambda rows: by_span(rowwise.activation_kernel("silu"), places(rows), inner, *activating))
        multiply(activated, [op.downs], [results])
        mixing = (count, routes, results.floats, out)
        self._add(lambda rows: by_span(experts.mix, rows, out.width, *mixing))
        self._written(op.out)
