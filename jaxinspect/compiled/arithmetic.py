"""The FLOPs of HLO instructions. XLA's own count is of a whole module, and takes loops once."""

import math
import re
from typing import Any

from .hlo import Instruction, Module, arrays_in

_CONTRACTED = re.compile(r'lhs_contracting_dim(?:s=\{|ensions":\[)([\d,"]*)')
_KERNEL_LABELS = re.compile(r"dim_labels=\w+_(\w+)->")
_WINDOW = re.compile(r"window=\{size=([\dx]+)")
_INPUT_DILATION = re.compile(r"lhs_dilate=([\dx]+)")
_LIBRARY = re.compile(
    r'custom_call_target="'
    r"(?:__cublas\$(?:gemm|lt\$matmul)|__cudnn\$conv(BackwardInput|BackwardFilter)?)"
)
_ATTENTION = re.compile(
    r'custom_call_target="__cudnn\$fmha\w*?(?P<backward>Backward)?(?:F8)?"'
    r'.*"intermediate_tensor_shape":\{[^{}]*?"dimensions":\[(?P<scores>[\d,"]*)'
    r'.*"mask_type":"(?P<mask>NO_MASK|CAUSAL)"'
)
"""What a mask of padding leaves depends on the data, so that work stays unknown."""
_SLIDING_WINDOW = re.compile(r'"sliding_window_length":"?([1-9]\d*)')
_ARITHMETIC = """abs add and clamp compare convert divide maximum minimum multiply negate not or
    remainder select shift-left shift-right-arithmetic shift-right-logical sign subtract xor"""
_ONE_EACH = frozenset(_ARITHMETIC.split())
_FUNCTIONS = """atan2 cbrt cosine erf exponential exponential-minus-one log log-plus-one logistic
    power rsqrt sine sqrt tan tanh"""
_TRANSCENDENTAL = frozenset(_FUNCTIONS.split())
_OPAQUE = re.compile(
    r"custom-call|cholesky|triangular-solve|fft|sort|rng.*|(ragged|scaled)-dot|(ragged-)?all-.*|"
    r"reduce-scatter.*|collective-.*|async-.*|send.*|recv.*"
)
_DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}


def flops_of(compiled: Any, module: Module) -> float:
    """XLA's count on one device, and that of each further step of loops whose length it knows."""
    counted = xla_flops(compiled, module)
    if not any(x.opcode == "while" for x in module.instructions.values()) and counted is not None:
        return counted
    once, every = _flops_in(module, module.entry.instructions)
    return float(max(counted or 0, once) + every - once)


def xla_flops(compiled: Any, module: Module) -> float | None:
    """XLA's count, with each loop's body once. Or ours, where XLA leaves out cuBLAS's products."""
    counted = float((compiled.cost_analysis() or {}).get("flops", -1))
    if any(map(is_library_product, module.instructions.values())):
        return max(counted, float(_flops_in(module, module.entry.instructions)[0]))
    return counted if counted >= 0 else None


def _flops_in(module: Module, instructions: list[Instruction]) -> tuple[int, int]:
    """With the body of each loop counted once, and at every step."""
    once = every = 0
    for x in instructions:
        inside = module.inside(x)
        first, total = _flops_in(module, inside) if inside else (_own_flops(module, x),) * 2
        steps = x.trip_count if x.opcode == "while" else None
        once, every = once + first, every + total * (1 if steps is None else steps)
    return once, every


def steps_of(module: Module, instruction: Instruction) -> int:
    """Its FLOPs. A function such as `exp` counts one for each element, where XLA counts none."""
    is_function = instruction.opcode in _TRANSCENDENTAL
    return instruction.size if is_function else _own_flops(module, instruction)


def is_counted(instruction: Instruction) -> bool:
    """Whether the HLO tells how much work it does."""
    return is_library_product(instruction) or not _OPAQUE.fullmatch(instruction.opcode)


def is_library_product(instruction: Instruction) -> bool:
    """Whether it is a call of cuBLAS or cuDNN. XLA uses their names for AMD's libraries too."""
    is_call = instruction.opcode == "custom-call"
    return is_call and any(x.search(instruction.text) for x in (_LIBRARY, _ATTENTION))


def product_dtype(module: Module, instruction: Instruction) -> str | None:
    """The float dtype that a product or a convolution multiplies in."""
    if instruction.opcode in ("dot", "convolution") or is_library_product(instruction):
        for operand in _operands(module, instruction)[:1]:
            return _DTYPES.get(next(arrays_in(operand.shape)).dtype)
    return None


def _operands(module: Module, instruction: Instruction) -> list[Instruction]:
    return [module.instructions[x] for x in instruction.operands[:3] if x in module.instructions]


def _own_flops(module: Module, instruction: Instruction) -> int:
    opcode, text, size = instruction.opcode, instruction.text, instruction.size
    if opcode in _ONE_EACH:
        return size
    operands = _operands(module, instruction)
    if opcode in ("dot", "convolution") or is_library_product(instruction):
        if opcode == "custom-call" and (attention := _ATTENTION.search(text)):
            return _of_attention(attention, operands)
        if operands and (axes := _CONTRACTED.search(text)):
            return 2 * size * math.prod(operands[0].dimensions[x] for x in _numbers(axes[1]))
        return _of_convolution(instruction, operands)
    if opcode == "reduce-window" and (window := _WINDOW.search(text)):
        return size * math.prod(_numbers(window[1]))
    return operands[0].size if opcode == "reduce" and operands else 0


def _of_attention(call: re.Match[str], operands: list[Instruction]) -> int:
    """Of the scores that the mask leaves. The backward pass computes them again."""
    *batch, queries, keys = _numbers(call["scores"])
    window = _SLIDING_WINDOW.search(call.string)
    seen = min(keys, int(window[1])) if window else keys
    hidden = min(seen, queries) if call["mask"] == "CAUSAL" else 0
    # The first queries of a causal mask have fewer keys before them.
    scores = queries * seen - sum(range(seen - hidden, seen))
    of_keys, of_values = (operands[n].dimensions[-1] for n in (0, 2))
    terms = 3 * of_keys + 2 * of_values if call["backward"] else of_keys + of_values
    return 2 * math.prod(batch) * scores * terms


def _of_convolution(instruction: Instruction, operands: list[Instruction]) -> int:
    """cuDNN's backward calls have the labels of the forward one, with its arrays in other roles."""
    text = instruction.text
    if len(operands) < 2 or not (labels := _KERNEL_LABELS.search(text)):
        return 0
    library, dilation = _LIBRARY.search(text), _INPUT_DILATION.search(text)
    roles = {
        "BackwardInput": (operands[0], operands[1]),
        "BackwardFilter": (operands[1], instruction),
    }
    output, kernel = roles.get(library[1] if library else "", (instruction, operands[1]))
    pairs = zip(labels[1], kernel.dimensions, strict=False)
    terms = output.size * math.prod(n for label, n in pairs if label != "o")
    return 2 * terms // math.prod(_numbers(dilation[1]) if dilation else ())


def _numbers(text: str) -> list[int]:
    return [*map(int, re.findall(r"\d+", text))]
