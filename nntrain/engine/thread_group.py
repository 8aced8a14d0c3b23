"""Multithreaded replay of tapes, with work stealing and with the GIL released.

Barriers divide the tapes into rounds. In each round a thread claims its own tape, and then any unclaimed tape. A
descheduled thread therefore does not block the others, and the result does not depend on which thread runs a tape.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from nntrain.engine.buffers import ALIGNMENT, allocate_aligned_zeros
from nntrain.engine.language import (
    SLEEP,
    SPIN,
    YIELD,
    Scalars,
    atomic_add,
    atomic_max,
    atomic_read,
    backoff,
    call_indirect,
    inline,
    set_float_mode,
)
from nntrain.engine.tape import BARRIER_OPCODE, END_OPCODE, ENTRY_POINT_TYPE, FRAME_INDEX, JUMP_INDEX, NEXT_INDEX, Tape

FLUSH_DENORMALS_MODE = 0x9FC0  # The default MXCSR plus the FTZ and DAZ flags. Denormal arithmetic is 90 times slower.

# Thresholds on the number of consecutive polls that find no work.
YIELD_AFTER_POLLS = 200
SLEEP_AFTER_POLLS = 2000
WORKER_TIMEOUT_POLLS = 20_000

# Indices into `counters`, which accumulate over all runs: tape arrivals at a barrier, tapes that reached their end, and
# the value of the latter count at which the current run is complete.
ARRIVED_COUNT, FINISHED_COUNT, TARGET_COUNT = range(3)

# Columns of `tape_states`: the last round in which the tape was claimed, and its next and first index in `words`.
CLAIMED_ROUND, PROGRAM_COUNTER, START_INDEX = range(3)


@inline
def run_round(words: Scalars, tape_states: Scalars, tape_index: int, counters: Scalars) -> None:
    """Run the tape `tape_index` up to its next barrier, or to its end, where it is rewound for the next run."""
    index = tape_states[tape_index, PROGRAM_COUNTER]
    while words[index] != BARRIER_OPCODE and words[index] != END_OPCODE:
        should_jump = call_indirect(words, index, index + FRAME_INDEX)
        index += words[index + JUMP_INDEX] if should_jump else words[index + NEXT_INDEX]
    is_finished = words[index] == END_OPCODE
    tape_states[tape_index, PROGRAM_COUNTER] = tape_states[tape_index, START_INDEX] if is_finished else index + 1
    atomic_add(counters, FINISHED_COUNT if is_finished else ARRIVED_COUNT, 1)


def replay_tapes(words: Scalars, tape_states: Scalars, counters: Scalars, thread_index: int) -> None:
    """Claim and run tapes until all have finished. `thread_index` 0 starts the first round; others may time out."""
    previous_mode = set_float_mode(FLUSH_DENORMALS_MODE)
    tape_count = len(tape_states)
    idle_polls = 0
    if thread_index == 0:
        atomic_add(counters, ARRIVED_COUNT, tape_count)
    while atomic_read(counters, FINISHED_COUNT) < atomic_read(counters, TARGET_COUNT) and (
        thread_index == 0 or idle_polls < WORKER_TIMEOUT_POLLS
    ):
        idle_polls += 1
        current_round = atomic_read(counters, ARRIVED_COUNT) // tape_count
        for offset in range(tape_count):
            tape_index = (thread_index + offset) % tape_count
            if (
                atomic_read(tape_states, (tape_index, CLAIMED_ROUND)) < current_round
                and atomic_max(tape_states, (tape_index, CLAIMED_ROUND), current_round) < current_round
            ):
                run_round(words, tape_states, tape_index, counters)
                idle_polls = 0
        if idle_polls > SLEEP_AFTER_POLLS:
            backoff(SLEEP)
        elif idle_polls > YIELD_AFTER_POLLS:
            backoff(YIELD)
        elif idle_polls:
            backoff(SPIN)
    set_float_mode(previous_mode)


class ThreadGroup:
    """One tape per thread, all with the same number of barriers. Record on `tapes`, then call `run` repeatedly."""

    def __init__(self, thread_count: int) -> None:
        self.tapes = [Tape() for _ in range(thread_count)]
        self._launchers: list[_Launcher] = []
        self._counters = allocate_aligned_zeros((3,), np.int64)
        self._pool: ThreadPoolExecutor | None = None
        self._pool_process_id = 0

    def record_barrier(self, tape: Tape) -> None:
        """Record a barrier on `tape`, which then waits until every tape has reached the same barrier."""
        if len(self.tapes) > 1:
            tape.words.append(BARRIER_OPCODE)

    def run_tapes(self) -> None:
        """Replay every tape once, with the calling thread as thread 0. The first call finalizes the tapes."""
        if not self._launchers:
            self._launchers = self._create_launchers()
        self._counters[TARGET_COUNT] = self._counters[FINISHED_COUNT] + len(self.tapes)
        if len(self._launchers) > 1:
            self._start_workers()
        self._launchers[0]()

    def _start_workers(self) -> None:
        """Run every launcher but the first on a pool thread. If threads are unavailable, thread 0 claims all tapes."""
        if self._pool is None or self._pool_process_id != os.getpid():  # A forked child inherits no threads.
            self._pool = ThreadPoolExecutor(len(self.tapes) - 1, "nntrain")
            self._pool_process_id = os.getpid()
        try:
            for launcher in self._launchers[1:]:
                self._pool.submit(launcher)
        except RuntimeError:  # The main thread has ended, or the process is at its thread limit.
            del self._launchers[1:]

    def _create_launchers(self) -> list[_Launcher]:
        combined = Tape()
        # Padded rows prevent false sharing.
        tape_states = allocate_aligned_zeros((len(self.tapes), ALIGNMENT), np.int64)
        for state, tape in zip(tape_states, self.tapes, strict=True):
            state[PROGRAM_COUNTER] = state[START_INDEX] = len(combined.words)
            combined.extend(tape)
            combined.words.append(END_OPCODE)
        words = combined.finalize()
        return [_Launcher(combined, words, tape_states, self._counters, index) for index in range(len(self.tapes))]


class _Launcher:
    """A prepared call of `replay_tapes` that keeps the buffers of `tape` allocated. ctypes releases the GIL."""

    def __init__(self, tape: Tape, *arguments: object) -> None:
        self._tape = tape
        self._call = Tape()
        self._call.record(replay_tapes, *arguments)
        self._words = self._call.finalize()
        self._entry_point = ENTRY_POINT_TYPE(self._call.words[0])
        self._frame_address = self._words[FRAME_INDEX:].ctypes.data

    def __call__(self) -> None:
        self._entry_point(self._frame_address)
