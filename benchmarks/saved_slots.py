"""Save a long chat, restart and restore it: the time, the memory, and the gaps in streams that run meanwhile."""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp

from benchmarks.server import LLAMASRV, Server, launch, prose
from benchmarks.stream_gaps import SLOTS, SPARE_TOKENS, flowing, gaps_ms

SLOT, NEW_TOKENS = SLOTS - 1, 16


async def measure(server: Server, action: str, tokens: int) -> None:
    async with aiohttp.ClientSession(server.url) as session, flowing(session, tokens) as arrivals:
        await asyncio.sleep(1)
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # resets the peak
        before, start = server.resident_mib(), time.monotonic()
        answer = await asyncio.to_thread(server.post, f"/slots/{SLOT}?action={action}", {"filename": "chat"})
        end, grown = time.monotonic(), server.resident_mib(peak=True) - before
    gaps = gaps_ms(arrivals, start, end)
    print(f"{answer}\n  peak memory +{grown:.0f} MiB; gaps: mean {statistics.mean(gaps):.0f}, most {max(gaps):.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--command", default=LLAMASRV, help="the server and any flags")
    parser.add_argument("--tokens", type=int, default=4000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        context = SLOTS * (options.tokens + SPARE_TOKENS)
        flags = "-m", options.model, "-c", context, "-np", SLOTS, "--slot-save-path", folder
        with launch(options.command, *flags) as server:
            chat = server.post("/tokenize", {"content": prose(random.Random(0), options.tokens + NEW_TOKENS)})["tokens"]
            turn = {"prompt": chat[: options.tokens + NEW_TOKENS], "n_predict": 16, "n_probs": 5, "seed": 1}
            filled = server.post("/completion", {"prompt": chat[: options.tokens], "n_predict": 0, "id_slot": SLOT})
            print(f"evaluated in {filled['timings']['prompt_ms']:.0f} ms")
            asyncio.run(measure(server, "save", options.tokens))
            expected = server.post("/completion", turn)
        with launch(options.command, *flags) as server:
            asyncio.run(measure(server, "restore", options.tokens))
            answer = server.post("/completion", turn)
    is_same = answer["completion_probabilities"] == expected["completion_probabilities"]
    print(f"the next turn evaluated {answer['timings']['prompt_n']} tokens; the same answer: {is_same}")


if __name__ == "__main__":
    main()
