from leafsolve.compiler.buffer_assignment import BufferAssignment, get_buffer_bytes
from leafsolve.ops import Tensor


def test_saved_tensors_leave_larger_slots_to_temporary_ones():
    temporaries, saved_tensors = ([Tensor.row_major((size,)) for _ in range(20)] for size in (4096, 1024))
    forward_steps = [[x] for pair in zip(temporaries, saved_tensors, strict=True) for x in pair]
    assignment = BufferAssignment([forward_steps, [[x] for x in saved_tensors]])
    assert sum(assignment.sizes) == sum(map(get_buffer_bytes, [temporaries[0], *saved_tensors]))
