"""Stands in for `python -m vllm.entrypoints.cli.main`, where a test needs a certain fate.

Variables steer it:
  FAKE_EVENTS    a file that gets a JSON line for each start
  FAKE_START     fail, or hang
  FAKE_NEEDS     by option, as JSON: the error with which it fails unless that option is given
  FAKE_STUBBORN  ignore SIGTERM, and so does its core, in a session of its own
  FAKE_PAGE      the least block size, as a hybrid model has
  FAKE_SLOWDOWN  by prompt tokens, as JSON: how many times slower than normal `bench` finds it
  FAKE_BUSY      `bench` finds it twice as slow the first time, as on a machine that was busy
  FAKE_BENCH     by prompt tokens, as JSON: hang, crash, refuse, or kill (the engine)
  FAKE_WRONG     it answers "Paris" to every chat but those that hold this text
"""

import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import urlopen

FAILURE = """\
(EngineCore pid=2) ERROR 01-02 03:04:05 [core.py:1] EngineCore failed to start.
(EngineCore pid=2) ERROR 01-02 03:04:05 [core.py:1] Traceback (most recent call last):
(EngineCore pid=2) ERROR 01-02 03:04:05 [core.py:1]   File "core.py", line 1, in run
(EngineCore pid=2) ERROR 01-02 03:04:05 [core.py:1] ValueError: No memory is left for the cache.
(APIServer pid=1) Traceback (most recent call last):
(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above."""


def option(name, default=None):
    words = [part for word in sys.argv for part in word.split("=", 1)]
    return words[words.index(name) + 1] if name in words else default


def record(**event):
    with open(os.environ["FAKE_EVENTS"], "a") as file:
        common = {"argv": sys.argv[1:], "pid": os.getpid(), "cwd": os.getcwd()}
        file.write(json.dumps({**event, **common, "env": dict(os.environ)}) + "\n")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        block_size = max(int(option("--block-size", 16)), int(os.environ.get("FAKE_PAGE", 0)))
        labels = f'block_size="{block_size}",cache_dtype="{option("--kv-cache-dtype", "auto")}"'
        replies = {
            "/metrics": f"vllm:cache_config_info{{{labels}}} 1.0\n",
            "/v1/models": json.dumps({"data": [{"id": option("--served-model-name")}]}),
            "/v1/fate": json.dumps({"pid": os.getpid(), **os.environ}),
        }
        self.reply(replies.get(self.path, ""))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/tokenize":
            context = int(option("--max-model-len", 32768))
            reply = {"count": len(request["prompt"].split()), "max_model_len": context}
        else:
            record(kind="chat", share=self.headers.get("x-everytoken-share"))
            is_wrong = os.environ.get("FAKE_WRONG", "\0") in request["messages"][0]["content"]
            message = {"content": "Rome" if is_wrong else "Paris"}
            reply = {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}
        self.reply(json.dumps(reply))

    def reply(self, text):
        self.send_response(200)
        self.send_header("content-length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *args):
        pass


def serve():
    stubborn = "FAKE_STUBBORN" in os.environ
    if stubborn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sleep = [sys.executable, "-c", "import time; time.sleep(600)"]
    core = subprocess.Popen(sleep, start_new_session=stubborn)
    print("(EngineCore pid=2) INFO 01-02 03:04:05 [runner.py:1] Starting to load model m...")
    record(kind="serve", core=core.pid, supervisor=os.getppid())
    if os.environ.get("FAKE_START") == "fail":
        sys.exit(FAILURE)
    for name, error in json.loads(os.environ.get("FAKE_NEEDS", "{}")).items():
        if not option(name):
            sys.exit(FAILURE.replace("ValueError: No memory is left for the cache.", error))
    if os.environ.get("FAKE_START") == "hang":
        time.sleep(600)
    ThreadingHTTPServer((option("--host"), int(option("--port"))), Handler).serve_forever()


def bench():
    requests = int(option("--num-prompts"))
    if path := option("--dataset-path"):
        lines = Path(path).read_text().splitlines()[:requests]
        lengths = [len(json.loads(line)["prompt"].split()) for line in lines]
    else:
        lengths = [int(option("--random-input-len"))] * requests
    with urlopen(option("--base-url") + "/v1/fate") as reply:  # through the proxy
        engine = json.load(reply)
    record(kind="bench", prompt_tokens=lengths[0], engine=engine["pid"])
    fate = json.loads(engine.get("FAKE_BENCH", "{}")).get(str(lengths[0]))
    if fate == "hang" and not Path(os.environ["FAKE_EVENTS"] + ".release").exists():
        time.sleep(600)
    if fate == "crash":
        raise ImportError("Please install vllm[bench] for bench support")
    if fate == "kill":
        os.kill(engine["pid"], signal.SIGKILL)
        time.sleep(600)
    slowdown = json.loads(engine.get("FAKE_SLOWDOWN", "{}")).get(str(lengths[0]), 1)
    is_first = Path(os.environ["FAKE_EVENTS"]).read_text().count('"kind": "bench"') == 1
    slowdown *= 2 if is_first and "FAKE_BUSY" in engine else 1
    ttft_s, gap_s, tokens = 0.5 * slowdown, 0.02 * min(slowdown, 1), 11
    ttft_s, gap_s = float(engine.get("FAKE_TTFT_S", ttft_s)), float(engine.get("FAKE_GAP_S", gap_s))
    result = {
        "duration": requests * (ttft_s + gap_s * (tokens - 1)),
        "completed": requests,
        "total_input_tokens": sum(lengths),
        "total_output_tokens": requests * tokens,
        "input_lens": lengths,
        "output_lens": [tokens] * requests,
        "start_times": list(range(requests)),
        "ttfts": [ttft_s] * requests,
        "itls": [[gap_s] * (tokens - 1)] * requests,
        "generated_texts": ["text"] * requests,
    }
    if fate == "refuse":
        result |= {"completed": 0, "output_lens": [0] * requests, "errors": ["No"] * requests}
    Path(option("--result-filename")).write_text(json.dumps(result))


if __name__ == "__main__":
    {"serve": serve, "bench": bench}[sys.argv[1]]()
