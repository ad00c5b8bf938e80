"""Prints a chat's reply as it arrives, with OpenAI's package. Usage: python examples/chat.py QUESTION [URL]"""

import sys

from openai import OpenAI


def chat(question: str, url: str = "http://127.0.0.1:8080") -> None:
    client = OpenAI(base_url=f"{url}/v1", api_key="any, unless the server has --api-key")
    [model] = client.models.list()
    chunks = client.chat.completions.create(
        model=model.id, messages=[{"role": "user", "content": question}], max_tokens=64, stream=True
    )
    for chunk in chunks:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


if __name__ == "__main__":
    chat(*sys.argv[1:])
