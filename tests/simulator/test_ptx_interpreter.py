"""Small hand-written kernels. The interpreter needs neither torch nor the stand-in runtime."""

import ctypes

import numpy as np
import pytest

from rngparity.simulator import SimulatorError
from rngparity.simulator.ptx.kernel import Kernel

pytestmark = pytest.mark.usefixtures("simulator_available")

# Each thread has four 64-bit cells at %row. It reads the last three, and its result goes to the first.
TEMPLATE = """
.version 8.7
.target sm_90
.address_size 64
PRELUDE
.visible .entry test(.param .u64 table)
{
    .reg .pred %p<4>;
    .reg .b64 %base, %row, %d, %a, %b, %c, %t<4>;
    .reg .b32 %thread, %block, %index;
    ld.param.u64 %base, [table];
    mov.u32 %thread, %tid.x;
    mov.u32 %block, %ctaid.x;
    mad.lo.s32 %index, %block, %ntid.x, %thread;
    mad.wide.u32 %row, %index, 32, %base;
    ld.global.v4.b64 {%d, %a, %b, %c}, [%row];
    BODY
    st.global.b64 [%row], %d;
    ret;
}
"""


def run(body, *inputs, result=np.uint32, grid=1, block=None, prelude="", **options):
    block = block or (len(inputs[0]) if inputs else 1)
    # Garbage above each input's width shows any instruction that reads more than it should.
    cells = aligned(np.full((grid * block, 4, 8), 0xA5, np.uint8))
    cells[:, 0] = 0
    for column, values in enumerate(inputs, 1):
        cells[:, column, : values.itemsize] = (
            np.ascontiguousarray(values).view(np.uint8).reshape(len(values), -1)
        )
    table = ctypes.c_void_p(cells.ctypes.data)
    arguments = ctypes.c_void_p(ctypes.addressof(table))
    kernel = Kernel(TEMPLATE.replace("PRELUDE", prelude).replace("BODY", body))
    kernel.launch((grid, 1, 1), (block, 1, 1), ctypes.addressof(arguments), **options)
    return cells[:, 0, : np.dtype(result).itemsize].copy().view(result).ravel()


def aligned(array):
    memory = np.empty(array.size + 32, np.uint8)
    copy = memory[-memory.ctypes.data % 32 :][: array.size].reshape(array.shape)
    copy[:] = array
    return copy


def integers(dtype):
    """Three columns, in which every pair of edge cases meets."""
    limits, random = np.iinfo(dtype), np.random.default_rng(0)
    edges = np.array([limits.min, limits.max, limits.max - 1, 0, 1, 7, -1 if limits.min else 2], dtype)
    columns = [column.ravel() for column in (*np.meshgrid(edges, edges), np.tile(edges, 7))]
    return [np.append(column, random.integers(limits.min, limits.max, 200, dtype)) for column in columns]


def floats(dtype):
    limits, random = np.finfo(dtype), np.random.default_rng(0)
    edges = np.array([0, -0.0, 1, -2.5, np.inf, np.nan, limits.max, limits.smallest_subnormal], dtype)
    return [
        np.append(column, (10 * random.standard_normal(300)).astype(dtype))
        for column in np.meshgrid(edges, edges)
    ]


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


INTEGER_TYPES = {"s16": np.int16, "s32": np.int32, "u32": np.uint32, "s64": np.int64, "u64": np.uint64}
INTEGER_CASES = {
    "add.T %d, %a, %b;": lambda a, b, c, bits: a + b,
    "sub.T %d, %a, %b;": lambda a, b, c, bits: a - b,
    "mul.lo.T %d, %a, %b;": lambda a, b, c, bits: a * b,
    "mul.hi.T %d, %a, %b;": lambda a, b, c, bits: a * b >> bits,
    "mad.hi.T %d, %a, %b, %c;": lambda a, b, c, bits: (a * b >> bits) + c,
    "div.T %d, %a, %b;": lambda a, b, c, bits: quotient(a, b) if b else -1,
    "rem.T %d, %a, %b;": lambda a, b, c, bits: a - quotient(a, b) * b if b else a,
    "min.T %d, %a, %b;": lambda a, b, c, bits: min(a, b),
    "max.T %d, %a, %b;": lambda a, b, c, bits: max(a, b),
    "abs.T %t0, %a; neg.T %d, %t0;": lambda a, b, c, bits: -abs(a),
    "and.T %t0, %a, %b; not.T %t1, %c; or.T %t0, %t0, %t1; xor.T %d, %t0, 5;": (
        lambda a, b, c, bits: (a & b | ~c) ^ 5
    ),
    "and.b32 %t0, %b, 127; shr.T %d, %a, %t0;": lambda a, b, c, bits: a >> (b & 127),
    "and.b32 %t0, %b, 127; shl.T %d, %a, %t0;": lambda a, b, c, bits: a << (b & 127),
    "setp.lt.T %p0, %a, %b; selp.T %d, %c, 3, %p0;": lambda a, b, c, bits: c if a < b else 3,
    "setp.ge.T %p0, %a, %b; @!%p0 mov.T %d, -9;": lambda a, b, c, bits: 0 if a >= b else -9,
    "add.cc.T %t0, %a, %b; addc.T %d, %c, 0;": lambda a, b, c, bits: c + (a % 2**bits + b % 2**bits >> bits),
    "sub.cc.T %t0, %a, %b; subc.T %d, %c, 0;": lambda a, b, c, bits: c - (a % 2**bits < b % 2**bits),
    "clz.T %d, %a;": lambda a, b, c, bits: bits - (a % 2**bits).bit_length(),
    "bfi.T %d, %a, %b, 4, 8;": lambda a, b, c, bits: b & ~0xFF0 | (a & 0xFF) << 4,
}


