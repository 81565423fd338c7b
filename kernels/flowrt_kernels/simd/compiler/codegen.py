"""Turns a function into object code: Numba writes LLVM IR, and LLVM optimizes it once, whole.

Numba's dispatcher would also optimize and assemble every helper by itself, which takes several
times as long.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import typing
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir
from numba.core import codegen, compiler, config, types
from numba.core import typed_passes as typed
from numba.core import untyped_passes as untyped
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target
from numba.core.types.containers import BaseTuple
from numba.extending import typeof_impl
from numba.np import linalg

from flowrt_kernels.collector import collector_paused
from flowrt_kernels.simd.compiler import host
from flowrt_kernels.simd.compiler.llvm import floats as lowering  # noqa: F401 (register)
from flowrt_kernels.simd.compiler.llvm import (
    integers,  # noqa: F401 (register)
    powers,  # noqa: F401 (register)
)
from flowrt_kernels.simd.compiler.llvm.types import (
    ADDRESS,
    I64,
    PAIRED,
    function_type,
    is_pointer,
    numba_type,
)

# Numba imports `scipy.linalg` here only to learn that SciPy is installed, which flowrt requires.
# That would slow the first compile, and start a second BLAS with threads of its own.
_ensure_blas, linalg.ensure_blas = linalg.ensure_blas, lambda: None
try:
    import numba.np.arraymath  # noqa: F401
finally:
    linalg.ensure_blas = _ensure_blas


def object_code(function: FunctionType, direct: int | None) -> bytes:
    """Code that exports `int64 entry(int64, ...)`.

    The first `direct` parameters are the entry's own, and its last points to a record of the
    rest. It returns what `function` does, 0 for None, and 1 if an exception was raised.
    """
    with global_compiler_lock:
        code: bytes = host.target_machine().emit_object(optimized(function, direct))
        return code


def prepare() -> None:
    """Do what a process's first compile would, while there is nothing to compile yet."""
    with global_compiler_lock:
        cpu_target.typing_context.refresh()
        cpu_target.target_context.refresh()


def optimized(function: FunctionType, direct: int | None) -> llvm.ModuleRef:
    with global_compiler_lock, _default_settings(), _calls_remembered(), collector_paused():
        module, machine = _whole_program(function, direct), host.target_machine()
        # Numba writes for this machine, but nothing in a kernel differs between 64-bit targets.
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        tuning = llvm.create_pipeline_tuning_options(speed_level=3)
        tuning.slp_vectorization = False
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        _require_self_contained(function, module)
        return module


@contextlib.contextmanager
def _default_settings() -> Iterator[None]:
    """These NUMBA_ variables are for debugging the user's own functions, and would break ours."""
    names = "DISABLE_JIT", "BOUNDSCHECK", "DEBUGINFO_DEFAULT", "DEBUG_JIT"
    config.reload_config()  # Otherwise Numba may read the environment again in mid-compile.
    saved = {name: getattr(config, name) for name in names}
    try:
        vars(config).update(dict.fromkeys(names, 0))
        yield
    finally:
        vars(config).update(saved)


_signatures: dict[tuple[Any, ...], Any] = {}


@contextlib.contextmanager
def _calls_remembered() -> Iterator[None]:
    """For each `+`, Numba tries its rules for strings, lists and arrays again. Once is enough."""
    resolve = types.BaseFunction.get_call_type

    def remembered(function: Any, context: Any, arguments: Any, keywords: Any) -> Any:
        key = function, tuple(arguments), tuple(dict(keywords).items())
        if key not in _signatures:
            _signatures[key] = resolve(function, context, arguments, keywords)
        return _signatures[key]

    try:
        types.Function.get_call_type = remembered  # type: ignore[method-assign, assignment]
        yield
    finally:
        del types.Function.get_call_type


def _whole_program(function: FunctionType, direct: int | None) -> llvm.ModuleRef:
    hints = typing.get_type_hints(function)
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    compiled = _lower(function, tuple(numba_type(hints[name]) for name in names))
    module = llvm.parse_assembly(str(_entry(compiled, direct)))
    for library in _needed(compiled.library, {}):
        module.link_in(library._get_module_for_linking(), preserve=True)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != "entry":
            symbol.linkage = "internal"
    module.verify()
    return module


