import numba
import numpy as np

from llamasrv_kernels.cpu import simd
from llamasrv_kernels.cpu.tracing import LANES, Int, traced


def mapped(step, source, dtype):
    """`step(source address, target address)` over every vector of `source`."""
    target = np.zeros(len(source), dtype)

    @numba.njit
    def run(source, target):
        for i in range(0, len(source), LANES):
            step(source[i:].ctypes.data, target[i:].ctypes.data)

    run(source, target)
    return target


@traced
def widen(source: Int, target: Int):
    simd.store(target, simd.load_halves(source))


@traced
def narrow(source: Int, target: Int):
    simd.store_halves(target, simd.load_floats(source))


@traced
def exp(source: Int, target: Int):
    simd.store(target, simd.exp(simd.load_floats(source)))


HALVES = np.arange(1 << 16, dtype=np.uint16)


def test_every_half_widens_exactly():
    np.testing.assert_array_equal(mapped(widen, HALVES, np.float32), HALVES.view(np.float16).astype(np.float32))


def test_floats_narrow_to_the_nearest_even_half():
    exact = HALVES.view(np.float16).astype(np.float32).view(np.uint32)
    noise = np.random.default_rng(0).integers(0, 1 << 32, 1 << 16, np.uint32)
    floats = np.concatenate([exact, exact + 0xFFF, exact + 0x1000, exact + 0x1001, noise]).view(np.float32)
    with np.errstate(all="ignore"):
        expected = floats.astype(np.float16)
    np.testing.assert_array_equal(mapped(narrow, floats, np.uint16).view(np.float16), expected)


def test_exp_is_accurate_and_keeps_its_special_values():
    x = np.linspace(-80, 80, 1 << 14, dtype=np.float32)
    np.testing.assert_allclose(mapped(exp, x, np.float32), np.exp(x.astype(np.float64)), rtol=4e-7)
    special = np.resize(np.array([-np.inf, -81, 0, np.nan], np.float32), LANES)
    np.testing.assert_array_equal(mapped(exp, special, np.float32)[:4], [0, 0, 1, np.nan])
