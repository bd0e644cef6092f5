"""The record of the kernel choices that were made for a plan."""

from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

KernelChoices: TypeAlias = Mapping[Hashable, Any]
"""The results of `Builder.choose`, such as tile sizes.

A key holds the model's node, the kind of choice, and which of that node's choices of that kind it is, counted from 1.
Plans of one graph for other sizes have the same keys, so one plan can reuse the choices and pipelines of another.
"""
