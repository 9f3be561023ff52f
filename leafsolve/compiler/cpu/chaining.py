"""Runs many dependent call sequences in one launch, since waking the cores takes as long as a matrix-vector product.

Every item of every sequence is a task, and workers claim the tasks in order. A stage is a range of independent
sequences, whose tasks can be claimed once all earlier ones are complete. A worker that has waited too long for that
exits, and leaves the remaining tasks to those that hold one. So a chain completes with any number of running workers,
and its results do not depend on which worker runs a task.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from leafsolve.compiler.device_function import KernelFeature
from leafsolve.compiler.launch import CallSequence, Launch
from leafsolve.ops import DType, Graph, Map, Tensor

ARGUMENT_FRACTION = 0.85  # of the limit, which leaves room to merge kernels with different signatures (`parts.py`)

# The counters are those of claimed tasks, complete tasks and exited workers. The last worker to exit resets them.
CHAIN_FUNCTIONS = r"""#define MAX_SPINS 8192
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define READ_COUNTER(pointer) __atomic_load_n(pointer, __ATOMIC_ACQUIRE)
#define INCREMENT(pointer) __sync_fetch_and_add(pointer, 1)
#define EXCHANGE(pointer, old, value) __sync_val_compare_and_swap(pointer, old, value)
#ifdef __x86_64__
#define PAUSE() __asm__ volatile("pause")
#else
#define PAUSE() __asm__ volatile("isb")
#endif
#else
#define READ_COUNTER(pointer) atomic_or(pointer, 0)
#define INCREMENT(pointer) (mem_fence(CLK_GLOBAL_MEM_FENCE), atomic_inc(pointer))
#define EXCHANGE(pointer, old, value) atomic_cmpxchg(pointer, old, value)
#define PAUSE()
#endif
__attribute__((noinline)) idx claim_task(volatile global int *counters, int *spins, int stage, int first, int end) {
  while (*spins < MAX_SPINS) {
    int task = READ_COUNTER(counters);
    if (task >= end) break;
    if (READ_COUNTER(counters + 1) < stage) {
      PAUSE();
      ++*spins;
    } else if (EXCHANGE(counters, task, task + 1) == task) {
      *spins = 0;
      return task - first;
    }
  }
  return -1;
}"""


@dataclass(eq=False)
class Chain(Launch):
    """A launch whose sequences may depend on earlier ones. Its `item_count` work-items are the workers."""

    counters: Tensor

    @property
    def tensors(self) -> list[Tensor]:
        return [self.counters, *super().tensors]


def create_counter_reset() -> Map:
    """Return the op that initializes new counters, which consecutive chains then share."""
    graph = Graph("chain")
    graph.fill(Tensor.row_major((3,), dtype=DType.INT32), lambda _: 0)
    (op,) = graph.ops
    assert isinstance(op, Map)
    return op


def should_chain(sequences: Sequence[CallSequence], max_arguments: int) -> bool:
    """Return whether `sequences` have several matrix-vector products, and each leaves an argument for the counters."""
    launches = [Launch([sequence], 1) for sequence in sequences]
    product_count = sum(KernelFeature.MATRIX_VECTOR_PRODUCTS in launch.features for launch in launches)
    return product_count > 1 and all(launch.argument_count < max_arguments for launch in launches)


def build_chains(sequences: Sequence[CallSequence], counters: Tensor, cores: int, max_arguments: int) -> list[Chain]:
    """Split `sequences` into chains within the limit on a kernel's arguments.

    If possible, a chain ends where its code starts to repeat, so that the chains of repeated layers share a kernel.
    """
    codes = [[function.code for function in sequence.functions] for sequence in sequences]
    chains = []
    while sequences:
        max_length = _count_fitting_sequences(sequences, int(max_arguments * ARGUMENT_FRACTION))
        periods = (n for n in range(max_length, max_length // 2, -1) if codes[:n] == codes[n : 2 * n])
        length = next(periods, max_length)
        worker_count = min(max(sequence.item_count for sequence in sequences[:length]), cores)
        chains.append(Chain(list(sequences[:length]), worker_count, counters))
        sequences, codes = sequences[length:], codes[length:]
    return chains


def _count_fitting_sequences(sequences: Sequence[CallSequence], max_arguments: int) -> int:
    """Return how many of the first `sequences` need at most `max_arguments` together, but at least 1."""
    arguments: set[object] = set()
    for index, sequence in enumerate(sequences):
        launch = Launch([sequence], 1)
        arguments.update(launch.roots, launch.views, launch.scalars)
        if index and len(arguments) > max_arguments:
            return index
    return len(sequences)


def _list_stage_starts(sequences: Sequence[CallSequence]) -> list[int]:
    """Return for each of `sequences` the index of the first one of its stage."""
    accesses = [sequence.accesses for sequence in sequences]
    starts = [0]
    for index in range(1, len(sequences)):
        is_dependent = any(other.conflicts_with(accesses[index]) for other in accesses[starts[-1] : index])
        starts.append(index if is_dependent else starts[-1])
    return starts


def generate_chain_body(chain: Chain, generate_task: Callable[[Launch], Iterable[str]]) -> Iterator[str]:
    """Yield the lines of a worker. `generate_task` yields those that run the item `id` of a launch.

    All sequences are cases in one loop, since a loop for each would take long to compile.
    """
    first_tasks = list(accumulate((sequence.item_count for sequence in chain.sequences), initial=0))
    stage_tasks = [first_tasks[start] for start in _list_stage_starts(chain.sequences)]
    yield f"const int firsts[] = {{{', '.join(map(str, first_tasks))}}};"
    yield f"const int stages[] = {{{', '.join(map(str, stage_tasks))}}};"
    yield "volatile global int *counters = b0;"
    yield "int spins = 0, sequence = 0;"
    yield f"while (sequence < {len(chain.sequences)}) {{"
    yield "  idx id = claim_task(counters, &spins, stages[sequence], firsts[sequence], firsts[sequence + 1]);"
    yield "  idx item = id, slice = 0;"
    yield "  if (id < 0) { sequence++; continue; }"
    yield "  switch (sequence) {"
    for index, sequence in enumerate(chain.sequences):
        yield f"  case {index}:"
        yield from (f"    {line}" for line in generate_task(Launch([sequence], sequence.item_count)))
        yield "    break;"
    yield "  }"
    yield "  INCREMENT(counters + 1);"
    yield "}"
    yield f"if (INCREMENT(counters + 2) == {chain.item_count - 1}) counters[0] = counters[1] = counters[2] = 0;"
