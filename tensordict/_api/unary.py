"""Pointwise functions of one container."""

from __future__ import annotations

from typing import Self

import torch
from torch import Tensor

from tensordict._core.node import Node
from tensordict._math.inplace import modify
from tensordict._math.pairwise import unary


class UnaryOps(Node):
    """Pointwise functions of one container. Non-tensor entries pass through unchanged."""

    def abs(self) -> Self:
        """Return the absolute value of each element."""
        return unary(self, torch.abs)

    def abs_(self) -> Self:
        """Apply `abs` in place."""
        return modify(self, Tensor.abs_)

    def acos(self) -> Self:
        """Return the arccosine of each element."""
        return unary(self, torch.acos)

    def acos_(self) -> Self:
        """Apply `acos` in place."""
        return modify(self, Tensor.acos_)

    def asin(self) -> Self:
        """Return the arcsine of each element."""
        return unary(self, torch.asin)

    def asin_(self) -> Self:
        """Apply `asin` in place."""
        return modify(self, Tensor.asin_)

    def atan(self) -> Self:
        """Return the arctangent of each element."""
        return unary(self, torch.atan)

    def atan_(self) -> Self:
        """Apply `atan` in place."""
        return modify(self, Tensor.atan_)

    def ceil(self) -> Self:
        """Return the ceiling of each element."""
        return unary(self, torch.ceil)

    def ceil_(self) -> Self:
        """Apply `ceil` in place."""
        return modify(self, Tensor.ceil_)

    def cos(self) -> Self:
        """Return the cosine of each element."""
        return unary(self, torch.cos)

    def cos_(self) -> Self:
        """Apply `cos` in place."""
        return modify(self, Tensor.cos_)

    def cosh(self) -> Self:
        """Return the hyperbolic cosine of each element."""
        return unary(self, torch.cosh)

    def cosh_(self) -> Self:
        """Apply `cosh` in place."""
        return modify(self, Tensor.cosh_)

    def erf(self) -> Self:
        """Return the error function of each element."""
        return unary(self, torch.erf)

    def erf_(self) -> Self:
        """Apply `erf` in place."""
        return modify(self, Tensor.erf_)

    def erfc(self) -> Self:
        """Return the complementary error function of each element."""
        return unary(self, torch.erfc)

    def erfc_(self) -> Self:
        """Apply `erfc` in place."""
        return modify(self, Tensor.erfc_)

    def exp(self) -> Self:
        """Return the exponential of each element."""
        return unary(self, torch.exp)

    def exp_(self) -> Self:
        """Apply `exp` in place."""
        return modify(self, Tensor.exp_)

    def expm1(self) -> Self:
        """Return `exp(x) - 1` for each element `x`."""
        return unary(self, torch.expm1)

    def expm1_(self) -> Self:
        """Apply `expm1` in place."""
        return modify(self, Tensor.expm1_)

    def floor(self) -> Self:
        """Return the floor of each element."""
        return unary(self, torch.floor)

    def floor_(self) -> Self:
        """Apply `floor` in place."""
        return modify(self, Tensor.floor_)

    def frac(self) -> Self:
        """Return the fractional part of each element."""
        return unary(self, torch.frac)

    def frac_(self) -> Self:
        """Apply `frac` in place."""
        return modify(self, Tensor.frac_)

    def lgamma(self) -> Self:
        """Return the log-gamma function of each element."""
        return unary(self, torch.lgamma)

    def lgamma_(self) -> Self:
        """Apply `lgamma` in place."""
        return modify(self, Tensor.lgamma_)

    def log(self) -> Self:
        """Return the natural logarithm of each element."""
        return unary(self, torch.log)

    def log_(self) -> Self:
        """Apply `log` in place."""
        return modify(self, Tensor.log_)

    def log10(self) -> Self:
        """Return the base-10 logarithm of each element."""
        return unary(self, torch.log10)

    def log10_(self) -> Self:
        """Apply `log10` in place."""
        return modify(self, Tensor.log10_)

    def log1p(self) -> Self:
        """Return `log(1 + x)` for each element `x`."""
        return unary(self, torch.log1p)

    def log1p_(self) -> Self:
        """Apply `log1p` in place."""
        return modify(self, Tensor.log1p_)

    def log2(self) -> Self:
        """Return the base-2 logarithm of each element."""
        return unary(self, torch.log2)

    def log2_(self) -> Self:
        """Apply `log2` in place."""
        return modify(self, Tensor.log2_)

    def neg(self) -> Self:
        """Return the negative of each element."""
        return unary(self, torch.neg)

    def neg_(self) -> Self:
        """Apply `neg` in place."""
        return modify(self, Tensor.neg_)

    def reciprocal(self) -> Self:
        """Return the reciprocal of each element."""
        return unary(self, torch.reciprocal)

    def reciprocal_(self) -> Self:
        """Apply `reciprocal` in place."""
        return modify(self, Tensor.reciprocal_)

    def round(self) -> Self:
        """Round each element to the nearest integer, and ties to the even one."""
        return unary(self, torch.round)

    def round_(self) -> Self:
        """Apply `round` in place."""
        return modify(self, Tensor.round_)

    def sigmoid(self) -> Self:
        """Return the logistic function of each element."""
        return unary(self, torch.sigmoid)

    def sigmoid_(self) -> Self:
        """Apply `sigmoid` in place."""
        return modify(self, Tensor.sigmoid_)

    def sign(self) -> Self:
        """Return the sign of each element."""
        return unary(self, torch.sign)

    def sign_(self) -> Self:
        """Apply `sign` in place."""
        return modify(self, Tensor.sign_)

    def sin(self) -> Self:
        """Return the sine of each element."""
        return unary(self, torch.sin)

    def sin_(self) -> Self:
        """Apply `sin` in place."""
        return modify(self, Tensor.sin_)

    def sinh(self) -> Self:
        """Return the hyperbolic sine of each element."""
        return unary(self, torch.sinh)

    def sinh_(self) -> Self:
        """Apply `sinh` in place."""
        return modify(self, Tensor.sinh_)

    def sqrt(self) -> Self:
        """Return the square root of each element."""
        return unary(self, torch.sqrt)

    def sqrt_(self) -> Self:
        """Apply `sqrt` in place."""
        return modify(self, Tensor.sqrt_)

    def tan(self) -> Self:
        """Return the tangent of each element."""
        return unary(self, torch.tan)

    def tan_(self) -> Self:
        """Apply `tan` in place."""
        return modify(self, Tensor.tan_)

    def tanh(self) -> Self:
        """Return the hyperbolic tangent of each element."""
        return unary(self, torch.tanh)

    def tanh_(self) -> Self:
        """Apply `tanh` in place."""
        return modify(self, Tensor.tanh_)

    def trunc(self) -> Self:
        """Return the integer part of each element."""
        return unary(self, torch.trunc)

    def trunc_(self) -> Self:
        """Apply `trunc` in place."""
        return modify(self, Tensor.trunc_)

    def isfinite(self) -> Self:
        """Mark the elements that are neither infinite nor NaN."""
        return unary(self, torch.isfinite)

    def isnan(self) -> Self:
        """Mark the elements that are NaN."""
        return unary(self, torch.isnan)

    def isneginf(self) -> Self:
        """Mark the elements that are negative infinity."""
        return unary(self, torch.isneginf)

    def isposinf(self) -> Self:
        """Mark the elements that are positive infinity."""
        return unary(self, torch.isposinf)

    def isreal(self) -> Self:
        """Mark the elements that are real, with no imaginary part."""
        return unary(self, torch.isreal)
