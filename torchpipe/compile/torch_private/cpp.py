"""Build C++ code with Inductor's compiler flags and its cache on disk."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torchpipe.compile.torch_private.lookup import checked_settings, optional, patched, require

_CACHE = "torch._inductor.codecache:CppPythonBindingsCodeCache"
_BUILD = "torch._inductor.async_compile:AsyncCompile.cpp_pybinding"
_WAIT = "torch._inductor.async_compile:AsyncCompile.wait"
_THREADS = "torch._inductor.async_compile:get_compile_threads"


class _KernelSource(NamedTuple):
    types: list[str]
    code: str


@contextlib.contextmanager
def batched_builds() -> Iterator[None]:
    """Run the C++ compiler once per compile thread, which more than halves the warm-up.

    Inductor runs it once per kernel, and most of that time goes to reading headers.
    """
    needed = _BUILD, _WAIT, _THREADS, f"{_CACHE}.suffix_template", f"{_CACHE}.load_async"
    if not all(optional(path, "compiling takes about twice as long") for path in needed):
        yield
        return
    build_one = require(_BUILD)

    def build_all(wait: Any, builder: Any, scope: dict[str, Any]) -> None:
        sources = {name: value for name, value in scope.items() if isinstance(value, _KernelSource)}
        threads = require(_THREADS)()
        groups = [list(sources)[first::threads] for first in range(min(threads, len(sources)))]
        submit = builder.submit if threads > 1 else None  # with one thread, it would deadlock on the cache's lock
        try:
            builds = [_start_build([sources[name] for name in names], submit) for names in groups]
            for names, build in zip(groups, builds):
                scope.update({name: functools.partial(build().kernel, index) for index, name in enumerate(names)})
        except Exception:
            scope.update({name: build_one(builder, *source) for name, source in sources.items()})
        wait(builder, scope)

    with patched(_BUILD, lambda _original, _builder, *source: _KernelSource(*source)), patched(_WAIT, build_all):
        yield


def _start_build(sources: list[_KernelSource], submit: Any) -> Any:
    """Return a function that waits for a module, whose ``kernel(n, ...)`` calls the kernel of the n-th source."""
    cache, code, calls = require(_CACHE), "", ""
    for index, source in enumerate(sources):
        code += re.sub(r"\bvoid\s+kernel\(", f"void kernel_{index}(", source.code)
        types = [name.replace("const ", "") for name in source.types]
        args = ", ".join(f"parse_arg<{name}>(args, {position})" for position, name in enumerate(types, 1))
        calls += f"case {index}: kernel_{index}({args}); break;\n"
    code += cache.suffix_template.format(
        entry_func="kernel",
        arg_len="PyTuple_GET_SIZE(args)",
        call_entry_func=f"switch (parse_arg<int64_t>(args, 0)) {{\n{calls}}} Py_RETURN_NONE;",
        extra_parse_arg="",
    )
    return cache.load_async(code, "cpu", submit_fn=submit)


def build_kernel(types: list[str], code: str) -> Any:
    """Build the C++ function ``kernel``, which then takes a tensor for each pointer. Return None if the build fails."""
    load, config = require(f"{_CACHE}.load_pybinding"), "torch._inductor.config"
    settings = checked_settings(config, {"cpp_cache_precompile_headers": False})  # our kernels use none of its headers
    flags = ["-ftree-loop-vectorize", "-fno-math-errno"]  # Inductor turns the C++ compiler's vectorisation off
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        flags.append("-mprefer-vector-width=512")
    try:
        with require(config).patch(settings):
            return load(types, code, extra_flags=flags)
    except Exception:
        return None
