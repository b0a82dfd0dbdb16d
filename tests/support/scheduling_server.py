"""A server with a scheduler that plug-ins can reach, under vLLM's names or under SGLang's.

`--fault` is what it does wrong.
"""

import argparse
import asyncio
import importlib.metadata
import json
import os
import queue
import shutil
import sys
import threading
from pathlib import Path
from types import SimpleNamespace as Names

parser = argparse.ArgumentParser()
parser.add_argument("--host")
parser.add_argument("--port", type=int)
parser.add_argument("--fault", default="none")
parser.add_argument("--as-sglang", action="store_true")
parser.add_argument("--watchdog-timeout")
parser.add_argument("--enable-metrics", action="store_true")
parser.add_argument("--profiler-config", type=json.loads)
parser.add_argument("--fastest", type=int, default=1024, help="the best token budget")
parser.add_argument("--max-num-seqs", "--max-running-requests", dest="seqs", type=int, default=4)
parser.add_argument(
    "--max-num-batched-tokens", "--chunked-prefill-size", dest="tokens", type=int, default=1024
)
options = parser.parse_args(["--help" if word == "--help=all" else word for word in sys.argv[1:]])


class Vllm:
    def __init__(self):
        self.scheduler_config = Names(
            max_num_seqs=options.seqs,
            max_num_batched_tokens=options.tokens,
            enable_chunked_prefill=True,
            long_prefill_token_threshold=0,
        )
        self.max_num_running_reqs, self.max_num_scheduled_tokens = options.seqs, options.tokens
        self.running = []
        if options.fault == "renamed":
            del self.scheduler_config

    def has_unfinished_requests(self):
        return bool(self.running)

    def schedule(self):
        tokens = options.tokens if options.fault == "deaf" else self.max_num_scheduled_tokens
        return Names(total_num_scheduled_tokens=tokens)

    def step(self):
        return self.max_num_running_reqs, self.schedule().total_num_scheduled_tokens


class Sglang:
    def __init__(self):
        self.cap, self.chunked_prefill_size, self.running = options.seqs, options.tokens, []

    def get_max_running_requests(self):
        return self.cap

    def set_internal_state(self, request):
        for key, value in request.server_args.items():
            setattr(*((self, "cap") if key == "max_running_requests_cap" else (spec, key)), value)

    def is_fully_idle(self):
        return not self.running

    def run_batch(self, batch):
        return batch.extend_num_tokens

    def step(self):
        batch = Names(
            forward_mode=Names(name="EXTEND"),
            batch_size=lambda: len(self.running),
            extend_num_tokens=self.chunked_prefill_size,
        )
        return self.cap, self.run_batch(batch)


class Runner:
    """Its graphs run at the speed of the table that was in use when they were captured."""

    def capture_model(self):
        if options.fault == "captures once" and "speed" in vars(self):
            raise RuntimeError("the pool is locked")
        assert not graphs.concrete_cudagraph_entries
        graphs.concrete_cudagraph_entries[1], self.speed = "graph", 1.0
        if folder := os.environ.get("VLLM_TUNED_CONFIG_FOLDER"):
            print(f"Using configuration from {folder}/table.json", flush=True)
            self.speed = float(Path(folder, "table.json").read_text())


class Worker:
    model_runner = Runner()


class Engine:
    input_queue = queue.Queue()

    def _process_input_queue(self):
        self._handle_client_request(*self.input_queue.get())

    def _handle_client_request(self, request_type, request):
        raise ValueError(request_type)

    def collective_rpc(self, method, args=()):
        return [getattr(Worker(), method)(*args)]

    def run(self):
        self.scheduler = scheduler
        while True:
            self._process_input_queue()


