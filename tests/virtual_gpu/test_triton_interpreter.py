"""The virtual GPU's additions to the Triton interpreter: fast paths, lockstep and bounds checks.

Lockstep runs all the programs of a launch at once, where the interpreter runs them one by one.
"""

import ast
import contextlib
import gc
import inspect
import linecache
import operator
import runpy
import textwrap
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.language.semantic import IncompatibleTypeErrorImpl
from triton.runtime.interpreter import InterpretedFunction

from ehs_repro.virtual_gpu.errors import IllegalAddressError, NoStandInError
from ehs_repro.virtual_gpu.triton import launcher, sources
from ehs_repro.virtual_gpu.triton.lockstep import running
from ehs_repro.virtual_gpu.triton.shortcuts import SHORTCUTS

seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)
TYPES = (
    torch.int8,
    torch.uint8,
    torch.int32,
    torch.int64,
    torch.float32,
    torch.bool,
    torch.float16,
    torch.bfloat16,
)
REFUSALS = (IncompatibleTypeErrorImpl, ValueError, TypeError, ArithmeticError, AssertionError)
BOUNDARY_VALUES = (0, 1, -1, 2**31 - 1, -(2**31), 2**31, 2**32, 2**63 - 1, -(2**63))
numbers = st.integers(-9, 9) | st.sampled_from(BOUNDARY_VALUES) | st.integers(-(2**63), 2**63 - 1)
tensors = st.builds(
    lambda values, dtype: torch.tensor(values).to(dtype).cuda(),
    st.lists(numbers, min_size=4, max_size=4),
    st.sampled_from(TYPES) | st.sampled_from(TYPES[2:6]),
)
forms = st.sampled_from(["block", "column", "scalar", "literal", "argument"])
OPERATORS = [name.strip("_") for owner, name, _ in SHORTCUTS if owner is tl.tensor]
OPERATORS = [name for name in OPERATORS if name not in ("getitem", "to")]
scalars = numbers | st.sampled_from([0.0, -0.0, 0.1, -1.5, 1e-30, 1e30, -float("inf")])


@pytest.fixture(autouse=True, scope="module")
def interpreted():
    with mock.patch.object(launcher, "_MOST_DIRECT_PROGRAMS", 0):
        yield


@pytest.fixture(params=[0, 1], ids=["interpreted", "direct"])
def interpreted_or_direct(request, monkeypatch):
    monkeypatch.setattr(launcher, "_MOST_DIRECT_PROGRAMS", request.param)


@triton.jit
def run(BODY: tl.constexpr, left, right, number, LITERAL: tl.constexpr):
    BODY(left, right, number, LITERAL)


def operand(form, pointer, number, literal):
    if form in ("literal", "argument"):
        return literal if form == "literal" else number
    if form == "scalar":
        return tl.load(pointer)
    block = tl.load(pointer + tl.arange(0, 4))
    return block[:, None] if form == "column" else block


def outcome(body, left, right, number):
    """Return the type, shape and bytes of each result and the inputs' final bytes, or "refused"."""
    seen, left, right = [], left.clone(), right.clone()
    try:
        run[(1,)](lambda *given: seen.extend(body(*given)), left, right, number, number)
    except REFUSALS:
        return "refused"
    tensors = [value for value in seen if isinstance(value, tl.tensor)]
    # The interpreter keeps some masks as int8, with the same bytes.
    values = [(str(t.type), t.handle.data.shape, t.handle.data.tobytes()) for t in tensors]
    return values, left.view(torch.uint8).tolist(), right.view(torch.uint8).tolist()


def assert_as_without_shortcuts(*arguments):
    with contextlib.ExitStack() as stack:
        for owner, name, _ in SHORTCUTS:
            stack.enter_context(mock.patch.object(owner, name, getattr(owner, name).slow_path))
        expected = outcome(*arguments)
    assert outcome(*arguments) == expected


