"""Tokens per second through HTTP, in turns with a peer on the same file and threads. Prints one JSON line a model.

The peer is a command that takes `MODEL --threads T --prompt N --generate N --streams N... --depth N --repeat N`
and prints `{"prefill": RATE, "decode_1": RATE, ...}`. Drafting is off, and only the tokens of `--depth` are cached.
"""

import argparse
import json
import os
import random
import shlex
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.server import LLAMASRV, Server, launch

Rates = dict[str, float]


def own_rates(server: Server, args: argparse.Namespace, rng: random.Random, context: list[int]) -> Rates:
    def complete(length: int, n_predict: int) -> None:
        prompt = context + rng.choices(range(300, 20300), k=length)
        fields = {"prompt": prompt, "n_predict": n_predict, "ignore_eos": True, "cache_prompt": bool(context)}
        timings = server.post("/completion", fields)["timings"]
        if timings["predicted_n"] != n_predict or timings["prompt_n"] < length:
            raise SystemExit(f"the server did less than it was asked: {timings}")

    def rate(streams: int, length: int, n_predict: int) -> float:
        with ThreadPoolExecutor(streams) as clients:
            began = time.perf_counter()
            list(clients.map(complete, [length] * streams, [n_predict] * streams))
            return streams * (length + n_predict - 1) / (time.perf_counter() - began)

    cases = {"prefill": (1, args.prompt, 1)} | {f"decode_{n}": (n, 1, args.generate) for n in args.streams}
    return {name: max(rate(*case) for _ in range(args.repeat)) for name, case in cases.items()}


def peer_rates(model: Path, args: argparse.Namespace) -> Rates:
    names = ("threads", "prompt", "generate", "depth", "repeat")
    flags = [f"--{name}={getattr(args, name)}" for name in names] + ["--streams", *map(str, args.streams)]
    with subprocess.Popen([*shlex.split(args.peer), model, *flags], stdout=subprocess.PIPE) as peer:
        output, (_, _, usage) = peer.stdout and peer.stdout.read(), os.wait4(peer.pid, 0)
    return dict(json.loads(output or "")) | {"peak_mib": usage.ru_maxrss / 1024}


def measure(model: Path, args: argparse.Namespace) -> dict[str, object]:
    rng, slots = random.Random(0), max(args.streams)
    context = rng.choices(range(300, 20300), k=args.depth)
    flags = ("-m", model, "-t", args.threads, "-np", slots, "-c", slots * (args.depth + args.prompt + 256))
    began = time.perf_counter()
    with launch(LLAMASRV, *flags, "--draft-max", 0, *(() if context else ("--cache-ram", 0))) as server:
        ready = time.perf_counter() - began
        server.post("/completion", {"prompt": context or [300], "n_predict": 0})
        rounds = [(own_rates(server, args, rng, context), peer_rates(model, args)) for _ in range(args.rounds)]
        peak = server.resident_mib(peak=True)
    rates = {
        name: {
            "own": round(statistics.median(own[name] for own, _ in rounds), 1),
            "peer": round(statistics.median(peer[name] for _, peer in rounds), 1),
            "ratios": [round(own[name] / peer[name], 2) for own, peer in rounds],
        }
        for name in rounds[0][0]
    }
    memory = {"own": peak, "peer": max(peer["peak_mib"] for _, peer in rounds), "file": model.stat().st_size / 2**20}
    whole_mib = {name: round(size) for name, size in memory.items()}
    return {"model": model.stem, "depth": args.depth, "ready_s": round(ready, 2), **rates, "peak_mib": whole_mib}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--peer", required=True)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 4, 8])
    for name, default in {"threads": 2, "prompt": 512, "generate": 64, "depth": 0, "repeat": 2, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    for model in args.models:
        print(json.dumps(measure(model, args)), flush=True)


if __name__ == "__main__":
    main()
