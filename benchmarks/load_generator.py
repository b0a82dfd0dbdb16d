"""Whether the load generator keeps up: 512 streams from a source that paces tokens exactly.

The source is no inference server. Its tokens are due at known times, so any excess is the client's.
"""

import asyncio
import json
import multiprocessing
import time

from rocmtune.core.hardware import host
from rocmtune.core.serving.command import LOOPBACK
from rocmtune.core.serving.load import load_generator
from rocmtune.core.serving.load.jobs import Endpoint, LoadJob
from rocmtune.core.serving.process import free_ports
from rocmtune.core.session.server_run import ServerRun
from rocmtune.core.session.traffic import Traffic

STREAMS, TOKENS, TTFT_S = 512, 256, 0.2
TPOTS_MS = (50, 20, 10, 5)


def event(**fields: object) -> bytes:
    envelope = {"id": "cmpl-" + "0" * 32, "object": "text_completion", "model": "org/model"}
    data = f"data: {json.dumps(envelope | fields)}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(data), data)


TOKEN = event(choices=[{"index": 0, "text": " word", "logprobs": None, "finish_reason": None}])


async def stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    if head.startswith(b"get "):  # The generator asks for /metrics.
        writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
        writer.close()
        return
    body = json.loads(await reader.readexactly(int(head.split(b"content-length:")[1].split()[0])))
    first_at = time.monotonic() + TTFT_S
    writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
    for index in range(body["max_tokens"]):
        await asyncio.sleep(first_at + index * body["tpot_ms"] / 1000 - time.monotonic())
        writer.write(TOKEN)
    usage = {"prompt_tokens": 1024, "completion_tokens": body["max_tokens"]}
    writer.write(event(choices=[], usage=usage) + b"0\r\n\r\n")
    writer.close()


def serve(port: int) -> None:
    async def listen() -> None:
        server = await asyncio.start_server(stream, LOOPBACK, port, reuse_port=True, backlog=1024)
        await server.serve_forever()

    asyncio.run(listen())


def main() -> None:
    [port], cores = free_ports(1), host.usable_cpu_count()
    for _ in range(max(1, cores // 2)):
        multiprocessing.Process(target=serve, args=(port,), daemon=True).start()
    time.sleep(2)
    traffic = Traffic(
        input_tokens=1024, output_tokens=TOKENS, loads=(STREAMS,), requests_per_stream=2
    )
    run = ServerRun(framework="command", model="", command=(), traffic=traffic)
    print(f"{cores} cores, {STREAMS} streams; TTFT is {TTFT_S * 1000:g} ms at the source")
    for tpot_ms in TPOTS_MS:
        endpoint = Endpoint(f"http://{LOOPBACK}:{port}", "", {"tpot_ms": tpot_ms})
        report = load_generator.measure(LoadJob(endpoint, run, STREAMS))
        found = report.metrics
        print(
            report.rejection_reason
            or f"TPOT {tpot_ms} ms: measured {found['tpot_mean_ms']:.2f} ms, TTFT "
            f"{found['ttft_mean_ms']:.0f} ms, {found['output_tok_s']:,.0f} tok/s, busiest process "
            f"{found['client_cpu_share']:.0%}, lag {found['client_lag_ms']:.1f} ms, "
            f"{'warned' if report.warning else 'no warning'}"
        )


if __name__ == "__main__":
    main()