@pytest.mark.parametrize("name", INTEGER_TYPES)
@pytest.mark.parametrize("body", INTEGER_CASES)
def test_integers_agree_with_python(body, name):
    columns, bits = integers(INTEGER_TYPES[name]), int(name[1:])
    expected = [INTEGER_CASES[body](*map(int, row), bits) % 2**bits for row in zip(*columns, strict=True)]
    assert run(body.replace(".T", f".{name}"), *columns, result=f"uint{bits}").tolist() == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("mul.wide.s32 %d, -3, 0x40000000;", -3 * 2**30 % 2**64),
        ("mul.wide.u32 %d, -1, 2;", 2 * (2**32 - 1)),
        ("cvt.s64.s8 %d, 0x180;", 2**64 - 128),
        ("cvt.u64.u16 %d, -1;", 0xFFFF),
        ("bfe.u64 %d, 0xABCD, 4, 8;", 0xBC),
        ("bfe.s64 %d, 0xABCD, 4, 8;", 0xBC - 0x100 + 2**64),
        ("popc.b32 %d, -2;", 31),
        ("brev.b64 %d, 6;", 6 << 60),
        ("bfind.u32 %d, 0x50;", 6),
        ("bfind.shiftamt.u32 %d, 0x50;", 25),
        ("prmt.b32 %d, 0x33221100, 0xF7665544, 0xF150;", 0xFF115500),
        ("shf.l.wrap.b32 %d, 0x89ABCDEF, 0x01234567, 40; cvt.u64.u32 %d, %d;", 0x23456789),
        ("shf.r.clamp.b32 %d, 0x89ABCDEF, 0x01234567, 40; cvt.u64.u32 %d, %d;", 0x01234567),
        ("mov.b64 {%t0, %t1}, 0x1122334455667788; mov.b64 %d, {%t1, %t0};", 0x5566778811223344),
        ("st.global.u8 [%row+9], 0xFE; ld.global.s8 %d, [%row+9];", 2**64 - 2),
        ("cvt.rn.f32.s64 %d, 0x1000001000000001;", 0x5D800001),  # through double it would round down
        ("cvt.rzi.s32.f32 %d, 0f7FC00000;", 0),
        ("cvt.rzi.s32.f32 %d, 0f7F800000;", 2**31 - 1),
        ("cvt.rzi.u32.f32 %d, 0fBF800000;", 0),
        ("cvt.rni.s64.f32 %d, 0f40200000;", 2),
        ("cvt.rmi.s64.f32 %d, 0fC0200000;", 2**64 - 3),
        ("cvt.rpi.f32.f32 %d, 0f40200000;", 0x40400000),
        ("cvt.sat.f32.f32 %d, 0f40200000;", 0x3F800000),
        ("cvt.rn.bf16.f32 %d, 0f3F808000;", 0x3F80),
        ("cvt.rn.bf16.f32 %d, 0f3F818000;", 0x3F82),
        ("cvt.rz.f16.f32 %d, 0f7F000000;", 0x7BFF),
        ("cvt.rn.f16x2.f32 %t0, 0f3F800000, 0f40000000; add.f16x2 %d, %t0, %t0;", 0x40004400),
        ("add.rp.f32 %d, 0f3F800000, 0f00000001;", 0x3F800001),
        ("add.rz.f32 %d, 0f3F800000, 0f80000001;", 0x3F7FFFFF),
        ("fma.rm.f32 %d, 0f3F800001, 0fBF800001, 0f00000000;", 0xBF800003),
        ("fma.rn.f32 %d, 0f3F800001, 0f3F800001, 0fBF800002;", 0x28800000),  # unfused, it would be 0
        ("mul.ftz.f32 %d, 0f00000001, 0f7F000000;", 0),
        ("min.f32 %d, 0f00000000, 0f80000000;", 0x80000000),
        ("copysign.f32 %d, 0fBF800000, 0f40000000;", 0xC0000000),
    ],
)
def test_single_values(body, expected):
    assert hex(run(body, result=np.uint64)[0]) == hex(expected)