graphs = Names(concrete_cudagraph_entries={})
spec = Names(speculative_accept_threshold_single=1.0, speculative_accept_threshold_acc=1.0)
sys.modules |= {
    "vllm.v1.core.sched.scheduler": Names(Scheduler=Vllm),
    "vllm": Names(envs=Names(__getattr__=None)),
    "vllm.compilation.cuda_graph": Names(CUDAGraphWrapper=Names(_all_instances=[graphs])),
    "vllm.v1.engine.core": Names(EngineCoreProc=Engine),
    "vllm.v1.worker.gpu_worker": Names(Worker=Worker),
    "sglang.srt.managers.scheduler": Names(Scheduler=Sglang),
    "sglang.srt.managers.io_struct": Names(SetInternalStateReq=Names),
    "sglang.srt.runtime_context": Names(
        get_spec=lambda: spec, get_parallel=lambda: Names(attn_dp_size=1, pp_size=1)
    ),
}
group = "sglang.srt.plugins" if options.as_sglang else "vllm.general_plugins"
allowed = os.environ.get("VLLM_PLUGINS")
plug_ins = [
    each
    for each in importlib.metadata.entry_points(group=group)
    if allowed is None or each.name in allowed.split(",")
]
with Path("launches").open("a") as file:
    facts = {"pid": os.getpid(), "has_plug_in": bool(plug_ins), "argv": sys.argv}
    print(json.dumps(facts), file=file)
if plug_ins and options.fault == "allergic":
    sys.exit("RuntimeError: a plug-in broke the start")
for each in plug_ins:
    each.load()()
scheduler = Sglang() if options.as_sglang else Vllm()
if options.profiler_config and options.fault == "no profiler":
    sys.exit("error: unrecognized arguments: --profiler-config")
Worker.model_runner.capture_model()
threading.Thread(target=Engine().run, daemon=True).start()


async def complete(body, writer):
    seqs, tokens = scheduler.step()
    is_changed = tokens != options.tokens
    while is_changed and options.fault == "gate" and not Path("gate-open").exists():
        Path("at-gate").touch()
        await asyncio.sleep(0.02)
    if is_changed and options.fault == "crashes":
        os._exit(134)
    while len(scheduler.running) >= seqs:
        await asyncio.sleep(0.001)
    scheduler.running.append(writer)
    scheduler.step()
    with Path("steps").open("a") as file:
        print(json.dumps([os.getpid(), seqs, tokens]), file=file)
    writer.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
    for _ in range(body["max_tokens"]):
        if body.get("temperature") != 0:
            step_s = 0.01 if tokens == options.fastest else 0.05
            await asyncio.sleep(step_s / Worker.model_runner.speed)
        writer.write(b'data: {"choices": [{"text": " word"}]}\n\n')
    scheduler.running.remove(writer)
    usage = {"prompt_tokens": len(body["prompt"].split()), "completion_tokens": body["max_tokens"]}
    writer.write(
        f"data: {json.dumps({'choices': [], 'usage': usage})}\n\ndata: [DONE]\n\n".encode()
    )


async def handle(reader, writer):
    head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
    if "_profile " in head and options.as_sglang:
        key = os.environ.get("SGLANG_ADMIN_API_KEY", "")
        is_allowed = key and f"authorization: bearer {key}\r\n" in head
        if is_allowed:
            Path("key").write_text(key)
            shutil.copy("trace.json", os.environ["SGLANG_TORCH_PROFILER_DIR"])
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n" if is_allowed else b"HTTP/1.0 403 No\r\n\r\n")
    elif "_profile " in head:
        if options.fault == "dies when profiled":
            os._exit(134)
        shutil.copy("trace.json", options.profiler_config["torch_profiler_dir"])
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n")
    elif head.startswith("post"):
        length = int(head.partition("content-length:")[2].split()[0])
        await complete(json.loads(await reader.readexactly(length)), writer)
    else:
        writer.write(b'HTTP/1.0 200 OK\r\n\r\n{"version": "1", "data": [{}]}')
    await writer.drain()
    writer.close()


async def serve():
    await (await asyncio.start_server(handle, options.host, options.port)).serve_forever()


asyncio.run(serve())
