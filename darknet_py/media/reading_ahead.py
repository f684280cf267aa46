"""Reading and decoding on other threads, while the network works on earlier frames."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from ..base.errors import DarknetError
from ..base.machine import allowed_cpus

T = TypeVar("T")


def done_ahead(jobs: Iterator[Callable[[], T]], count: int) -> Iterator[T]:
    """The jobs' results in order, with up to `count` of them in the making.

    One thread takes the jobs from the iterator, which is where a video is decoded. Several others do them.
    """
    process, taker, workers = os.getpid(), ThreadPoolExecutor(1), ThreadPoolExecutor(min(count, allowed_cpus()))

    def start_next() -> Future[T] | None:
        job = next(jobs, None)
        return None if job is None else workers.submit(job)

    try:
        coming = deque(taker.submit(start_next) for _ in range(count))
        while started := coming.popleft().result():
            result = started.result()
            coming.append(taker.submit(start_next))
            yield result
            if os.getpid() != process:  # the threads did not come along
                raise DarknetError("a stream cannot go on in a forked process; start a new one there")
    finally:
        for pool in (taker, workers):
            pool.shutdown(cancel_futures=True)
