"""Matrix products on the CPU: in floating point through oneDNN, and in int8 with a scale for each token and channel.

A few channels of a transformer's activations are far larger than the rest and would use up the eight bits.
Rotating weights and activations by one orthogonal matrix spreads them out, and leaves the product as it is.
The integer sums are exact, so a token's result does not depend on its batch.
"""

import functools
import logging
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from evaluate.models.engine import fused

log = logging.getLogger(__name__)
Product = Callable[[Tensor], Tensor]
_FEW_VALUES = 2**16
"""On a tensor this small, starting an operation takes longer than computing it."""
_TOLERANCES = {"float32": 1e-4, "bfloat16": 0.02, "int8": 0.04}
"""Rounding to each type leaves a trial's relative error below this, and a broken kernel is far above it."""


def passes_trial(name: str, multiply: Callable[[Tensor, Tensor], Tensor], tolerance: float) -> bool:
    """Tells whether `multiply(x, weight)` gives `x @ weight.T` for whole numbers up to 127, and warns if not.

    torch may drop or change a private call in any release.
    """
    random = torch.Generator().manual_seed(0)
    weight = torch.randn(64, 64, generator=random, dtype=torch.float32)
    weight[0] = 1  # with the first row of x, the largest sum that a kernel must hold
    try:
        for rows in (1, 40):
            x = torch.randint(-127, 128, (rows, 64), generator=random).float()
            x[0] = 127
            exact = x @ weight.T
            errors = (multiply(x, weight.clone()).float() - exact).norm(dim=1)
            if not (errors <= tolerance * exact.norm(dim=1)).all():
                raise ValueError("it gives wrong results")
    except Exception as error:  # a call that has changed can fail in any way, and all mean the same here
        cause = str(error).strip().partition("\n")[0]
        log.warning("%s does not work in torch %s (%s). Using a slower kernel.", name, torch.__version__, cause)
        return False
    return True


def expects_products(precision: str) -> bool:
    """Tells whether this processor and this build of torch should have oneDNN's products in float32 or bfloat16."""
    instructions = "avx512_bf16" if precision == "bfloat16" else "avx2"
    return bool(torch.cpu.get_capabilities().get(instructions)) and torch.backends.mkldnn.is_available()


@functools.cache
def has_products(precision: str) -> bool:
    """Tells whether oneDNN's products in float32 or bfloat16 are here, and work."""
    dtype = getattr(torch, precision)

    def multiply(x: Tensor, weight: Tensor) -> Tensor:
        """Averages both ways in which the engine multiplies: packed with a bias, and as the weights lie."""
        x = x.to(dtype)
        weight = weight.to(dtype)
        bias = 100 * weight[:, 0]
        packed = PackedProduct(weight, bias)(x).float() - bias
        return (packed + linear(x, weight)) / 2

    tolerance = _TOLERANCES["bfloat16" if precision == "bfloat16" else "float32"]
    return expects_products(precision) and passes_trial(f"oneDNN's {precision} product", multiply, tolerance)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    y: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return y


class PackedProduct:
    """`x @ weight.T + bias`, with the weights laid out once instead of at every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, 256)  # laid out for about so many rows
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self._weight, self._bias)


@functools.cache
def int8_kernel() -> str | None:
    """Names the kernel that makes int8 faster than float32 here, if one does and it works.

    `vnni` is oneDNN with all eight bits of the weights.
    `avx2` is FBGEMM for text and oneDNN for images. Where only one of those works, it does both, under its own name.
    """
    cpu = torch.cpu.get_capabilities()
    if cpu.get("avx512_vnni") and _works(_by_vnni):
        return "vnni"
    if not (cpu.get("avx2") and {"fbgemm", "onednn"} <= set(torch.backends.quantized.supported_engines)):
        return None
    working = [name for name in ("fbgemm", "onednn") if _works(_KERNELS[name])]
    if len(working) == 2:
        return "avx2"
    return working[0] if working else None


def has_int8() -> bool:
    """Tells whether int8 can be computed here at all. `torch._int_mm` runs on any processor, if slowly."""
    return int8_kernel() is not None or _works(_by_int_mm)


@functools.cache
def _works(kernel: Callable[[Tensor], Product]) -> bool:
    name = kernel.__name__.removeprefix("_by_")
    return passes_trial(f"The int8 kernel {name}", lambda x, weight: kernel(weight)(x), _TOLERANCES["int8"])


def int8_arithmetic() -> str:
    """Describes all beside the kernel that changes how int8 rounds. The words are part of the model's identity."""
    if has_products("bfloat16"):
        return "rotation by 64 and image attention in bfloat16"
    return "rotation by 32" if has_products("float32") else "rotation by 32, without oneDNN"


