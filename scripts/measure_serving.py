"""Compare the rate of `darknet-py serve` under 64 clients with that of a plain loop over the same JPEGs.

    python scripts/measure_serving.py CFG WEIGHTS PICTURES/

The two take turns, three times. The clients share the server's cores, and their CPU time is counted against it.
"""

import asyncio
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import darknet_py as dn

CLIENTS = 64
ROUNDS = 3
SECONDS = 3  # for each turn, roughly


async def post_all(port: int, jpegs: list[bytes]) -> list[object]:
    """The objects in each JPEG, as the server gives them."""

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for index, jpeg in waiting:
            writer.write(
                b"POST /detect HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(jpeg), jpeg)
            )
            head = await reader.readuntil(b"\r\n\r\n")
            length = int(head.lower().partition(b"content-length:")[2].split()[0])
            answers[index] = await reader.readexactly(length)
        writer.close()

    waiting = enumerate(jpegs)
    answers = [b""] * len(jpegs)
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return [json.loads(answer)["objects"] for answer in answers]


def main(cfg: str, weights: str, folder: str) -> None:
    jpegs = [path.read_bytes() for path in sorted(Path(folder).rglob("*.jpg"))[:CLIENTS]]
    detector = dn.Detector(cfg, weights)
    started = time.perf_counter()
    expected = [detector(jpeg).to_dicts() for jpeg in jpegs]
    repeats = max(round(SECONDS / (time.perf_counter() - started)), 1)
    command = [sys.executable, "-m", "darknet_py", "serve", cfg, weights, "--port", "0", "--quiet"]
    ratios = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            port = int(server.stdout.readline().rpartition(":")[2])
            for _ in range(ROUNDS):
                started = time.perf_counter()
                for jpeg in jpegs * repeats:
                    detector(jpeg)
                switched = time.perf_counter()
                answers = asyncio.run(post_all(port, jpegs * repeats))
                rates = [len(answers) / seconds for seconds in (switched - started, time.perf_counter() - switched)]
                assert answers == expected * repeats
                print(f"loop {rates[0]:.1f}, server {rates[1]:.1f} pictures a second")
                ratios.append(rates[1] / rates[0])
        finally:
            server.terminate()
    print(f"the server has {statistics.median(ratios):.0%} of the loop's rate, and the same answers")


if __name__ == "__main__":
    main(*sys.argv[1:])
