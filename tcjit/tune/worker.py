"""The worker process: `python -m tcjit.tune.worker DESCRIPTOR`. It answers requests until its parent goes."""

import os
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from tcjit.runtime import toolchain
from tcjit.tune.bench import Bench


def _exit_with_parent() -> None:
    """Standard input closes when the parent ends, however it ends, and even if this process is stuck."""
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    bench: Bench | None = None
    while True:
        try:
            request, arguments = connection.recv()
        except (EOFError, OSError):
            os._exit(0)
        try:
            answer: Any = None
            if request == "setup":
                bench = Bench(*arguments)
            elif request == "warm_up":
                os.nice(5)  # compiling must not starve the measurements
                toolchain.warm_up(*arguments)
            else:
                answer = toolchain.build(*arguments) if request == "build" else getattr(bench, request)(*arguments)
            connection.send((None, answer))
        except Exception as failure:
            connection.send((type(failure).__name__, str(failure)))


if __name__ == "__main__":
    main()
