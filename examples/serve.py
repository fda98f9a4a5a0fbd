"""A threaded server that completes lists of tokens. Its small Llama has random weights, so it needs no download."""

import json
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import torch_pjrt  # noqa: F401

config = LlamaConfig(vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
model = LlamaForCausalLM(config).to("xla").eval()


def complete(tokens: list[int]) -> list[int]:
    return model.generate(torch.tensor([tokens]).to("xla"), max_new_tokens=4)[0].tolist()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        answer = complete(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with urllib.request.urlopen(f"http://127.0.0.1:{server.server_port}", b"[5, 6, 7]") as response:
        print("served:", json.load(response))
    print("direct:", complete([5, 6, 7]))
    server.shutdown()
