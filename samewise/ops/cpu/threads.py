"""The threads that run a list of kernel calls, with no Python between the calls.

Each thread has a share of a call's work items, and helps with the others' shares when it is
through. Whoever finishes the last item plans the next call, so a thread that is asleep or
preempted holds nobody up unless it is in the middle of an item.
"""

import ctypes
import threading
from array import array
from functools import cache

from llvmlite import ir
from numba.core import cgutils
from numba.types import int64, uint8

from samewise.ops.cpu.arguments import Bytes, Longs
from samewise.ops.cpu.compiler import helper, machine_code
from samewise.ops.cpu.memory import LINE, reserve_tensor
from samewise.ops.cpu.staging import Staged, Value, builder, call, lift, llvm_type, primitive
from samewise.ops.cpu.vectors import address_of, bitcast, pause, pointer_to, prefetch

SCRATCH_BYTES = 32 << 20  # of each thread's own memory, which kernels use as they like
# A call is the addresses of a kernel's plan, its run and its arguments. Then come the weights that
# are read next after it: their address, their number of work items, and an item's bytes.
CALL_WORDS = 6

# The shared words, spaced so that no two lie in one pair of cache lines. A call that is open has
# the state `serial * _MAX_ITEMS + items`; with no items, the list has ended.
_SPACING = 16
_STATE, _CALL, _END, _DONE, _ASLEEP, _MUTEX, _CONDITION, _CURSORS = range(0, 8 * _SPACING, _SPACING)
_WEIGHTS = _CALL + 1
_MAX_ITEMS = 1 << 24
_SPINS = 4000  # about 0.1 ms
# Then a millisecond or two, which outlasts the gap between steps. A virtual CPU that sleeps there
# is often woken next to its waker, where the two share a link to memory.
_YIELDS = 5000
_FETCHING_SPINS = 256


@primitive
def memo(scratch: Staged) -> Staged:
    """A word in which a kernel can note what `scratch` holds. Each call starts it at -1."""
    return bitcast(scratch, int64) + -1


@primitive
def _read(word: Staged) -> Staged:
    return Value(builder().load_atomic(word.code, "seq_cst", 8), int64)


@primitive
def _swap(word: Staged, new: Staged) -> Staged:
    return Value(builder().atomic_rmw("xchg", word.code, new.code, "seq_cst"), int64)


@primitive
def atomic_add(word: Staged, amount: Staged) -> Staged:
    return Value(builder().atomic_rmw("add", word.code, amount.code, "seq_cst"), int64) + amount


@primitive
def _replace(word: Staged, old: Staged, new: Staged) -> Staged:
    outcome = builder().cmpxchg(word.code, old.code, new.code, "seq_cst")
    return Value(builder().extract_value(outcome, 0), int64) == old


@primitive
def _invoke(address: Staged, *arguments: Staged) -> Staged:
    result, error = (cgutils.alloca_once(builder(), llvm_type(int64)) for _ in range(2))
    codes = [result, error, *(lift(argument).code for argument in arguments)]
    signature = ir.FunctionType(ir.IntType(32), [code.type for code in codes])
    builder().call(builder().inttoptr(address.code, signature.as_pointer()), codes)
    return Value(builder().load(result), int64)


@primitive
def _yield() -> None:
    call("sched_yield", ir.IntType(32))


def _pthread(name: str) -> Staged:
    return primitive(lambda *objects: _pthread_call(name, objects))


def _pthread_call(name: str, objects: tuple[Staged, ...]) -> None:
    call(f"pthread_{name}", ir.IntType(32), *(each.code for each in objects))


_lock, _unlock = _pthread("mutex_lock"), _pthread("mutex_unlock")
_sleep, _wake_all = _pthread("cond_wait"), _pthread("cond_broadcast")


@helper
def _open_next_call(shared: Longs, threads: int, scratch: Bytes) -> None:
    items = 0
    while items == 0 and shared[_CALL] != shared[_END]:
        words = pointer_to(shared[_CALL], int64)
        shared[_CALL] = address_of(words + CALL_WORDS)
        for word in range(3):
            shared[_WEIGHTS + word] = words[3 + word]
        items = _invoke(words[0], words[2], threads)
        if items == 1 or threads == 1:
            memo(scratch)[0] = -1
            for item in range(items):
                _invoke(words[1], words[2], item, scratch)
            items = 0
    shared[_DONE] = 0
    _swap(shared + _STATE, (shared[_STATE] & -_MAX_ITEMS) + _MAX_ITEMS + items)
    if _read(shared + _ASLEEP):
        _lock(shared + _MUTEX)
        _swap(shared + _ASLEEP, 0)
        _unlock(shared + _MUTEX)
        _wake_all(shared + _CONDITION)


