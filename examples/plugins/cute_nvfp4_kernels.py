"""NVFP4 along the rows and down the columns, from one staged read. docs/quantization.md has the arithmetic."""

import functools
from collections.abc import Callable, Sequence

import cuda.bindings.driver as cuda
import cutlass
import torch
from cutlass import Float32, Int32, Int64, Uint8, cute
from cutlass._mlir.dialects import llvm
from cutlass.cute.runtime import make_ptr

BLOCK = 16  # Values under one scale.
TILE = 128
SPAN = TILE // BLOCK
# The values in 16 staged rows, and a gap that puts the 8 blocks of a column in different banks.
BAND = BLOCK * TILE + 8
THREADS = 256
PACKET = 4  # Values in one load of the amax pass.
LARGEST = torch.finfo(torch.float32).max
ELEMENTS = {torch.bfloat16: cutlass.BFloat16, torch.float16: cutlass.Float16}


def ptx(result: type, code: str, *operands: Float32 | Int32 | Int64, writes: bool = False) -> Float32 | Int32:
    """Inline PTX, for instructions that the DSL lacks, and for roundings that a compiler must not merge."""
    letters = {Float32: "f", Int32: "r", Int64: "l"}
    constraints = ",".join([f"={letters[result]}", *(letters[type(operand)] for operand in operands)])
    values = [operand.ir_value() for operand in operands]
    return result(llvm.inline_asm(result.mlir_type, values, code, constraints, has_side_effects=writes))


def binary(instruction: str) -> Callable:
    return lambda a, b: ptx(Float32, f"{instruction}.f32 $0, $1, $2;", Float32(a), Float32(b))


times, over, least, most = map(binary, ("mul.rn", "div.rn", "min", "max.NaN"))  # `least` skips NaN.


def magnitude(x: Float32) -> Float32:
    return ptx(Float32, "abs.f32 $0, $1;", x)


def bits(x: Float32) -> Int32:
    return ptx(Int32, "mov.b32 $0, $1;", x)


def to_e4m3(x: Float32) -> Int32:
    return ptx(Int32, "{.reg .b16 h; cvt.rn.satfinite.e4m3x2.f32 h, 0f00000000, $1; cvt.u32.u16 $0, h;}", x)


def from_e4m3(code: Int32) -> Float32:
    widen = "cvt.u16.u32 h, $1; cvt.rn.f16x2.e4m3x2 w, h; cvt.u16.u32 h, w; cvt.f32.f16 $0, h;"
    return ptx(Float32, f"{{.reg .b16 h; .reg .b32 w; {widen}}}", code)


def to_e2m1(x: Float32) -> Int32:
    """The magnitudes' codes lie on three lines. Adding 2^23 rounds to the nearest-even code, in the low bits."""
    t, anchor = magnitude(x), 2.0**23
    code = least(least(t * 2.0 + anchor, t + (anchor + 2)), least(t * 0.5 + (anchor + 4), anchor + 7))
    return (bits(code) & 7) | ((bits(x) >> 28) & 8)


def floats(values: cute.TensorSSA) -> list[Float32]:
    """One at a time: version 4.2 loses the conversion of a whole vector that it has loaded from shared memory."""
    return [values[i].to(Float32) for i in range(cute.size(values.shape))]


def amax_of(values: list[Float32], start: Float32 | float = 0.0) -> Float32:
    return functools.reduce(most, map(magnitude, values), start)


def tensor_scale(amax: Float32) -> tuple[Float32, Float32]:
    """What turns a block's amax into its scale, and the inverse of the tensor's scale."""
    scale = least(over(448 * 6, amax), LARGEST)
    scale = Float32(cutlass.select_((amax == 0.0) | (scale == 0.0), Float32(1), scale))
    return times(scale, 1 / 6), over(1, scale)


def encode_block(values: list[Float32], to_scale: Float32, inverse: Float32) -> tuple[Int64, Uint8]:
    """A block's 16 codes, and its scale."""
    scale = to_e4m3(times(amax_of(values), to_scale))
    multiplier = least(over(1, times(from_e4m3(scale), inverse)), LARGEST)
    codes = [to_e2m1(times(value, multiplier)) << (4 * (i % 8)) for i, value in enumerate(values)]
    low, high = (functools.reduce(lambda a, b: a | b, half) for half in (codes[:8], codes[8:]))
    return ptx(Int64, "mov.b64 $0, {$1, $2};", low, high), scale.to(Uint8)


@cute.kernel
def amax_kernel(x: cute.Tensor, amax: cute.Pointer) -> None:
    thread, _, _ = cute.arch.thread_idx()
    first, step = cute.arch.block_idx()[0] * THREADS + thread, cute.arch.grid_dim()[0] * THREADS
    found = Float32(0)
    for packet in cutlass.range(first, x.shape[0], step, unroll=8):
        found = amax_of(floats(x[packet, None].load()), found)
    for level in cutlass.range_constexpr(5):
        found = most(found, cute.arch.shuffle_sync_bfly(found, 1 << level))
    if thread % 32 == 0:  # Magnitudes order as their bits do.
        ptx(Int32, "atom.global.max.s32 $0, [$1], $2;", Int64(amax.toint()), bits(found), writes=True)


