"""A program with no torch, which tells of its steps in a file and on an endpoint."""

import http.server
import itertools
import json
import threading
import time

step = 0


class Metrics(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"gpt_train_step {step}\ngpt_train_loss 0.5\n".encode())


threading.Thread(target=http.server.HTTPServer(("127.0.0.1", 8000), Metrics).serve_forever, daemon=True).start()
with open("/ckpt/metrics.jsonl", "a") as file:
    for step in itertools.count(1):
        print(json.dumps({"step": step, "loss": 0.5}), file=file, flush=True)
        time.sleep(0.2)