@helper
def _work(shared: Longs, state: int, thread: int, threads: int, scratch: Bytes) -> bool:
    """Run what items can be claimed, and tell whether that finished the call."""
    items = state % _MAX_ITEMS
    base = state - items  # above any cursor of an earlier call, and far below a later one's
    memo(scratch)[0] = -1
    for turn in range(threads):
        owner = (thread + turn) % threads
        cursor = shared + (_CURSORS + owner * _SPACING)
        first, end = items * owner // threads, items * (owner + 1) // threads
        finished = 0
        while True:
            seen = _read(cursor)
            item = max(seen - base, first)
            if item >= end:
                break
            if _replace(cursor, seen, base + item + 1):
                words = pointer_to(shared[_CALL], int64) + -CALL_WORDS
                _invoke(words[1], words[2], item, scratch)
                finished += 1
        if finished and atomic_add(shared + _DONE, finished) == items:
            return True
        if _read(shared + _STATE) != state:
            break
    return False


@helper
def _await_change(shared: Longs, state: int, thread: int, threads: int) -> None:
    """Meanwhile keep memory busy with the start of this thread's next share of weights."""
    weights, items, item_bytes = shared[_WEIGHTS], shared[_WEIGHTS + 1], shared[_WEIGHTS + 2]
    ahead = pointer_to(weights + items * thread // threads * item_bytes, uint8)
    for turn in range(_SPINS):
        if _read(shared + _STATE) != state:
            return
        if weights and turn < _FETCHING_SPINS:
            for line in range(turn * 16, turn * 16 + 16):
                prefetch(ahead + line * LINE)
        else:
            pause()
    for _ in range(_YIELDS):
        if _read(shared + _STATE) != state:
            return
        _yield()
    # Giving up the core also lets the system move a preempted thread onto it.
    _lock(shared + _MUTEX)
    while True:
        _swap(shared + _ASLEEP, 1)
        if _read(shared + _STATE) != state:
            break
        _sleep(shared + _CONDITION, shared + _MUTEX)
    _unlock(shared + _MUTEX)


def _serve(shared: Longs, thread: int, threads: int, scratch: Bytes, calls: int, end: int) -> None:
    """Thread 0 brings a list of calls and returns at its end. The others never return."""
    finished = thread == 0
    if finished:
        shared[_CALL], shared[_END] = calls, end
    while True:
        if finished:
            _open_next_call(shared, threads, scratch)
        state = _read(shared + _STATE)
        if thread == 0 and state % _MAX_ITEMS == 0:
            return
        finished = _work(shared, state, thread, threads, scratch)
        if not finished:
            _await_change(shared, state, thread, threads)


class ThreadPool:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._shared = reserve_tensor(8 * (_CURSORS + threads * _SPACING))
        self._scratch = [reserve_tensor(LINE + SCRATCH_BYTES) for _ in range(threads)]
        self._result = (ctypes.c_int64 * 1)()
        self._busy = threading.Lock()
        libc, shared = ctypes.CDLL(None), self._shared.data_ptr()
        libc.pthread_mutex_init(ctypes.c_void_p(shared + 8 * _MUTEX), None)
        libc.pthread_cond_init(ctypes.c_void_p(shared + 8 * _CONDITION), None)
        self._entry = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 8)(machine_code(_serve))
        for thread in range(1, threads):
            threading.Thread(target=self._enter, args=(thread, 0, 0), daemon=True).start()

    def run(self, calls: array) -> None:
        """Run calls of `CALL_WORDS` int64 words each, without holding the interpreter lock."""
        first, words = calls.buffer_info()
        with self._busy:
            self._enter(0, first, first + 8 * words)

    def _enter(self, thread: int, calls: int, end: int) -> None:
        shared, scratch = self._shared.data_ptr(), self._scratch[thread].data_ptr() + LINE
        self._entry(self._result, self._result, shared, thread, self._threads, scratch, calls, end)


@cache
def thread_pool(threads: int) -> ThreadPool:
    """One pool of each size serves the whole process."""
    return ThreadPool(threads)
