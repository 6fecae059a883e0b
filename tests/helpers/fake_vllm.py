"""A small server that speaks vLLM's protocol, over plain transformers and PEFT. It also runs as `vllm serve`."""

import argparse
import http.server
import json
import os
import threading

import peft
import torch
import transformers


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def handle_request(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        action = getattr(self.server, self.path.removeprefix("/v1/"), None)
        if not action:
            return self.answer(404, "no such path")
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            return self.answer(401, "Unauthorized")
        try:
            with self.server.lock:
                result = action(**body)
        except Exception as error:
            return self.answer(500, repr(error))
        self.answer(200, result)

    do_GET = do_POST = handle_request


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, base, host="127.0.0.1", port=0, key=None, longest=512):
        self.base, self.key, self.longest, self.lock = base, key, longest, threading.Lock()
        self.loaded = {base: self.load_base()}
        self.requests, self.most_adapters = [], 0
        super().__init__((host, port), Handler)
        self.url = f"http://{host}:{self.server_port}"

    def handle_error(self, *_):
        """A client that has given up."""

    def load_base(self):
        return transformers.AutoModelForCausalLM.from_pretrained(self.base, dtype=torch.float32)

    def models(self):
        return {"data": [{"id": self.base, "parent": None, "max_model_len": self.longest}]}

    def load_lora_adapter(self, lora_name, lora_path):
        assert lora_name not in self.loaded
        self.loaded[lora_name] = peft.PeftModel.from_pretrained(self.load_base(), lora_path)
        self.most_adapters = max(self.most_adapters, len(self.loaded) - 1)

    def unload_lora_adapter(self, lora_name):
        del self.loaded[lora_name]

    @torch.no_grad()
    def completions(self, model, prompt, n, max_tokens, seed, temperature, stop_token_ids, **_):
        assert temperature or n == 1
        temperature = temperature or 1e-6
        self.requests.append(model)
        generator, ids, log_probs = torch.Generator().manual_seed(seed), torch.tensor([prompt] * n), []
        for _ in range(max_tokens):
            everything = (self.loaded[model](ids).logits[:, -1] / temperature).log_softmax(-1)
            tokens = everything.exp().multinomial(1, generator=generator)
            ids = torch.cat([ids, tokens], 1)
            log_probs.append(everything.gather(1, tokens))
        choices = []
        for index, own in enumerate(ids[:, len(prompt) :].tolist()):
            numbers = torch.cat(log_probs, 1)[index].tolist()
            end = next((at + 1 for at, token in enumerate(own) if token in stop_token_ids), len(own))
            choices.append({"index": index, "token_ids": own[:end], "logprobs": {"token_logprobs": numbers[:end]}})
        return {"choices": choices[::-1]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in ("serve", "base", "--host", "--port", "--max-model-len"):
        parser.add_argument(name)
    args, _ = parser.parse_known_args()
    Server(args.base, args.host, int(args.port), os.environ["VLLM_API_KEY"], int(args.max_model_len)).serve_forever()