@pytest.mark.parametrize("name", OPERATORS)
@settings(seeded, max_examples=150)
@given(tensors, tensors, scalars, forms, forms)
def test_operator_fast_path(name, left, right, number, left_form, right_form):
    def body(left, right, *scalars):
        a, b = operand(left_form, left, *scalars), operand(right_form, right, *scalars)
        if hasattr(operator, f"__{name}__"):
            return [getattr(operator, f"__{name}__")(a, b)]
        return [getattr(operator, name[1:])(scalars[1], b)]

    assert_as_without_shortcuts(body, left, right, number)


floats = st.builds(
    lambda values, dtype: torch.tensor(values).to(dtype).cuda(),
    st.lists(st.floats(width=32), min_size=4, max_size=4),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
)


@pytest.mark.parametrize("name", ["int32", "int64", "float32", "float16", "bfloat16"])
@settings(seeded, max_examples=100)
@given(tensors | floats, st.sampled_from(["block", "column", "scalar"]))
def test_cast_and_casting_store_fast_paths(name, values, form):
    def body(left, right, *scalars):
        tl.store(right + tl.arange(0, 4), operand("block", left, *scalars))
        return [operand(form, left, *scalars).to(getattr(tl, name))]

    destination = torch.zeros(4, dtype=getattr(torch, name), device="cuda")
    assert_as_without_shortcuts(body, values, destination, 0)


@settings(seeded, max_examples=300)
@given(tensors | floats, tensors | floats, scalars, forms, forms, forms)
def test_where_fast_path(left, right, number, condition_form, left_form, right_form):
    def body(left, right, *scalars):
        a, b = operand(left_form, left, *scalars), operand(right_form, right, *scalars)
        return [tl.where(operand(condition_form, right, *scalars) > 0, a, b)]

    assert_as_without_shortcuts(body, left, right, number)


@pytest.mark.parametrize("ends", [(0, 4), (4, 12), (0, 3), (4, 4), (0.0, 4)])
def test_arange_fast_path(ends):
    def body(*unused):
        return [tl.arange(*ends), tl.arange(*ends)]

    assert_as_without_shortcuts(body, *[torch.zeros(4, device="cuda")] * 2, 0)