def _hadamard(size: int) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return matrix.div_(size**0.5)


@functools.cache
def _rotation() -> tuple[int, Product]:
    """Returns a block size, and a function that multiplies such blocks of channels by a Hadamard matrix."""
    if has_products("bfloat16"):  # which holds the entries, 1/8, exactly
        product = PackedProduct(_hadamard(64).bfloat16(), None)
        return 64, lambda blocks: product(blocks.bfloat16()).float()
    matrix = _hadamard(32)  # in float32, a larger one costs more than it gains
    if has_products("float32"):
        return 32, _quick_on_few_rows(matrix)
    return 32, lambda blocks: blocks @ matrix


def _quick_on_few_rows(matrix: Tensor) -> Product:
    """oneDNN takes longer to start than torch's own product takes on a few tokens.

    That one stands in only where it rounds alike, so that a token's result still does not depend on its batch.
    """
    packed = PackedProduct(matrix, None)

    @functools.cache
    def rounds_alike(count: int) -> bool:
        trial = torch.randn(count, len(matrix), generator=torch.Generator().manual_seed(0), dtype=matrix.dtype)
        return torch.equal(trial @ matrix, packed(trial))

    def multiply(blocks: Tensor) -> Tensor:
        is_few = blocks.numel() <= _FEW_VALUES
        return blocks @ matrix if is_few and rounds_alike(len(blocks)) else packed(blocks)

    return multiply


def _rotated(rows: Tensor) -> Tensor:
    """Rotates each block of channels. A last block is filled up with zeros, which leave the product as it is."""
    size, rotate = _rotation()
    missing = -rows.shape[1] % size
    if missing:
        rows = torch.nn.functional.pad(rows, (0, missing))
    return rotate(rows.reshape(-1, size)).view(rows.shape)