FLOAT_TYPES = {"f16": np.float16, "f32": np.float32, "f64": np.float64}
FLOAT_CASES = {
    "add.rn.T %d, %a, %b;": np.add,
    "sub.T %d, %a, %b;": np.subtract,
    "mul.T %d, %a, %b;": np.multiply,
    "div.rn.T %d, %a, %b;": np.divide,
    "max.T %d, %a, %b;": np.fmax,
    "min.NaN.T %d, %a, %b;": np.minimum,
    "abs.T %t0, %a; sqrt.rn.T %t0, %t0; neg.T %d, %t0;": lambda a, b: -np.sqrt(abs(a)),
    "setp.ne.T %p0, %a, %b; selp.T %d, %a, %b, %p0;": lambda a, b: np.where((a < b) | (a > b), a, b),
    "setp.geu.T %p0, %a, %b; selp.T %d, %b, %a, %p0;": lambda a, b: np.where(a < b, a, b),
}


@pytest.mark.parametrize("name", FLOAT_TYPES)
@pytest.mark.parametrize("body", FLOAT_CASES)
def test_floats_agree_with_numpy(body, name):
    columns = floats(FLOAT_TYPES[name])
    with np.errstate(all="ignore"):
        expected = FLOAT_CASES[body](*columns)
    np.testing.assert_array_equal(
        run(body.replace(".T", f".{name}"), *columns, result=expected.dtype), expected
    )


def test_every_half_and_every_midpoint_converts_like_numpy():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    singles = halves.astype(np.float32)
    np.testing.assert_array_equal(
        run("cvt.f32.f16 %d, %a;", halves, result=np.float32, grid=64, block=1024), singles
    )
    with np.errstate(all="ignore"):
        midpoints = (singles + np.roll(singles, 1)) / 2
    got = run("cvt.rn.f16.f32 %d, %a;", midpoints, result=np.float16, grid=64, block=1024)
    np.testing.assert_array_equal(got, midpoints.astype(np.float16))


def test_a_loop_longer_than_a_turn():
    body = """
        mov.u32 %t0, 0;
    again:
        add.u32 %d, %d, %thread;
        add.u32 %t0, %t0, 1;
        setp.lt.u32 %p0, %t0, 50000;
        @%p0 bra again;
    """
    assert run(body, block=3).tolist() == [0, 50000, 100000]


def test_calls_scopes_and_initialised_variables():
    prelude = """
    .global .align 4 .u32 primes[3] = {2, 3, 5};
    .func (.param .b32 out) prime(.param .b32 in)
    {
        .reg .b64 %a, %d;
        ld.param.u32 %a, [in];
        mad.wide.u32 %a, %a, 4, primes;
        ld.global.u32 %d, [%a];
        st.param.b32 [out], %d;
        ret;
    }
    """
    call = """{
        .param .b32 x;
        .param .b32 y;
        st.param.b32 [x], IN;
        call.uni (y), prime, (x);
        ld.param.b32 OUT, [y];
    }"""
    body = f"""
        mov.u32 %d, 100;
        {call.replace("IN", "%thread").replace("OUT", "%t0")}
        {call.replace("IN", "2").replace("OUT", "%t1")}
        {{ .reg .b32 %d; mov.u32 %d, 0; }}
        mad.lo.u32 %d, %t0, %t1, %d;
    """
    assert run(body, block=3, prelude=prelude).tolist() == [110, 115, 125]


def test_shared_and_local_memory_across_a_barrier():
    body = """
        .local .align 4 .b8 mine[4];
        .shared .align 4 .b8 fixed[4];
        st.local.u32 [mine], %index;
        st.shared.u32 [fixed], 1000;
        mad.lo.u32 %t0, %thread, 4, dynamic;
        st.shared.u32 [%t0], %index;
        bar.sync 0;
        sub.u32 %t0, 69, %thread;
        mad.lo.u32 %t0, %t0, 4, dynamic;
        cvta.shared.u64 %t0, %t0;
        ld.u32 %t1, [%t0];
        ld.local.u32 %t2, [mine];
        ld.shared.u32 %t3, [fixed];
        mad.lo.u32 %d, %t1, %t3, %t2;
    """
    prelude = ".extern .shared .align 16 .b8 dynamic[];"
    index = np.arange(140).reshape(2, 70)
    got = run(body, grid=2, block=70, prelude=prelude, shared_bytes=280)
    assert got.tolist() == (1000 * index[:, ::-1] + index).ravel().tolist()


