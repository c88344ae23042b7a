"""The floating-point operations in a function's matrix products, convolutions and solves."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr


def matrix_operations(function: Callable[..., Any], *arguments: Any) -> float:
    """What the default back end runs, recomputation included. XLA's count takes a loop once."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    return _in_program(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def _in_program(jaxpr: Jaxpr) -> float:
    return sum(map(_in_equation, jaxpr.eqns))


def _in_equation(equation: JaxprEqn) -> float:
    name, params = equation.primitive.name, equation.params
    shapes = [getattr(variable.aval, "shape", ()) for variable in equation.invars]
    if name == "dot_general":
        summed = math.prod(shapes[0][axis] for axis in params["dimension_numbers"][0][0])
        return 2 * summed * equation.outvars[0].aval.size
    if name == "conv_general_dilated":
        taps = math.prod(shapes[1]) / shapes[1][params["dimension_numbers"].rhs_spec[0]]
        return 2 * taps * equation.outvars[0].aval.size / math.prod(params["lhs_dilation"])
    if name == "triangular_solve":
        return shapes[0][-1] * math.prod(shapes[1])
    if name == "cholesky":
        return shapes[0][-1] * math.prod(shapes[0]) / 3
    if name == "while":  # Only the Cholesky's retry, which does not usually run.
        return 0
    if platforms := params.get("branches_platforms"):
        for served, branch in zip(platforms, params["branches"], strict=True):
            if served is None or jax.default_backend() in served:
                return _in_program(branch.jaxpr)
    repeats = params["length"] if name == "scan" else 1
    return repeats * sum(map(_in_program, jaxprs_in_params(params)))
