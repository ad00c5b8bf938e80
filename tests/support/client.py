"""Talks to a server on loopback."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import lru_cache
from http.client import HTTPConnection, HTTPMessage
from typing import NamedTuple

PATIENCE = 120
ENDLESS = {"prompt": "on and on", "n_predict": 10**9, "ignore_eos": True}


def eventually(find):
    """The first true value that `find` gives."""
    deadline = time.monotonic() + PATIENCE
    while not (found := find()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return found


def byte_tokens(text):
    """In a tiny model's vocabulary."""
    return [3 + byte for byte in (text if isinstance(text, bytes) else text.encode())]


def saying(text):
    """Fields that make a tiny model repeat `text`, in which no byte may come twice."""
    tokens = text if isinstance(text, list) else byte_tokens(text)
    assert len(set(tokens)) == len(tokens)
    biases = [[token, 100 * (len(tokens) - place)] for place, token in enumerate(tokens)]
    return {"logit_bias": biases, "presence_penalty": 10**4, "repeat_last_n": len(tokens) - 1, "temperature": 0}


def events_in(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))


@lru_cache(1)  # a new one loads every certificate
def openai_client(server):
    from openai import OpenAI  # it takes a second to import, and few tests need it

    return OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="none", max_retries=0)


class Reply(NamedTuple):
    status: int
    headers: HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        return list(events_in(self.body.split(b"\n")))

    def refusal(self, status, kind="invalid_request_error"):
        """The message of the error that this must be."""
        assert self.status == status, self.body[:300]
        error = self.json["error"]
        assert (error["code"], error["type"]) == (status, kind)
        return error["message"]


def reply_to(connection):
    with closing(connection):
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())


class Client:
    port: int

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE)

    def send(self, path, body=None, headers=None, method=None):
        """Leaves the response unread. `body` is bytes, or a value to send as JSON."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def request(self, *arguments, **options):
        return reply_to(self.send(*arguments, **options))

    def get(self, path):
        return self._answer(self.request(path))

    def post(self, path, **fields):
        return self._answer(self.request(path, fields))

    def complete(self, prompt="a", **fields):
        """Four greedy tokens, unless `fields` say otherwise."""
        defaults = {"n_predict": 4, "temperature": 0, "ignore_eos": True, "return_tokens": True}
        return self.post("/completion", prompt=prompt, **defaults | fields)

    def complete_together(self, requests, meanwhile=lambda: None):
        with ThreadPoolExecutor(len(requests)) as pool:
            answers = [pool.submit(self.complete, **fields) for fields in requests]
            meanwhile()
            return [answer.result() for answer in answers]

    def stream(self, prompt="a", **fields):
        reply = self.request("/completion", {"prompt": prompt, "stream": True, **fields})
        assert (reply.status, reply.headers["Content-Type"]) == (200, "text/event-stream"), reply.body[:300]
        return reply.events

    def tokenize(self, text, **fields):
        return self.post("/tokenize", content=text, **fields)["tokens"]

    def busy_slots(self):
        return [slot["id"] for slot in self.get("/slots") if slot["is_processing"]]

    def occupy(self, slot=0):
        """A connection whose task runs in `slot` until it is closed."""
        eventually(lambda: slot not in self.busy_slots())
        connection = self.send("/completion", ENDLESS | {"id_slot": slot})
        eventually(lambda: slot in self.busy_slots())
        return closing(connection)

    @staticmethod
    def _answer(reply):
        assert reply.status == 200, reply.body[:300]
        return reply.json