def test_an_asynchronous_copy_can_write_zeros():
    body = """
        .shared .align 8 .b8 cells[16];
        mad.lo.u32 %t0, %thread, 8, cells;
        st.shared.u64 [%t0], -1;
        setp.eq.u32 %p0, %thread, 1;
        cp.async.ca.shared.global [%t0], [%row+8], 8, %p0;
        cp.async.wait_all;
        ld.shared.u64 %d, [%t0];
    """
    assert run(body, np.array([2**40 + 1, 5], np.uint64), result=np.uint64).tolist() == [2**40 + 1, 0]


@pytest.mark.parametrize(
    ("mode", "limits", "source"),
    [
        ("bfly", 31, lambda lane: lane ^ 3),
        ("down", 31, lambda lane: lane + 3 if lane < 29 else None),
        ("up", 0, lambda lane: lane - 3 if lane >= 3 else None),
        ("idx", 0x181F, lambda lane: lane // 8 * 8 + 3),
    ],
)
def test_shuffles(mode, limits, source):
    body = (
        f"mov.u32 %d, %thread; shfl.sync.{mode}.b32 %d|%p0, %d, 3, {limits}, -1; @!%p0 add.u32 %d, %d, 100;"
    )
    warp = np.array([lane + 100 if source(lane) is None else source(lane) for lane in range(32)])
    assert run(body, block=64).tolist() == [*warp, *warp + 32]


def test_named_barriers_hold_only_their_own_threads():
    body = """
        setp.ge.u32 %p0, %thread, 32;
        @%p0 bra second;
        bar.sync 2, 64;
        ld.global.u32 %d, [%base+8];
        bra done;
    second:
        bar.sync 1, 32;
        st.global.u32 [%base+8], 7;
        bar.sync 2, 64;
    done:
    """
    assert run(body, block=64).tolist() == [7] * 32 + [0] * 32


@pytest.mark.parametrize("pause", ["nanosleep.u32 8;", ""])
def test_blocks_can_wait_for_later_ones(pause):
    body = f"""
        atom.global.add.u32 %t0, [arrived], 1;
    poll:
        {pause}
        ld.volatile.global.u32 %d, [arrived];
        setp.lt.u32 %p0, %d, 40;
        @%p0 bra poll;
        mad.lo.u32 %d, %d, 100, %t0;
    """
    got = run(body, grid=20, block=2, prelude=".global .u32 arrived;")
    assert sorted(got.tolist()) == list(range(4000, 4040))


def test_compare_and_swap_has_one_winner():
    body = "add.u32 %t0, %thread, 1; atom.global.cas.b32 %d, [owner], 0, %t0;"
    assert run(body, block=4, prelude=".global .u32 owner;").tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize(
    "instruction",
    [
        "wgmma.fence.sync.aligned",
        "add.sat.s32 %d, %a, %b",
        "cvt.rna.tf32.f32 %d, %a",
        "mov.u64 %d, %clock64",
        "setp.lt.and.s32 %p0, %a, %b, %p1",
        "add.f32 %d, %a",
        "bar.arrive 0, 32",
        "call.uni vprintf, (%a)",
    ],
)
def test_an_unmodelled_instruction_is_named_when_reached(instruction):
    with pytest.raises(SimulatorError, match="does not model") as raised:
        run(f"{instruction};")
    assert f"`{instruction}`" in str(raised.value)
    assert run(f"setp.eq.u32 %p0, %thread, 9; @%p0 {instruction}; mov.u32 %d, 1;").tolist() == [1]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("setp.eq.u32 %p0, %thread, 0; @%p0 bar.sync 1; bar.sync 0;", "bar.sync 1`.* is deadlocked"),
        ("forever: nanosleep.u32 8; bra forever;", "deadlocked or in an endless loop"),
        ("forever: bar.sync 0; bra forever;", "deadlocked or in an endless loop"),
        ("ld.global.v2.u32 {%t0, %t1}, [%row+4];", "misaligned"),
        ("st.shared.u32 [4096], 1;", "outside its shared memory"),
        ("call.uni __assertfail, (%a);", "failed an assertion"),
        ("bra nowhere;", "unknown label nowhere"),
        ("twice: twice:", "two labels twice"),
        (".texref t;", "cannot read this PTX"),
    ],
)
def test_a_broken_kernel_is_an_error(body, message):
    with pytest.raises(SimulatorError, match=message):
        run(body, block=2, patience=10**5)


def test_an_endless_loop_ends_with_the_default_patience():
    with pytest.raises(SimulatorError, match="endless loop"):
        run("forever: bra forever;", grid=2, block=32)


def test_an_impossible_launch_is_an_error():
    with pytest.raises(SimulatorError, match="cannot have the grid"):
        run("", block=1025)


def test_a_module_needs_one_kernel():
    with pytest.raises(SimulatorError, match="exactly one kernel, not 0"):
        Kernel(".version 8.7")
