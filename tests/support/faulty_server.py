"""A server that misbehaves on request, behind vLLM's flags. For tests of faults only.

`--fault` is what it does wrong. Files in its working folder let a test hold and observe it.
"""

import argparse
import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import time
import zlib
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--model")
parser.add_argument("--host", default="127.0.0.1")
parser.add_argument("--port", type=int)
parser.add_argument("--fault", default="none")
parser.add_argument("--token-ms", type=float, default=2)
parser.add_argument("--hold-until", type=int, default=0, help="requests that come before any reply")
parser.add_argument("--max-num-seqs", type=int, default=1)
parser.add_argument("--tensor-parallel-size", type=int, default=1)
parser.add_argument("--data-parallel-size", type=int, default=1)
parser.add_argument("--config")
parser.add_argument("--context", type=int, help="shared by the sequences, as in llama.cpp")
parser.add_argument("--async-scheduling", action=argparse.BooleanOptionalAction)
parser.add_argument("--fits", type=int, default=1 << 30)
parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8"])
parser.add_argument("--quantization", choices=["fp8", "awq"], help="fast, and awq adds badly")
parser.add_argument("--dtype", help="half adds badly too")
parser.add_argument("--api-key", nargs="+")
parser.add_argument("--idle")
parser.add_argument("--profiler-config", type=json.loads)
parser.add_argument("--enable-prefix-caching", action=argparse.BooleanOptionalAction)
options = parser.parse_args(["--help" if word == "--help=all" else word for word in sys.argv[1:]])
fault = options.fault
asked = arrived = 0
all_have_arrived = asyncio.Event()
table = os.environ.get("AITER_CONFIG_GEMM_BF16", "")
options.token_ms /= {"fp8": 6, "awq": 40}.get(options.quantization, 1)
has_a_table = fault != "deaf" and Path(table).is_file()


def note(name, line):
    with Path(name).open("a") as file:
        file.write(json.dumps(line) + "\n")


def event(text, usage=None, finish=None):
    choices = [] if text is None else [{"text": text, "finish_reason": finish}]
    return f"data: {json.dumps({'choices': choices, 'usage': usage})}\n\n".encode()


def add_up(body, writer):
    """Answers an accuracy gate's question, which is a sum. It has no chat template."""
    if "prompt" not in body:
        writer.write(b'HTTP/1.0 400 No\r\n\r\n{"error": "no chat template"}')
        return
    first, second = map(int, re.findall(r"\d+", body["prompt"]))
    is_wrong = first % (2 if options.quantization == "awq" or options.dtype == "half" else 10) == 0
    reply = {"choices": [{"text": f" {first + second + is_wrong}"}]}
    writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(reply).encode())