@cute.kernel
def cast_kernel(x: cute.Tensor, rowwise: tuple, columnwise: tuple) -> None:
    """`x` is [rows, blocks, 16]. Each output is its codes and its scales, by line and block, and its amax."""
    thread, _, _ = cute.arch.thread_idx()
    tile, tiles_across = cute.arch.block_idx()[0], cute.ceil_div(x.shape[1], SPAN)
    down, across = tile // tiles_across, tile % tiles_across
    line, block = thread // SPAN, thread % SPAN

    memory = (
        cutlass.utils.SmemAllocator().allocate_tensor(x.element_type, cute.make_layout(SPAN * BAND), 16).iterator
    )
    by_rows = cute.make_tensor(
        memory, cute.make_layout(((BLOCK, SPAN), SPAN, BLOCK), stride=((TILE, BAND), BLOCK, 1))
    )
    by_columns = cute.make_tensor(memory, cute.make_layout((TILE, SPAN, BLOCK), stride=(1, BAND, TILE)))

    for row in cutlass.range(line, TILE, THREADS // SPAN, unroll=4):
        if down * TILE + row < x.shape[0] and across * SPAN + block < x.shape[1]:
            by_rows[row, block, None].store(x[down * TILE + row, across * SPAN + block, None].load())
    cute.arch.sync_threads()
    cast_lines(by_rows, rowwise, down * TILE, across * SPAN + block, line, block)
    cast_lines(by_columns, columnwise, across * TILE, down * SPAN + block, line, block)


@cute.jit
def cast_lines(
    tile: cute.Tensor, output: tuple, first_line: Int32, out_block: Int32, start: Int32, block: Int32
) -> None:
    codes, scales, amax = output
    to_scale, inverse = tensor_scale(amax[0])
    for line in cutlass.range(start, TILE, THREADS // SPAN):
        if first_line + line < codes.shape[0] and out_block < codes.shape[1]:
            word, scale = encode_block(floats(tile[line, block, None].load()), to_scale, inverse)
            codes[first_line + line, out_block] = word
            scales[first_line + line, out_block] = scale


def as_output(pointers: Sequence[cute.Pointer], lines: Int32, blocks: Int32, swizzled: bool) -> tuple:
    scales = plain = cute.make_layout((lines, blocks), stride=(blocks, 1))
    if swizzled:  # Atoms of 128 lines by 4 blocks.
        atoms = cute.ceil_div(blocks, 4)
        shape = (32, 4, cute.ceil_div(lines, 128)), (4, atoms)
        scales = cute.make_layout(shape, stride=((16, 4, 512 * atoms), (1, 512)))
    return tuple(map(cute.make_tensor, pointers, (plain, scales, cute.make_layout(1))))


@cute.jit
def launch_amax(x: cute.Pointer, amax: cute.Pointer, packets: Int32, grid: Int32, stream: cuda.CUstream) -> None:
    values = cute.make_tensor(x, cute.make_layout((packets, PACKET), stride=(PACKET, 1)))
    amax_kernel(values, amax).launch(grid=[grid, 1, 1], block=[THREADS, 1, 1], stream=stream)


@cute.jit
def launch_cast(
    x: cute.Pointer,
    codes: cute.Pointer,
    scales: cute.Pointer,
    amax: cute.Pointer,
    second_codes: cute.Pointer,
    second_scales: cute.Pointer,
    second_amax: cute.Pointer,
    rows: Int32,
    columns: Int32,
    stream: cuda.CUstream,
    swizzled: cutlass.Constexpr,
) -> None:
    layout = cute.make_layout((rows, columns // BLOCK, BLOCK), stride=(cute.assume(columns, BLOCK), BLOCK, 1))
    rowwise = as_output((codes, scales, amax), rows, columns // BLOCK, swizzled)
    columnwise = as_output((second_codes, second_scales, second_amax), columns, rows // BLOCK, swizzled)
    tiles = cute.ceil_div(rows, TILE) * cute.ceil_div(columns, TILE)
    cast_kernel(cute.make_tensor(x, layout), rowwise, columnwise).launch(
        grid=[tiles, 1, 1], block=[THREADS, 1, 1], smem=SPAN * BAND * 2, stream=stream
    )


@functools.cache
def compiled(device: torch.device, dtype: torch.dtype, swizzled: bool) -> tuple[Callable, Callable]:
    """Functions of torch tensors, of any size, that raise an amax to that of `x`, and that cast `x`."""

    def pointer(element: type, tensor: torch.Tensor | None, alignment: int) -> cute.Pointer:
        address = 0 if tensor is None else tensor.data_ptr()
        return make_ptr(element, address, cute.AddressSpace.gmem, assumed_align=alignment)

    def output(data: torch.Tensor | None, scales: torch.Tensor | None, amax: torch.Tensor | None) -> tuple:
        return pointer(Int64, data, 8), pointer(Uint8, scales, 1), pointer(Float32, amax, 4)

    def stream() -> cuda.CUstream:
        return cuda.CUstream(torch.cuda.current_stream(device).cuda_stream)

    any_x, any_output, size = pointer(ELEMENTS[dtype], None, 16), output(None, None, None), Int32(0)
    amax_function = cute.compile(launch_amax, any_x, any_output[2], size, size, stream())
    cast_function = cute.compile(launch_cast, any_x, *any_output, *any_output, size, size, stream(), swizzled)
    grid = 8 * torch.cuda.get_device_properties(device).multi_processor_count

    def find_amax(x: torch.Tensor, amax: torch.Tensor) -> None:
        amax_function(
            pointer(ELEMENTS[dtype], x, 16), pointer(Float32, amax, 4), x.numel() // PACKET, grid, stream()
        )

    def cast_both(x: torch.Tensor, first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> None:
        cast_function(pointer(ELEMENTS[dtype], x, 16), *output(*first), *output(*second), *x.shape, stream())

    return find_amax, cast_both