def _balanced_and_rotated(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a balanced and rotated copy of the weights, and the factors that the input channels need in return."""
    weight = weight.to(torch.float32, copy=True)
    balance = weight.square().mean(0).clamp_min(1e-16).pow(0.25)
    return _rotated(weight.div_(balance)), balance


def _largest(rows: Tensor) -> Tensor:
    """Finds each row's largest magnitude. On many values, two passes are faster than a copy for `abs`."""
    if rows.numel() <= _FEW_VALUES:
        return rows.abs().amax(1, keepdim=True).clamp_min_(1e-12)
    return torch.maximum(rows.amax(1, keepdim=True), rows.amin(1, keepdim=True).neg_()).clamp_min_(1e-12)


def _full_range(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds the weights for a kernel that adds in 32 bits, and returns them with their scales."""
    scale = _largest(weight) / 127
    return weight.div_(scale).round_().to(torch.int8), scale[:, 0]


def _by_int_mm(weight: Tensor) -> Product:
    quantized, scale = _full_range(weight)
    return lambda rows: torch._int_mm(rows.round_().to(torch.int8), quantized.T).float().mul_(scale)


def _on_bytes(quantized: Tensor, scale: Tensor) -> Product:
    """Prepares oneDNN's product of unsigned bytes, where 128 stands for zero. On signed ones it is far slower."""
    packed = torch.ops.onednn.qlinear_prepack(quantized, None)
    zeros = scale.long() * 0
    return lambda rows: torch.ops.onednn.qlinear_pointwise(
        rows, 1.0, 128, packed, scale, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )


def _by_vnni(weight: Tensor) -> Product:
    """Gives the results of `torch._int_mm`, with the weights laid out once instead of at every call."""
    multiply = _on_bytes(*_full_range(weight))
    # Flipping the top bit adds 128. torch converts to signed bytes several times faster than to unsigned ones.
    return lambda rows: multiply(rows.round_().to(torch.int8).view(torch.uint8).bitwise_xor_(128))


def _unsaturating(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds the weights for AVX2, and returns them with their scales.

    AVX2 adds neighbouring products with bytes up to 255 in 16 bits, so two neighbouring weights may come to 128 at
    most. They are scaled to 127, to which rounding adds up to 1.
    """
    neighbours = weight[:, ::2] + weight[:, 1::2]
    scale = torch.maximum(_largest(weight), _largest(neighbours)) / 127
    return weight.div_(scale).round_().to(torch.int8), scale[:, 0]


def _by_fbgemm(weight: Tensor) -> Product:
    """Prepares FBGEMM, which is the faster AVX2 kernel for a few rows."""
    quantized, scale = _unsaturating(weight)
    torch.backends.quantized.engine = "fbgemm"
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # quantized tensors are deprecated
        channels = torch._make_per_channel_quantized_tensor(quantized, scale.double(), scale.long() * 0, 0)
    packed = torch.ops.quantized.linear_prepack(channels, None)
    return lambda rows: torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32(rows, 1.0, 128, packed)


def _by_onednn(weight: Tensor) -> Product:
    """Prepares oneDNN, which is the faster AVX2 kernel for the thousand rows of an image."""
    multiply = _on_bytes(*_unsaturating(weight))
    return lambda rows: multiply(rows.add_(128.5).to(torch.uint8))


_KERNELS = {"vnni": _by_vnni, "int_mm": _by_int_mm, "fbgemm": _by_fbgemm, "onednn": _by_onednn}


class Int8Product:
    """`x @ weight.T + bias`. `many_rows` says that `x` will always have hundreds."""

    def __init__(self, weight: Tensor, bias: Tensor | None, many_rows: bool = False) -> None:
        weight, self._balance = _balanced_and_rotated(weight)
        kernel = int8_kernel() or "int_mm"
        if kernel == "avx2":
            kernel = "onednn" if many_rows else "fbgemm"
        self._multiply = _KERNELS[kernel](weight)
        self._bias = None if bias is None else bias.float()

    def __call__(self, x: Tensor) -> Tensor:
        rows = _rotated(x.reshape(-1, x.shape[-1]) * self._balance)
        scale = _largest(rows).div_(127)
        y = self._multiply(rows.div_(scale))
        y = y.mul_(scale) if self._bias is None else torch.addcmul(self._bias, y, scale, out=y)
        return y.view(*x.shape[:-1], -1)


def int8_product(weight: Tensor, bias: Tensor | None, many_rows: bool = False) -> Product:
    """Makes an `Int8Product`, or where it can be had, the fused kernel that gives the same results sooner."""
    build = _fused_build(many_rows)
    outputs, inputs = weight.shape
    if build and outputs % build.panel == 0 and inputs % build.block == 0 and _fusing_works(build):
        return _fused(build, weight, bias, many_rows)
    return Int8Product(weight, bias, many_rows)


def _fused_build(many_rows: bool) -> fused.Build | None:
    """Picks the build that rounds as torch does here. There is none where torch's kernel has faster instructions."""
    cpu = torch.cpu.get_capabilities()
    if not (fused.can_build() and has_products("float32")) or cpu.get("amx_int8"):
        return None
    if int8_kernel() == "vnni":
        return fused.VNNI_BFLOAT16 if has_products("bfloat16") else fused.VNNI
    if int8_kernel() != "avx2" or cpu.get("avx512_vnni") or (many_rows and cpu.get("avx_vnni")):
        return None
    return fused.AVX512 if cpu.get("avx512_bw") else fused.AVX2


def _fused(build: fused.Build, weight: Tensor, bias: Tensor | None, many_rows: bool) -> Product:
    weight, balance = _balanced_and_rotated(weight)
    quantized, scales = _full_range(weight) if int8_kernel() == "vnni" else _unsaturating(weight)
    bias = None if bias is None else bias.float()
    return fused.FusedProduct(build, quantized, scales, bias, balance, _hadamard(build.block), half_up=many_rows)


@functools.cache
def _fusing_works(build: fused.Build) -> bool:
    def multiply(x: Tensor, weight: Tensor) -> Tensor:
        for many_rows in (False, True):
            for bias in (None, weight[:, 0]):
                found = _fused(build, weight, bias, many_rows)(x)
                expected = Int8Product(weight, bias, many_rows)(x)
                if not torch.equal(found, expected):
                    raise ValueError("it rounds in another way than torch")
        return _fused(build, weight, None, False)(x)

    return passes_trial("The fused int8 kernel", multiply, _TOLERANCES["int8"])
