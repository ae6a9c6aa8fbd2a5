"""The thread pool behind parallel loops, as native code that is free of Python.

A launch cuts its range into one contiguous share for each thread, the same from call to call, so that each finds its
data in its own cache. A thread claims half of what is left of its share at a time, and then takes from the others.
Since work is claimed and never assigned, and the caller claims too, a launch never waits for a worker to wake up and
is right even with no workers at all. Idle workers spin briefly and then sleep.
"""

import ctypes

from kscript.target import Target
from kscript_cpu.records import OPAQUE_BYTES, PARALLEL_FOR, POOL, Pool, Share
from kscript_cpu.routines import Operand, Routine, Word
from kscript_llvm.builder import ModuleBuilder

_CYCLES_PER_THREAD = 2_500  # less than this does not pay for handing work to a spinning worker
_CYCLES_TO_WAKE = 300_000  # nor less than this for waking a sleeping one
_CYCLES_PER_CHUNK = 20_000
_MOST_CHUNKS_PER_THREAD = 32
_SPIN_NANOSECONDS = 200_000
_PAUSES_PER_YIELD = 512
_STACK_BYTES = 16 << 20


class _PoolWriter:
    def __init__(self, target: Target) -> None:
        self.module = ModuleBuilder()
        self._target = target
        self._is_linux = "linux" in target.triple
        self._state = self.module.variable(POOL, f"global [{ctypes.sizeof(Pool)} x i8] zeroinitializer, align 128")
        self._clock = self._define_clock()
        self._participate = self._define_participate()
        self._start_worker = self._define_start_worker(self._define_worker())
        self._define_parallel_for()

    def _share(self, routine: Routine, index: Operand) -> Word:
        return (routine.address_of(self._state) + Pool.shares.offset).record(Share, index)

    def _pause(self, routine: Routine) -> None:
        if self._target.is_x86:
            routine.code.call_external("void", "llvm.x86.sse2.pause")
        else:
            routine.code.call_external("void", "llvm.aarch64.isb", ("i32", "15"))

    def _define_clock(self) -> Routine:
        routine = Routine(self.module, "nanoseconds", 0)
        time = routine.stack(16)
        monotonic = 1 if self._is_linux else 6
        routine.call("clock_gettime", monotonic, time)
        routine.give(time.word(0).get() * 1_000_000_000 + time.word(1).get())
        return routine

    def _wake(self, routine: Routine, index: Word) -> None:
        share = self._share(routine, index)
        with routine.when(share[Share.asleep].atomic_get().differs(0)):
            routine.call("pthread_mutex_lock", share + Share.mutex.offset)
            share[Share.asleep].atomic_set(0)
            routine.call("pthread_mutex_unlock", share + Share.mutex.offset)
            routine.call("pthread_cond_signal", share + Share.condition.offset)

    def _drain(self, routine: Routine, share: Word) -> None:
        pool = routine.address_of(self._state)
        with routine.forever() as claiming:
            left = share[Share.left].atomic_get()
            routine.jump_if(left <= 0, claiming.done)
            taken = (left >> 1).at_least(pool[Pool.grain].atomic_get()).at_most(left)
            # The job is read only after a claim, which keeps the launch from ending and the next from starting.
            with routine.when(share[Share.left].atomic_replace(left, left - taken)):
                with routine.when(pool[Pool.status].atomic_get().equals(0)):
                    first = share[Share.end].get() - left
                    task, closure, context = (pool[field].get() for field in (Pool.task, Pool.closure, Pool.context))
                    status = routine.call(task, closure, first, first + taken, context, returns="i32")
                    with routine.when(status.differs(0)):
                        pool[Pool.status].atomic_set(status)
                pool[Pool.unfinished].atomic_add(taken * -1)

    def _define_participate(self) -> Routine:
        routine = Routine(self.module, "participate", 1)
        (index,) = routine.params
        participants = routine.address_of(self._state)[Pool.participants].atomic_get().at_least(1)
        # Each thread wakes two more, so that the caller does not pay for waking them all.
        with routine.count(index * 2 + 1, (index * 2 + 3).at_most(participants)) as other:
            self._wake(routine, other)
        with routine.count(index, index + participants) as turn:
            self._drain(routine, self._share(routine, turn % participants))
        routine.give()
        return routine

    def _sleep(self, routine: Routine, share: Word) -> None:
        mutex = share + Share.mutex.offset
        routine.call("pthread_mutex_lock", mutex)
        share[Share.asleep].atomic_set(1, "seq_cst")
        with routine.forever() as waiting:
            routine.jump_if(share[Share.asleep].atomic_get().equals(0), waiting.done)
            routine.jump_if(share[Share.left].atomic_get() > 0, waiting.done)
            routine.call("pthread_cond_wait", share + Share.condition.offset, mutex)
        share[Share.asleep].atomic_set(0)
        routine.call("pthread_mutex_unlock", mutex)

    def _define_worker(self) -> Routine:
        routine = Routine(self.module, "worker", 1)
        (index,) = routine.params
        share = self._share(routine, index)
        with routine.forever():
            deadline = routine.call(self._clock) + _SPIN_NANOSECONDS
            with routine.forever() as spinning:
                with routine.count(0, _PAUSES_PER_YIELD):
                    routine.jump_if(share[Share.left].atomic_get() > 0, spinning.done)
                    self._pause(routine)
                routine.call("sched_yield")
                routine.jump_if(routine.call(self._clock) < deadline, spinning.next)
                self._sleep(routine, share)
                routine.code.jump(spinning.done)
            routine.call(self._participate, index)
        return routine

    def _define_start_worker(self, worker: Routine) -> Routine:
        """If the system refuses a thread, the others take over its share."""
        routine = Routine(self.module, "start_worker", 1)
        (index,) = routine.params
        share = self._share(routine, index)
        routine.call("pthread_mutex_init", share + Share.mutex.offset, 0)
        routine.call("pthread_cond_init", share + Share.condition.offset, 0)
        thread, attributes, every_signal, saved_signals = (routine.stack(OPAQUE_BYTES) for _ in range(4))
        routine.call("pthread_attr_init", attributes)
        routine.call("pthread_attr_setstacksize", attributes, _STACK_BYTES)
        # The worker inherits a mask that leaves signals, such as Ctrl-C, to the host's own threads.
        set_mask = 2 if self._is_linux else 3
        routine.call("sigfillset", every_signal)
        routine.call("pthread_sigmask", set_mask, every_signal, saved_signals)
        routine.call("pthread_create", thread, attributes, routine.address_of(worker), index)
        routine.call("pthread_sigmask", set_mask, saved_signals, 0)
        routine.call("pthread_attr_destroy", attributes)
        routine.give()
        return routine

    def _define_parallel_for(self) -> None:
        routine = Routine(self.module, PARALLEL_FOR, 5, ["double"], exported=True)
        context, task, closure, start, stop = routine.params
        pool = routine.address_of(self._state)

        def run_alone() -> Word:
            return routine.call(task, closure, start, stop, context, returns="i32")

        estimate = routine.code.call_external("i64", "llvm.fptosi.sat.i64.f64", ("double", routine.code.params[-1]))
        cycles = Word(routine.code, estimate).at_least(pool[Pool.least_work].get())
        participants = pool[Pool.threads].get().at_most(stop - start).at_most(cycles // _CYCLES_PER_THREAD)
        with routine.when(participants > 1), routine.when(pool[Pool.busy].atomic_replace(0, 1)):
            is_cold = pool[Pool.workers].get().equals(0) | self._share(routine, 1)[Share.asleep].atomic_get().differs(0)
            # Small launches are worth a wake-up only when they follow one another closely.
            with (
                routine.when(is_cold & (cycles < _CYCLES_TO_WAKE)),
                routine.when(routine.call(self._clock) - pool[Pool.last_alone].get() > _SPIN_NANOSECONDS),
            ):
                status = run_alone()
                pool[Pool.last_alone].set(routine.call(self._clock))
                pool[Pool.busy].atomic_set(0)
                routine.give(status)
            self._launch(routine, participants, cycles)
            status = pool[Pool.status].get()
            pool[Pool.busy].atomic_set(0)
            routine.give(status)
        routine.give(run_alone())

    def _launch(self, routine: Routine, participants: Word, cycles: Word) -> None:
        context, task, closure, start, stop = routine.params
        pool, total = routine.address_of(self._state), stop - start
        with routine.count(pool[Pool.workers].get() + 1, participants) as index:
            routine.call(self._start_worker, index)
            pool[Pool.workers].set(index)

        chunks = (cycles // _CYCLES_PER_CHUNK).at_least(participants).at_most(participants * _MOST_CHUNKS_PER_THREAD)
        for field, value in ((Pool.task, task), (Pool.closure, closure), (Pool.context, context)):
            pool[field].set(value)
        pool[Pool.participants].atomic_set(participants)
        pool[Pool.grain].atomic_set((total - 1) // chunks + 1)
        pool[Pool.status].atomic_set(0)
        pool[Pool.unfinished].atomic_set(total)
        length, longer = total // participants, total % participants
        with routine.count(0, participants) as index:
            share = self._share(routine, index)
            share[Share.end].set(start + length * (index + 1) + longer.at_most(index + 1))
            share[Share.left].atomic_set((index < longer).pick(length + 1, length))
        routine.code.do("fence seq_cst")  # so that a worker on its way to sleep sees its share, or is seen asleep

        routine.call(self._participate, 0)
        with routine.forever() as joining:
            with routine.count(0, _PAUSES_PER_YIELD):
                routine.jump_if(pool[Pool.unfinished].atomic_get().equals(0), joining.done)
                self._pause(routine)
            routine.call("sched_yield")


def pool_module(target: Target) -> ModuleBuilder:
    return _PoolWriter(target).module
