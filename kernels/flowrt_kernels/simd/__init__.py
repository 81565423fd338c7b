"""The hot operators again, as vector code that is compiled once and runs without Python.

A *kernel* does a range of jobs over raw pointers. Its *launcher* checks shapes and records a call
on a tape. Nothing else checks bounds, so the launcher must.

    @kernel
    def _scale(lo: int, hi: int, thread: int, x: Floats, y: Floats, width: int, by: float) -> None:
        for row in range(lo, hi):
            for column in range(0, width, LANES):
                at, count = row * width + column, width - column
                store(y + at, load(x + at, count) * by, count)

    def scale(tape: Tape, x: View, by: float) -> View:
        x, y = contiguous(tape, x), tape.empty(x.shape)
        tape.call(_scale, math.prod(x.shape[:-1]), x, y, x.shape[-1], by, work=x.size)
        return y

    tape = Tape()
    y = scale(tape, matmul(tape, tape.input((8, 64)), pack(weights), activation=RELU), 0.5)
    recording = tape.finish([y])
    [result] = recording.run([features], threads=2)

`compiler` has the language and the decorators, `runtime` the tape and the views that launchers use,
and `kernels` the kernels themselves. docs/development/kernels.md tells the rest.
"""