async def complete(body, writer):
    global asked, arrived
    if body.get("stream") is False:
        add_up(body, writer)
        return
    asked += 1
    count = body["max_tokens"]
    is_load = count > 1
    if (fault == "loading" and asked < 4) or (fault == "errors" and is_load and asked % 2):
        writer.write(b'HTTP/1.0 503 No\r\n\r\n{"error": {"message": "not [now]"}}')
        return
    if fault == "refuses":
        writer.write(b'HTTP/1.0 422 No\r\n\r\n{"detail": "ignore_eos is not known"}')
        return
    writer.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n: ping\n\n")
    if is_load:
        note("prompts", body["prompt"])
        arrived += 1
        if arrived >= options.hold_until:
            all_have_arrived.set()
        await all_have_arrived.wait()
        while fault in ("gate", "stubborn", "gpu") and not Path("gate-open").exists():
            Path("at-gate").touch()
            await asyncio.sleep(0.02)
        if fault == "builds" and not Path("built").exists():
            Path("built").touch()
            print("[aiter] start build [module_attention] under /build", flush=True)
            while not Path("gate-open").exists():
                await asyncio.sleep(0.02)
            print("[aiter] finish build [module_attention], cost 45s", flush=True)
        if fault == "crashes":
            print("Memory access fault by GPU node-2", flush=True)
            os._exit(134)
        count = {"short": count - 1, "empty": 0}.get(fault, count)
    is_greedy = body.get("temperature") == 0
    # The second request counts a prompt's tokens, and the twelfth is in the first measured load.
    if fault.startswith("splits") and (
        is_greedy or asked in (2, 12) or (is_load and fault == "splits-all")
    ):
        error = b'data: {"error": {"message": "Failed to parse input at pos 0: \xe2"}}\n\n'
        writer.write(event(" half") + error)
        return
    if is_greedy:
        is_hit = fault == "lies-often" and zlib.crc32(body["prompt"].encode()) % 10 < 7
        word = " wrong" if fault == "lies" or is_hit else " right"
        writer.write(
            event(word * count) + event(None, {"prompt_tokens": 1, "completion_tokens": count})
        )
        return
    packed = 2 if fault == "packs" and is_load else 1
    for _ in range(count // packed):
        await asyncio.sleep(options.token_ms * packed / (8000 if has_a_table else 1000))
        if fault == "gpu":
            (square @ square).sum().item()
        data = event("" if fault == "blank" and is_load else " é" * packed)
        if fault == "packs":
            writer.write(data[:9])
            await asyncio.sleep(0)
        writer.write(data[9:] if fault == "packs" else data)
    usage = {"prompt_tokens": 2 * len(body["prompt"].split()) + 1, "completion_tokens": count}
    if fault == "breaks" and is_load:
        writer.write(b'data: {"error": {"message": "engine dead"}}\n\n')
    elif fault == "packs":
        writer.write(event("", usage, "length"))
    elif fault != "uncounted":
        writer.write(event(None, usage) + b"data: [DONE]\n\n")


async def handle(reader, writer):
    head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
    if head.startswith(("post /start_profile", "post /stop_profile")):
        await reader.readexactly(int(head.partition("content-length:")[2].split()[0]))
        if "stop" in head[:12] and Path("trace.json").exists():
            folder = Path(options.profiler_config["torch_profiler_dir"])
            (folder / "rank0.pt.trace.json").write_bytes(Path("trace.json").read_bytes())
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n")
    elif head.startswith("post"):
        length = int(head.partition("content-length:")[2].split()[0])
        await complete(json.loads(await reader.readexactly(length)), writer)
    else:
        version = Path("version").read_text() if Path("version").exists() else "1"
        context = options.context and options.context // options.max_num_seqs
        found = {"version": version, "data": [{"max_model_len": context}]}
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(found).encode())
    await writer.drain()
    writer.close()


async def serve():
    server = await asyncio.start_server(handle, options.host, options.port, backlog=1024)
    await server.serve_forever()


note("launches", {"argv": sys.argv[1:], "env": dict(os.environ), "pid": os.getpid()})
print("starting [/opt/rocm] with", {n: v for n, v in os.environ.items() if "HF_" in n}, flush=True)
if fault == "old" and "capture_torch_profiler" in (options.profiler_config or {}):
    sys.exit("ValueError: unexpected keyword argument capture_torch_profiler")
if os.environ.get("AITER_LOG_TUNED_CONFIG"):
    shape = "[aiter] shape is M:32, N:320, K:256 dtype='torch.bfloat16' otype='torch.bfloat16'"
    hit = f"found padded_M: 32, N:320, K:256 is tuned on cu_num = 256 in {table}, libtype is asm"
    miss = "not found tuned config in bf16_tuned_gemm.csv, will use default config!"
    print(
        f"{shape} bias=True, scaleAB=False, bpreshuffle=False",
        hit if has_a_table else f", {miss}",
        flush=True,
    )
if fault == "tells":
    print("non-default args:", sys.argv[1:], {n: v for n, v in os.environ.items() if "URL" in n})
    sys.exit(f"RuntimeError: cannot reach {options.idle}")
if options.max_num_seqs > options.fits:
    print("(Worker pid=7) ERROR 12-25 10:00:00 [w.py:1] torch.OutOfMemoryError: HIP out of memory")
    sys.exit("unrelated\n" * 60 + "RuntimeError: Engine core initialization failed")
if fault == "gpu":
    import torch

    held = torch.ones(4 << 30, dtype=torch.uint8, device="cuda")
    square = torch.ones(4096, 4096, dtype=torch.float16, device="cuda")


def has_company():
    others = [json.loads(line)["pid"] for line in Path("launches").read_text().splitlines()]
    return sum(Path(f"/proc/{pid}").exists() for pid in others) > 1


# These two wait for each other, so that they meet however the machine schedules them.
while fault == "lingers" and not Path("met").exists():
    time.sleep(0.05)
while fault == "jealous" and not Path("met").exists() and not has_company():
    time.sleep(0.05)
if fault == "jealous" and has_company():
    Path("met").touch()
    sys.exit("OSError: [Errno 98] Address already in use")
if fault == "hangs":
    time.sleep(600)
if fault == "stubborn":
    # A worker that leaves the group and loses its parent, as a daemon does.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    subprocess.run(["sh", "-c", "trap '' TERM; sleep 600 &"], start_new_session=True)
asyncio.run(serve())
