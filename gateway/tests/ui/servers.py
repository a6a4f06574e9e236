"""The gateway under test, a fake engine to put behind it, an OIDC provider, and a webhook."""

import json
import os
import re
import signal
import socket
import subprocess
import threading
from contextlib import suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from queue import Queue

BINARY = Path(os.environ.get("ROUNDHOUSE", Path(__file__).parents[3] / "target/debug/roundhouse")).resolve()
PROMPT_TOKENS = 98


class Engine(ThreadingHTTPServer):
    """Speaks OpenAI's chat API. Each of `pieces` is a token; the prompt "hold" waits after the first for `release`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pieces = ["Hello", " there"]
        self.reasoning, self.finish_reason = "", "stop"
        self.tokens_per_piece = 1
        # The status with which it refuses every request, if it does.
        self.refusal = None
        self.release = threading.Event()
        self.is_up = self.can_chat = True
        self.requests = []
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def stop(self):
        self.release.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle(self):
        # The gateway hangs up on a reply that is cancelled.
        with suppress(ConnectionError):
            super().handle()

    def begin(self, status, kind):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.end_headers()

    def do_GET(self):
        self.begin(200 if self.server.is_up else 503, "application/json")
        self.wfile.write(b'{"object": "list", "data": [{"id": "fake"}]}')

    def do_POST(self):
        engine = self.server
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        engine.requests.append(request)
        if not engine.can_chat:
            self.begin(500, "application/json")
            self.wfile.write(b'{"error": {"message": "<b>out of memory</b>"}}')
            return
        if engine.refusal:
            self.begin(engine.refusal, "application/json")
            self.wfile.write(b'{"error": {"message": "not this one"}}')
            return
        self.begin(200, "text/event-stream")
        if engine.reasoning:
            self.event(choices=[{"index": 0, "delta": {"reasoning_content": engine.reasoning}}])
        for piece in engine.pieces:
            self.event(choices=[{"index": 0, "delta": {"content": piece}}])
            if request["messages"][-1]["content"] == "hold":
                engine.release.wait()
        self.event(choices=[{"index": 0, "delta": {}, "finish_reason": engine.finish_reason}])
        tokens = len(engine.pieces) * engine.tokens_per_piece
        self.event(choices=[], usage={"prompt_tokens": PROMPT_TOKENS, "completion_tokens": tokens})
        self.wfile.write(b"data: [DONE]\n\n")

    def event(self, **chunk):
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


class Provider:
    """An OpenID Connect provider that sends people back to gateways at these addresses."""

    def __init__(self, addresses, claims_in_id_token=False):
        urls = [f"http://{address}/ui/callback" for address in addresses]
        environment = {**os.environ, "CLAIMS_IN_ID_TOKEN": "1" if claims_in_id_token else ""}
        command = ["node", Path(__file__).with_name("provider.cjs"), *urls]
        self.process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
        self.url = next(line for line in self.process.stdout if line.startswith("issuer ")).split()[1]

    def stop(self):
        self.process.kill()
        self.process.communicate()


class Webhook(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), WebhookHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.alerts = Queue()
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class WebhookHandler(Handler):
    def do_POST(self):
        self.server.alerts.put(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.begin(200, "text/plain")


class Gateway:
    def __init__(self, folder, config, address="127.0.0.1:0"):
        folder.mkdir(exist_ok=True)
        self.config = folder / "roundhouse.toml"
        self.config.write_text(config)
        self.address = address
        self.start()

    def start(self):
        command = [BINARY, "serve", "--config", self.config, "--listen", self.address]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        greeting = re.search(r" at http://(\S+)$", self.process.stdout.readline())
        assert greeting, "the gateway did not start"
        self.address = greeting[1]
        self.url = f"http://{self.address}"

    def stop(self):
        self.process.kill()
        self.process.communicate()

    def reload(self, old, new):
        """Changes the config. The gateway takes it up soon after."""
        text = self.config.read_text()
        assert old in text
        self.config.write_text(text.replace(old, new))
        self.process.send_signal(signal.SIGHUP)

    def admin(self, method, path, body=None):
        """The body of the admin API's answer."""
        connection = HTTPConnection(self.address, timeout=30)
        headers = {"authorization": "Bearer admin", "connection": "close"}
        connection.request(method, f"/admin/{path}", body and json.dumps(body), headers)
        with connection.getresponse() as response:
            text = response.read().decode()
            assert response.status < 300, text
            return text

    def status(self, method, path, headers):
        connection = HTTPConnection(self.address, timeout=30)
        connection.request(method, path, headers={**headers, "connection": "close"})
        with connection.getresponse() as response:
            return response.status

    def open(self, key, prompt, **fields):
        """A chat response whose body has not been read."""
        body = {"model": "chat", "messages": [{"role": "user", "content": prompt}], "temperature": 0, **fields}
        connection = HTTPConnection(self.address, timeout=30)
        headers = {"authorization": f"Bearer {key}", "connection": "close"}
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        return connection.getresponse()

    def chat(self, key, **fields):
        """The status of a whole chat request."""
        with self.open(key, "Hi", **fields) as response:
            response.read()
            return response.status
