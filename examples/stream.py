"""Prints a completion as it arrives. Usage: python examples/stream.py PROMPT [URL]"""

import json
import sys
from urllib.request import urlopen


def stream(prompt: str, url: str = "http://127.0.0.1:8080") -> None:
    body = json.dumps({"prompt": prompt, "n_predict": 64, "stream": True}).encode()
    with urlopen(f"{url}/completion", body) as response:
        for line in response:
            if not line.startswith(b"data: "):
                continue
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                sys.exit(event["error"]["message"])
            print(event["content"], end="", flush=True)
            if event["stop"]:
                print(f"\n[{event['tokens_predicted']} tokens, stopped by {event['stop_type']}]")


if __name__ == "__main__":
    stream(*sys.argv[1:])
