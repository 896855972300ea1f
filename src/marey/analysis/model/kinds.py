"""Tells from its name and category what an event is."""

from __future__ import annotations

import re

import polars as pl

from marey.trace.missing_work import LAUNCH_CALL
from marey.trace.stream import GPU_CALLS

OWN_WORK = ("cpu_op", "user_annotation")

# Serving frameworks write their own kernels for these. Case does not matter.
CUSTOM_COLLECTIVES = {
    "reduce_scatter": r"reduce_?scatter",
    "all_reduce": r"all_?reduce|cross_device_reduce",
    "all_gather": r"all_?gather",
    "all_to_all": r"all_?to_?all|deep_ep::[\w:]*(dispatch|combine)(_impl)?\b",
}
# The libraries' names must begin a word, or asyncClear would be one of NCCL's.
COLLECTIVE_KERNEL = (
    rf"(^|[^A-Za-z])(?i:nccl|rccl|msccl)|Nccl|Rccl|(?i:{'|'.join(CUSTOM_COLLECTIVES.values())})"
)
# Inductor names a kernel for the operators around it, though it only prepares their input.
_LOCAL_KERNEL = r"^triton_[a-z]+_fused_|(?i:small_?(reduce|gather))"
HOST_COLLECTIVE = r"^(gloo|mpi|ucc):|^(oneccl_bindings_for_pytorch|torch_ccl)::"
COLLECTIVE_OPERATOR = r"^(_?c10d\w*::|record_param_comms$|nccl:)"
COPY_OPERATOR = r"^aten::(to|_to_copy|copy_|clone|contiguous|_?pin_memory)$"
DATA_LOADING = (
    r"^enumerate\(Data(Loader|Pipe)\)"
    r"|(?i:^(#+ )?(data|data[ _-]?load(er|ing)?|(load|next|get|fetch)[ _-]?(data|batch))( #+)?$)"
)
# Other tools have no category for these. torch.profiler gives the first, if it is asked to.
GARBAGE_COLLECTION = r"^(Python GC|<built-in function collect>|gc\.collect)$"
OPTIMIZER_STEP = r"^Optimizer\.step#"
COMPILATION = (
    r"^(_compile\.compile_inner|_compile\.<locals>\.compile_inner|entire_frame_compile"
    r"|compile_fx\.<locals>\.bw_compiler|backward\._backward_impl) \(dynamo_timed\)$"
    r"|_dynamo/convert_frame\.py\(\d+\): _compile$"
    r"|triton/compiler/compiler\.py\(\d+\): compile$"
    r"|jax/_src/compiler\.py\(\d+\): backend_compile\w*$"
    r"|^backend_compile(_and_load)?$"
)
# torch numbers a function's compilations from 0, and the first two are usual.
RECOMPILED_REGION = r"^Torch-Compiled Region: \d+/([2-9]|\d\d+)"
IMPORT = r"importlib\._bootstrap>?(\.py)?\(\d+\): _find_and_load$"
# Calls that return only when the device has caught up. cudaFree does so too.
BLOCKING_CALL = (
    r"^(cuda|cu|hip)((Device|Stream|Event|Ctx|Thread)Synchronize|Free|MemFree"
    r"|Memcpy([23]D|[DH]to[DH]|WithStream|ToSymbol|FromSymbol)?)(_v\d+|_pt[sd][sz])*$"
)
# Where threads of the standard library sit when they have nothing to do.
WAITING_FRAME = (
    r"^(threading\.py\(\d+\): (Condition\.wait|Thread\.(_wait_for_tstate_lock|join))"
    r"|selectors\.py\(\d+\): \w+\.select"
    r"|socket\.py\(\d+\): socket\.accept"
    r"|concurrent/futures/thread\.py\(\d+\): _worker"
    r"|multiprocessing/connection\.py\(\d+\): Connection\._recv"
    r"|multiprocessing/pool\.py\(\d+\): Pool\._handle_tasks"
    r"|<built-in (function sleep|method acquire of _thread\.lock .*)>)$"
)


def is_named(events: pl.DataFrame, pattern: str) -> pl.Expr:
    """Names repeat and can be long, so each is matched only once."""
    names = events["name"].unique()
    return pl.col("name").is_in(names.filter(names.str.contains(pattern)).implode())


def named(events: pl.DataFrame, pattern: str) -> pl.DataFrame:
    return events.filter(is_named(events, pattern)) if events.height else events


def has_launches(events: pl.DataFrame) -> bool:
    calls = events.select("name", "category").filter(pl.col("category").is_in(GPU_CALLS))
    return not named(calls, LAUNCH_CALL).is_empty()


def is_collective_kernel(name: str) -> bool:
    return bool(re.search(COLLECTIVE_KERNEL, name)) and not re.search(_LOCAL_KERNEL, name)


def is_named_as_collective(events: pl.DataFrame) -> pl.Expr:
    """`is_collective_kernel` for a whole table."""
    names = events["name"].unique()
    is_such = names.str.contains(COLLECTIVE_KERNEL) & ~names.str.contains(_LOCAL_KERNEL)
    return pl.col("name").is_in(names.filter(is_such).implode())


def is_garbage_collection(events: pl.DataFrame) -> pl.Expr:
    return (pl.col("category") == "gc") | is_named(events, GARBAGE_COLLECTION)


def work_kind(work: pl.DataFrame) -> pl.Expr:
    """`compute`, `communication` or `copy`. Sets count as copies."""
    return (
        pl.when(pl.col("category") != "kernel")
        .then(pl.lit("copy"))
        .when(is_named_as_collective(work))
        .then(pl.lit("communication"))
        .otherwise(pl.lit("compute"))
    )


def computing_operators(events: pl.DataFrame) -> pl.DataFrame:
    operators = events.filter(pl.col("category") == "cpu_op")
    others = (COLLECTIVE_OPERATOR, HOST_COLLECTIVE, COPY_OPERATOR, DATA_LOADING, OPTIMIZER_STEP)
    return operators.filter(~is_named(operators, "|".join(others)))
