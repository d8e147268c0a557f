"""A generator that runs in a process of its own, where a crash or a hang costs nothing else."""

import multiprocessing
import os


class Worker:
    def __init__(self, steps, arguments, timeout):
        """It runs to its first `yield` at once, and from there on when resumed."""
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, steps, arguments))
        self._timeout = timeout
        self._process.start()
        far_end.close()

    def result(self):
        """What it yields next."""
        if not self._pipe.poll(self._timeout):
            raise TimeoutError(f"no answer in {self._timeout:g} s")
        try:
            return self._pipe.recv()
        except EOFError:
            raise ChildProcessError("its process failed") from None

    def resume(self):
        self._pipe.send(None)
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()


def _serve(pipe, steps, arguments):
    os.dup2(2, 1)  # What a library prints must stay out of the table.
    for result in steps(*arguments):
        pipe.send(result)
        pipe.recv()
