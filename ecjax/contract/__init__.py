"""The checks that every agent should pass, run through real sweeps."""

from ecjax.contract.checks import CHECKS, check

__all__ = ["CHECKS", "check"]
