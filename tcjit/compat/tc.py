"""The submodule in which v0.1.1 had its bindings."""

from typing import Any

from tcjit.compat.mapping_options import Options
from tcjit.compat.switches import GlobalDebugInit
from tcjit.errors import ArgumentError

__all__ = ["ATenCompilationUnit", "GlobalDebugInit", "Options"]


class ATenCompilationUnit:
    def __init__(self, *_arguments: Any, **_keywords: Any) -> None:
        raise ArgumentError("ATenCompilationUnit was a binding to upstream's compiler; use TcCompilationUnit or define")
