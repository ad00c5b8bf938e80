"""Measure the longest gap in running streams while a long prompt, and then a huge one, is evaluated."""

import argparse
import asyncio
import json
import random
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import pairwise
from pathlib import Path

import aiohttp

from benchmarks.server import LLAMASRV, Server, launch, prose

STREAMS, SLOTS = 3, 4
SPARE_TOKENS = 96
QUIET_SECONDS, MOST_SECONDS = 2, 1800


async def stream(session: aiohttp.ClientSession, number: int, tokens: int, arrivals: list[float]) -> None:
    body = {"prompt": f"Poem {number}:", "n_predict": tokens, "ignore_eos": True, "stream": True, "seed": number}
    async with session.post("/completion", json=body, raise_for_status=True) as response:
        async for line in response.content:
            if line.startswith(b"data:"):
                arrivals.append(time.monotonic())


@asynccontextmanager
async def flowing(session: aiohttp.ClientSession, tokens: int) -> AsyncIterator[list[list[float]]]:
    """The times of each stream's events. Every stream has one from before the block, and one from after it."""
    arrivals: list[list[float]] = [[] for _ in range(STREAMS)]
    streams = [asyncio.create_task(stream(session, number, tokens, times)) for number, times in enumerate(arrivals)]

    async def next_events() -> None:
        now = time.monotonic()
        while not all(times and times[-1] > now for times in arrivals):
            if ended := [task for task in streams if task.done()]:
                raise SystemExit(f"a stream ended too soon: {ended[0].exception() or 'raise --tokens'}")
            await asyncio.sleep(0.01)

    try:
        await next_events()
        yield arrivals
        await next_events()
    finally:
        for task in streams:
            task.cancel()
        await asyncio.wait(streams)


def gaps_ms(arrivals: list[list[float]], start: float, end: float) -> list[float]:
    """Those that overlap the time from `start` to `end`."""
    return [1000 * (b - a) for times in arrivals for a, b in pairwise(times) if b > start and a < end]


async def evaluate(session: aiohttp.ClientSession, body: bytes | None) -> str:
    if body is None:
        return await asyncio.sleep(QUIET_SECONDS, "")
    async with session.post("/completion", data=body) as response:
        answer = await response.read()
    return f"prompt_n {json.loads(answer)['timings']['prompt_n']}" if response.ok else f"refused: {response.status}"


async def measure(server: Server, tokens: int, size: int) -> None:
    async with aiohttp.ClientSession(server.url, timeout=aiohttp.ClientTimeout(MOST_SECONDS)) as session:
        async with session.post("/tokenize", json={"content": prose(random.Random(0), tokens)}) as response:
            long = (await response.json())["tokens"][:tokens]
        huge = prose(random.Random(1), size // 3)[:size]
        print(f"{'beside':24}{'seconds':>9}{'median gap ms':>15}{'longest gap ms':>16}")
        for name, prompt in {"nothing": None, f"{tokens:,} tokens": long, f"{size:,} bytes": huge}.items():
            # The answer leaves the prompt out, since parsing it here would look like a gap.
            body = json.dumps({"prompt": prompt, "n_predict": 1, "response_fields": ["timings"]}).encode()
            async with flowing(session, tokens) as arrivals:
                start = time.monotonic()
                outcome = await evaluate(session, body if prompt else None)
                end = time.monotonic()
            gaps = gaps_ms(arrivals, start, end)
            print(f"{name:24}{end - start:9.1f}{statistics.median(gaps):15.0f}{max(gaps):16.0f}  {outcome}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--command", default=LLAMASRV, help="the server and any flags, such as 'llama-server -t 2'")
    parser.add_argument("--tokens", type=int, default=4000, help="of the long prompt; a window is a little more")
    parser.add_argument("--bytes", type=int, default=1_000_000, help="of the huge prompt")
    options = parser.parse_args()
    context = SLOTS * (options.tokens + SPARE_TOKENS)
    with launch(options.command, "-m", options.model, "-c", context, "-np", SLOTS) as server:
        asyncio.run(measure(server, options.tokens, options.bytes))


if __name__ == "__main__":
    main()