class _Unoptimized(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Keeps a function's IR as Numba wrote it."""

    def add_ir_module(self, module: ir.Module) -> None:
        self._final_module.link_in(llvm.parse_assembly(str(module)))

    def finalize(self) -> None:
        pass

    def _get_module_for_linking(self) -> llvm.ModuleRef:
        return self._final_module


def _needed(library: Any, found: dict[Any, None]) -> dict[Any, None]:
    """A library and those that it calls. Numba's own already contain their callees."""
    if library not in found:
        found[library] = None
        for callee in library._linking_libraries if isinstance(library, _Unoptimized) else ():
            _needed(callee, found)
    return found


class _Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    """Numba's passes, without those for closures, arrays and other things that kernels lack."""

    def define_pipelines(self) -> list[PassManager]:
        passes = PassManager("kernel")
        for step in (
            *(untyped.TranslateByteCode, untyped.FixupArgs, untyped.IRProcessing),
            *(untyped.GenericRewrites, untyped.DeadBranchPrune, untyped.ReconstructSSA),
            *(typed.NopythonTypeInference, typed.PreLowerStripPhis, typed.IRLegalization),
            *(typed.NativeLowering, typed.NoPythonBackend),
        ):
            passes.add_pass(step)
        passes.finalize()
        return [passes]


@functools.cache
def _lower(function: FunctionType, arguments: tuple[types.Type, ...]) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt, flags.error_model = False, "numpy"
    context = cpu_target.target_context
    library = _Unoptimized(context.codegen(), function.__name__)
    result = numba_type(typing.get_type_hints(function).get("return"))
    if result in PAIRED:  # Whether it is one vector or a pair is left to inference.
        result = None
    pipeline = _Pipeline(cpu_target.typing_context, context, library, arguments, result, flags, {})
    compiled = pipeline.compile_extra(function)
    lowered = library.get_function(compiled.fndesc.llvm_func_name)
    lowered.add_function_attribute(vars(function)["linkage"])
    return compiled


@functools.cache
def _helper_type(function: FunctionType) -> types.Type:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> Any:
        compiled = _lower(function, signature.args)
        context.add_linking_libs([compiled.library])
        return context.call_internal(builder, compiled.fndesc, compiled.signature, values)

    kind = function_type(
        function, lambda kinds: _lower(function, tuple(kinds)).signature.return_type, emit
    )
    cpu_target.target_context.refresh()
    return kind


@typeof_impl.register(FunctionType)  # type: ignore[untyped-decorator]
def _type_of_function(function: FunctionType, _: object) -> types.Type | None:
    return _helper_type(function) if "linkage" in vars(function) else None


def _entry(compiled: Any, direct: int | None) -> ir.Module:
    context, signature = compiled.target_context, compiled.signature
    module = context.create_module("entry")
    parameters = [I64] * len(signature.args) if direct is None else [*[I64] * direct, ADDRESS]
    entry = ir.Function(module, ir.FunctionType(I64, parameters), "entry")
    builder = ir.IRBuilder(entry.append_basic_block())

    def words() -> Iterator[ir.Value]:
        yield from entry.args[:direct]
        record = builder.bitcast(entry.args[-1], I64.as_pointer())
        for index in itertools.count():
            yield builder.load(builder.gep(record, [I64(index)]))

    def unpack(kind: types.Type, source: Iterator[ir.Value]) -> ir.Value:
        if isinstance(kind, BaseTuple):
            return context.make_tuple(builder, kind, [unpack(item, source) for item in kind])
        if is_pointer(kind):
            return builder.inttoptr(next(source), ADDRESS)
        if kind == types.float32:
            return builder.fptrunc(builder.bitcast(next(source), ir.DoubleType()), ir.FloatType())
        if kind == types.boolean:
            return builder.icmp_signed("!=", next(source), I64(0))
        return next(source)

    source = words()
    values = [unpack(kind, source) for kind in signature.args]
    status, result = context.call_internal_no_propagate(builder, compiled.fndesc, signature, values)
    if signature.return_type == types.none:
        result = I64(0)
    else:
        result = context.cast(builder, result, signature.return_type, types.int64)
    builder.ret(builder.select(status.is_error, I64(1), result))
    return module


def _require_self_contained(function: FunctionType, module: llvm.ModuleRef) -> None:
    """Numba's runtime is absent from a warm process, where a call to it would abort."""
    for symbol in module.functions:
        if symbol.is_declaration and symbol.name.startswith(("numba_", "NRT_", "_ZN")):
            raise TypeError(f"{function.__name__} needs {symbol.name} from Numba's runtime")
