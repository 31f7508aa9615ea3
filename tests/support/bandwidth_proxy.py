"""A TCP proxy on loopback that limits the bandwidth from a server, for tests and the fault drill."""

import asyncio
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

SEGMENT_SECONDS = 0.002  # The transmission time of one segment. Connections interleave at this granularity.


class BandwidthLimiter:
    """One bandwidth limit that all connections share."""

    def __init__(self, megabits_per_second):
        self._bytes_per_second = megabits_per_second * 1e6 / 8
        self.segment_bytes = int(self._bytes_per_second * SEGMENT_SECONDS)
        self._idle_time = 0.0

    async def wait_for_transmission(self, byte_count):
        now = time.monotonic()
        # The credit of one segment compensates for timers that fire late.
        self._idle_time = max(self._idle_time, now - SEGMENT_SECONDS) + byte_count / self._bytes_per_second
        if self._idle_time > now:
            await asyncio.sleep(self._idle_time - now)


async def forward_stream(reader, writer, limiter=None):
    with suppress(OSError):
        while segment := await reader.read(limiter.segment_bytes if limiter else 1 << 16):
            if limiter:
                await limiter.wait_for_transmission(len(segment))
            writer.write(segment)
            await writer.drain()
    writer.close()


async def serve_proxy(listener, server_port, limiter):
    async def handle_connection(client_reader, client_writer):
        client_writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            server_reader, server_writer = await asyncio.open_connection("127.0.0.1", server_port)
        except OSError:
            client_writer.close()
            return
        await asyncio.gather(
            forward_stream(client_reader, server_writer), forward_stream(server_reader, client_writer, limiter)
        )

    await (await asyncio.start_server(handle_connection, sock=listener)).serve_forever()


@contextmanager
def run_proxy(server_port, megabits_per_second):
    """Run a proxy for the Redis on `server_port` in its own process, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = map(str, (listener.fileno(), server_port, megabits_per_second))
        with subprocess.Popen([sys.executable, __file__, *arguments], pass_fds=[listener.fileno()]) as process:
            try:
                yield f"redis://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                process.kill()


if __name__ == "__main__":
    listener = socket.socket(fileno=int(sys.argv[1]))
    asyncio.run(serve_proxy(listener, int(sys.argv[2]), BandwidthLimiter(float(sys.argv[3]))))