def test_the_autotuner_picks_the_fewest_programs():
    @triton.autotune([triton.Config({"BLOCK": size}) for size in (1, 4, 2)], key=[])
    @triton.jit
    def fill(pointer, BLOCK: tl.constexpr):
        tl.store(pointer + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), BLOCK)

    values = torch.zeros(4, dtype=torch.int32, device="cuda")
    fill[lambda meta: (4 // meta["BLOCK"],)](values)
    assert values.tolist() == [4] * 4


@seeded
@given(tensors, forms, st.lists(st.sampled_from([None, slice(None), slice(1)]), max_size=3))
def test_indexing_fast_path(values, form, axes):
    def body(left, right, *scalars):
        return [operand(form, left, *scalars)[tuple(axes)]]

    assert_as_without_shortcuts(body, values, values, 0)


@seeded
@given(tensors, tensors, numbers, forms)
def test_pointer_arithmetic_fast_path(left, right, number, form):
    def body(left, right, *scalars):
        offset = operand(form, right, *scalars)
        moved = (left + offset, offset + left, left - offset)
        return [pointer.to(tl.int64) - left.to(tl.int64) for pointer in moved]

    assert_as_without_shortcuts(body, left, right, number)


@settings(seeded, max_examples=300)
@given(tensors, tensors, scalars, forms, st.sampled_from([None, "lanes", "scalar"]), st.booleans())
def test_load_and_store_fast_paths(left, right, number, form, masking, is_block):
    def body(left, right, *scalars):
        at = tl.arange(0, 4) if is_block else 2
        mask = masking and operand("block" if masking == "lanes" else "scalar", right, 0, 0) > 0
        value = operand(form, right, *scalars)
        loaded = [tl.load(left + at, mask), tl.load(left + at, mask, masking and value)]
        tl.store(left + at, value, mask)
        return loaded

    assert_as_without_shortcuts(body, left, right, number)


@seeded
@given(tensors, numbers, st.sampled_from(["block", "scalar"]))
def test_randint_fast_path(offsets, seed, form):
    def body(left, right, seed, literal):
        return tl.randint4x(seed, operand(form, left, 0, 0).to(tl.int32))

    assert_as_without_shortcuts(body, offsets, offsets, seed)


@triton.jit
def touch(pointer, offset, HOW: tl.constexpr):
    indices = offset + tl.arange(0, 4)
    if HOW == "load":
        tl.load(pointer + indices)  # load
    elif HOW == "store":
        tl.store(pointer + indices, 1)  # store
    elif HOW == "atomic":
        tl.atomic_add(pointer + indices, 1)  # atomic
    elif HOW == "indirect":
        tl.store(tl.load(pointer).to(tl.pointer_type(tl.int64)) + indices, 7)  # indirect
    else:
        tl.store(pointer + indices, 1, mask=(indices >= 0) & (indices < 4))


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
@pytest.mark.parametrize("offset", [-1, 1, 1 << 40])
@pytest.mark.parametrize("how", ["load", "store", "atomic"])
@pytest.mark.usefixtures("interpreted_or_direct")
def test_out_of_bounds_access_names_the_kernel_and_line(how, offset, dtype):
    lines, first = inspect.getsourcelines(touch.fn)
    line = first + next(at for at, text in enumerate(lines) if text.endswith(f"# {how}\n"))
    values = torch.zeros(4, dtype=dtype, device="cuda")
    with pytest.raises(
        IllegalAddressError, match=rf"kernel touch .* test_triton_interpreter.py:{line}$"
    ):
        touch[(1,)](values, offset, how)
    assert not values.any()
    touch[(1,)](values, 0, how)
    touch[(1,)](values, offset, "masked")


@pytest.mark.usefixtures("interpreted_or_direct")
def test_pointer_loaded_from_a_tensor_is_bounds_checked():
    destination = torch.zeros(5, dtype=torch.int64, device="cuda")
    addresses = torch.tensor([destination.data_ptr()], device="cuda")
    touch[(1,)](addresses, 1, "indirect")
    assert destination.tolist() == [0, 7, 7, 7, 7]
    with pytest.raises(IllegalAddressError):
        touch[(1,)](addresses, 2, "indirect")


def test_unsupported_inline_assembly_raises():
    def body(left, *rest):
        tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(left)], tl.int32, True, 1)

    with pytest.raises(NoStandInError, match="inline assembly"):
        run[(1,)](body, torch.zeros(1, dtype=torch.int32, device="cuda"), None, 0, 0)


def test_inline_assembly_that_is_plain_arithmetic_is_computed():
    @triton.jit
    def sigmoid(values):
        text: tl.constexpr = (
            "{ .reg .f32 t; mul.rn.f32 t, $1, 0fBFB8AA3B; ex2.approx.f32 t, t; "
            "add.f32 t, t, 0f3F800000; rcp.approx.ftz.f32 $0, t; }"
        )
        at = values + tl.arange(0, 4)
        tl.store(at, tl.inline_asm_elementwise(text, "=f,f", [tl.load(at)], tl.float32, True, 1))

    given = torch.tensor([-3.0, -0.5, 0.0, 2.0])
    sigmoid[(1,)](values := given.cuda())
    torch.testing.assert_close(values.cpu(), given.sigmoid())


@triton.jit
def count_twice(counts, lengths, HOW: tl.constexpr):
    program = tl.program_id(0)
    tl.store(counts + program, tl.load(counts + program) + 1)
    length = tl.load(lengths + program)
    if HOW == "loop":
        for step in range(program, program + length):
            tl.store(counts + program, tl.load(counts + program) + step)
    elif HOW == "atomic":
        tl.atomic_add(counts + program, length)
    elif length > 1:
        tl.store(counts + program, tl.load(counts + program) + length)


@pytest.mark.parametrize("how", ["loop", "branch", "atomic"])
@seeded
@given(st.lists(st.integers(0, 3), min_size=1, max_size=80))
def test_diverging_programs_store_nothing_twice(how, lengths):
    counts = torch.zeros(len(lengths), dtype=torch.int32, device="cuda")
    with mock.patch.object(running, "_unsupported_kernels", set()):
        count_twice[(len(lengths),)](counts, torch.tensor(lengths, dtype=torch.int32).cuda(), how)
    added = {
        "loop": [sum(range(at, at + n)) for at, n in enumerate(lengths)],
        "branch": [n * (n > 1) for n in lengths],
        "atomic": lengths,
    }
    assert counts.tolist() == [1 + each for each in added[how]]


