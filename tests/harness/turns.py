"""Runs functions one at a time, each until it has to wait for another, as a block's warp groups do."""

from threading import Semaphore, Thread

from tests.harness.interpreter import KernelFault


class Turns:
    """The first function that can go on does, so list first the one that should run ahead."""

    def __init__(self):
        self.waiting, self.idle, self.failures = {}, Semaphore(0), []
        self.current = None

    def wait_until(self, is_ready):
        if (number := self.current) is not None:
            self.waiting[number] = is_ready, (wake := Semaphore(0))
            self.idle.release()
            wake.acquire()
        if not is_ready():
            raise KernelFault("a wait would never end")

    def run(self, functions):
        def body(function):
            try:
                self.wait_until(lambda: True)
                function()
            except BaseException as failure:
                self.failures.append(failure)
            self.idle.release()

        for self.current, function in enumerate(functions):
            Thread(target=body, args=(function,)).start()
            self.idle.acquire()
        while self.waiting:
            self.current = min(self.waiting, key=lambda number: (not self.waiting[number][0](), number))
            self.waiting.pop(self.current)[1].release()
            self.idle.acquire()
        self.current = None
        if self.failures:
            raise self.failures[0]
