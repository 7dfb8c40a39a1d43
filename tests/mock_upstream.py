"""An OpenAI-compatible server on loopback that records its requests, and replies as a test tells it to."""

import json
import select
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"prompt_tokens": 70, "completion_tokens": 5, "total_tokens": 75}
ENVELOPE = {"id": "chatcmpl-upstream", "created": 1, "model": "upstream/model", "vendor_field": 7}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(self)
        self.server.respond(self)

    def log_message(self, *_):
        pass

    def send_json(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def start_stream(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()

    def send_event(self, data):
        self.wfile.write(f"data: {data if isinstance(data, str) else json.dumps(data)}\r\n\r\n".encode())

    def send_delta(self, content, finish_reason=None, index=0):
        choice = {"index": index, "delta": {"content": content}, "finish_reason": finish_reason}
        self.send_event(ENVELOPE | {"object": "chat.completion.chunk", "choices": [choice]})

    def send_answer(self, content):
        if not self.body.get("stream"):
            choice = {"index": 0, "message": {"role": "assistant", "content": content}, "finish_reason": "stop"}
            return self.send_json(ENVELOPE | {"object": "chat.completion", "choices": [choice], "usage": USAGE})
        self.start_stream()
        # As in vLLM, the last content comes with the finish reason.
        self.send_delta(content[:9])
        self.send_delta(content[9:], "stop")
        self.send_event(ENVELOPE | {"choices": [], "usage": USAGE})
        self.send_event("[DONE]")

    def wait_for_disconnect(self):
        if select.select([self.connection], [], [], 60)[0]:
            self.server.disconnected.set()


class MockUpstream(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.requests = []
        self.disconnected = threading.Event()
        self.respond = lambda request: request.send_answer("It has 731 workers.")