@triton.jit
def reshaping(values, out, HOW: tl.constexpr):
    indices = tl.arange(0, 4)
    block = tl.load(values + tl.program_id(0) * 16 + indices[:, None] * 4 + indices[None, :])
    tl.store(out + tl.program_id(0) * 4 + indices, HOW(block))


@pytest.mark.parametrize(
    "how",
    [
        lambda x: tl.sum(x.T, -1),
        lambda x: tl.argmax(x, 1) + tl.min(x) + x.shape[1] + x.numel,
        lambda x: tl.sum(tl.cumsum(x, 0) * tl.max(x, 1, keep_dims=True), 1),
        lambda x: tl.sum(tl.split(tl.reshape(x, (4, 2, 2)))[1], 1),
        lambda x: tl.sum(tl.permute(tl.join(x, tl.zeros_like(x) + 2), 2, 1, 0).reshape(8, 4), 0),
        lambda x: tl.sum(tl.broadcast_to(tl.sum(x, 0)[None, :], 2, 4), 0),
        lambda x: tl.sum(tl.broadcast(tl.sum(x, 0)[None, :], x)[0], 0),
        lambda x: tl.xor_sum(x, 0),
    ],
)
def test_shape_operations_in_lockstep_match_one_by_one(how):
    values = torch.randperm(80, generator=torch.Generator().manual_seed(0)).int().cuda()
    in_lockstep, one_by_one = torch.zeros(2, 20, dtype=torch.int32, device="cuda")
    with mock.patch.object(running, "_unsupported_kernels", set()):
        reshaping[(5,)](values, in_lockstep, how)
    with mock.patch.object(running, "_unsupported_kernels", {"reshaping"}):
        reshaping[(5,)](values, one_by_one, how)
    assert in_lockstep.tolist() == one_by_one.tolist() != [0] * 20


def test_out_of_bounds_access_is_found_in_lockstep():
    lengths, counts = (torch.zeros(n, dtype=torch.int32, device="cuda") for n in (4, 5))
    with (
        mock.patch.object(running, "_unsupported_kernels", set()),
        pytest.raises(IllegalAddressError),
    ):
        count_twice[(5,)](counts, lengths, "branch")


def test_kernel_source_lookup_matches_inspect_for_vllms_kernels():
    import vllm.model_executor.layers.fused_moe.fused_moe
    import vllm.v1.worker.gpu.model_runner  # noqa: F401

    kernels = [each.fn for each in gc.get_objects() if type(each) is InterpretedFunction]
    assert len(kernels) > 100
    for kernel in kernels:
        lines, first = inspect.getsourcelines(kernel)
        (right,) = ast.parse(textwrap.dedent("".join(lines))).body
        found = sources.definition_of(kernel)
        assert (found.lineno, found.end_lineno, len(found.body)) == (
            right.lineno + first - 1,
            right.end_lineno + first - 1,
            len(right.body),
        )


def test_rewritten_kernel_is_cached_until_its_source_changes(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    path = tmp_path / "kernel.py"

    def stored(number):
        body = f"@triton.jit\ndef kernel(out):\n    tl.store(out, {number})\n"
        path.write_text(f"import triton\nimport triton.language as tl\n{body}")
        linecache.clearcache()
        out = torch.zeros(1, dtype=torch.int32, device="cuda")
        runpy.run_path(str(path))["kernel"][(1,)](out)
        return out.item()

    with (
        mock.patch.object(sources, "shared_folder", shared),
        mock.patch.object(launcher, "_MOST_DIRECT_PROGRAMS", 0),
        mock.patch.object(sources, "_compiled", wraps=sources._compiled) as compiled,
    ):
        assert [stored(1), stored(1), stored(2)] == [1, 1, 2]
    assert compiled.call_count == 2
