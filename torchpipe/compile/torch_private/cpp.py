"""Building C++, with Inductor's flags and its cache on disk."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torchpipe.compile.torch_private.finding import find, known, replaced


@contextlib.contextmanager
def building_together() -> Iterator[None]:
    """Run the C++ compiler once for each of its threads. Inductor runs it for each kernel, mostly to read headers."""
    builder = find("torch._inductor.async_compile", "AsyncCompile")
    build_one, wait = getattr(builder, "cpp_pybinding", None), getattr(builder, "wait", None)
    if build_one is None or wait is None:
        yield
        return

    def build_all(self: Any, scope: dict[str, Any]) -> None:
        sources = {name: value for name, value in scope.items() if isinstance(value, _Source)}
        threads = find("torch._inductor.async_compile", "get_compile_threads")()
        shares = [list(sources)[first::threads] for first in range(min(threads, len(sources)))]
        submit = self.submit if threads > 1 else None  # it would run at once, under a lock that it needs
        try:
            builds = [_start_build([sources[name] for name in names], submit) for names in shares]
            for names, build in zip(shares, builds):
                scope.update({name: functools.partial(build().kernel, number) for number, name in enumerate(names)})
        except Exception:
            scope.update({name: build_one(self, *source) for name, source in sources.items()})
        wait(self, scope)

    with replaced(builder, "cpp_pybinding", lambda _, *given: _Source(*given)), replaced(builder, "wait", build_all):
        yield


class _Source(NamedTuple):
    types: list[str]
    code: str


def _start_build(sources: list[_Source], submit: Any) -> Any:
    """What waits for a module whose ``kernel(n, ...)`` calls the kernel of the n-th source."""
    cache = find("torch._inductor.codecache", "CppPythonBindingsCodeCache")
    code = calls = ""
    for number, source in enumerate(sources):
        code += re.sub(r"\bvoid\s+kernel\(", f"void kernel_{number}(", source.code)
        kinds = [kind.replace("const ", "") for kind in source.types]
        arguments = ", ".join(f"parse_arg<{kind}>(args, {position})" for position, kind in enumerate(kinds, 1))
        calls += f"case {number}: kernel_{number}({arguments}); break;\n"
    code += cache.suffix_template.format(
        entry_func="kernel",
        arg_len="PyTuple_GET_SIZE(args)",
        call_entry_func=f"switch (parse_arg<int64_t>(args, 0)) {{\n{calls}}} Py_RETURN_NONE;",
        extra_parse_arg="",
    )
    return cache.load_async(code, "cpu", submit_fn=submit)


def build(types: list[str], code: str) -> Any:
    """The C++ function ``kernel``, to be called with a tensor for each pointer. None if it cannot be built."""
    config, cache = find("torch._inductor.config"), find("torch._inductor.codecache", "CppPythonBindingsCodeCache")
    # Inductor vectorises its own loops, and tells the C++ compiler not to. Its headers are not needed.
    flags = ["-ftree-loop-vectorize", "-fno-math-errno"]
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        flags.append("-mprefer-vector-width=512")
    try:
        with config.patch(known(config, {"cpp_cache_precompile_headers": False})):
            return cache.load_pybinding(types, code, extra_flags=flags)
    except Exception:
        return None
