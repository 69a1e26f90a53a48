"""A FrameSocket on a real connection, with the budget and the clock in the test's hands."""

import asyncio
import random
import socket
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import pytest
import uvloop
from websockets.client import ClientProtocol
from websockets.frames import Close, Frame, Opcode
from websockets.protocol import State
from websockets.uri import parse_uri

from tdserve.api.websocket import OWN_BYTES, FrameSocket
from tdserve.sessions.budget import Budget, Stage

MIB = 2**20
LIMITS = SimpleNamespace(max_message=4 * MIB, max_json_message=MIB, message_limit=lambda binary: MIB << 2 * binary)


def frame(data, opcode=Opcode.BINARY, fin=True):
    return Frame(opcode, data, fin).serialize(mask=True)


class Accepted:
    """What a FrameSocket takes over from the handshake."""

    def __init__(self, transport, loop):
        self.transport, self.loop, self.connections = transport, loop, {self}


class Peer:
    def __init__(self, connection):
        self._connection, self._loop = connection, asyncio.get_running_loop()
        self._parser = ClientProtocol(parse_uri("ws://test"), state=State.OPEN, max_size=None)

    def send(self, data):
        return asyncio.ensure_future(self._loop.sock_sendall(self._connection, data))

    def close(self):
        self._connection.close()

    async def read_to_end(self):
        while data := await self._loop.sock_recv(self._connection, MIB):
            self._parser.receive_data(data)
        self._connection.close()
        return self._parser.events_received()


async def echo(server):
    while server.is_open:
        await server.arrival()
        if server.is_ready:
            server.reply([server.messages[0][0]], server.messages[0][1])
    await server.close()


@asynccontextmanager
async def connected(budget, session="s"):
    loop, (ours, theirs) = asyncio.get_running_loop(), socket.socketpair()
    theirs.setblocking(False)
    transport, _ = await loop.connect_accepted_socket(asyncio.Protocol, ours)
    server = FrameSocket(Accepted(transport, loop), LIMITS, budget, session)
    task = asyncio.create_task(echo(server))
    async with asyncio.timeout(30):
        with theirs:
            yield server, Peer(theirs)
        await task


async def settle():
    for _ in range(200):
        await asyncio.sleep(0)


def close_code(frames):
    assert frames[-1].opcode is Opcode.CLOSE
    return Close.parse(frames[-1].data).code


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_sizes_fragments_and_pings_comes_through(run, seed):
    chance, budget = random.Random(seed), Budget(8 * MIB << 2 * (seed % 2))  # the larger lets it read ahead
    sizes = [0, 1, 125, 126, 3000, 65535, 65536, OWN_BYTES - 20, 300_000, MIB - 8, MIB + 1]
    messages, sent = [chance.randbytes(size) for size in chance.choices(sizes, k=25)], b""
    for message in messages:
        cuts = [0, *sorted(chance.choices(range(len(message) + 1), k=chance.choice([0, 0, 1, 3]))), len(message)]
        for n in range(len(cuts) - 1):
            sent += frame(message[cuts[n] : cuts[n + 1]], Opcode.CONT if n else Opcode.BINARY, n == len(cuts) - 2)
            sent += frame(b"ping", Opcode.PING) * (chance.random() < 0.3)
    sent += frame(Close(4001, "done").serialize(), Opcode.CLOSE) + frame(b"too late")

    async def check():
        async with connected(budget) as (server, peer):
            reading, start = asyncio.create_task(peer.read_to_end()), 0
            while start < len(sent) and not reading.done():
                stop = start + chance.choice([1, 3, 7, 5000, 200_000])
                await peer.send(sent[start:stop])
                start = stop
                if chance.random() < 0.2:
                    server.check_stall(30)
            frames = await reading
        assert [one.data for one in frames if one.opcode is Opcode.BINARY] == messages
        assert {bytes(one.data) for one in frames if one.opcode is Opcode.PONG} == {b"ping"}
        assert (close_code(frames), budget.used) == (4001, 0)

    run(check())


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        (frame(b"a", Opcode.CONT), 1002),
        (frame(b"a", fin=False) + frame(b"b"), 1002),
        (b"\xc2" + frame(b"compressed")[1:], 1002),
        (Frame(Opcode.BINARY, b"unmasked").serialize(mask=False), 1002),
        (b"\x83\x80\0\0\0\0", 1002),
        (b"\x82\xff" + (2**62).to_bytes(8), 1009),
        (frame(bytes(MIB + 1), Opcode.TEXT)[:20], 1009),
        (frame(bytes(MIB), Opcode.TEXT, False) + frame(b"a", Opcode.CONT), 1009),
    ],
    ids=range(8),
)
def test_a_broken_or_oversized_frame_closes_the_socket(fault, code):
    async def check():
        budget = Budget(8 * MIB)
        async with connected(budget) as (_, peer):
            await peer.send(frame(b"good"))
            await settle()
            await peer.send(fault)
            frames = await peer.read_to_end()
        assert (frames[0].data, len(frames), close_code(frames), budget.used) == (b"good", 2, code, 0)

    uvloop.run(check())


def test_a_large_message_waits_for_memory_until_the_stalled_holder_is_dropped():
    async def check():
        budget, large = Budget(4 * MIB), frame(bytes(3 * MIB))
        async with connected(budget) as (first, stalling), connected(budget) as (second, waiting):
            await stalling.send(large[:-1])
            sending = waiting.send(large + frame(b"", Opcode.CLOSE))
            await settle()
            assert budget.waiting == 1 and 3 * MIB < budget.used <= 4 * MIB and not sending.done()
            async with connected(budget) as (idle, light):
                for _ in range(4):
                    for server in (second, idle, first):
                        server.check_stall(3)
                await light.send(frame(b"light") + frame(b"", Opcode.CLOSE))
                assert (await light.read_to_end())[0].data == b"light"
            assert close_code(await stalling.read_to_end()) == 1008
            assert len((await waiting.read_to_end())[0].data) == 3 * MIB
        assert budget.used == 0

    uvloop.run(check())


def test_large_messages_that_queue_for_one_session_leave_room_for_another():
    async def check():
        budget, large = Budget(8 * MIB), frame(bytes(3 * MIB))
        async with AsyncExitStack() as stack:
            queued = [(await stack.enter_async_context(connected(budget, "busy")))[1] for _ in range(4)]
            for peer in queued:
                await peer.send(large[:1000])
            await settle()
            async with connected(budget, "other") as (_, peer):
                peer.send(large + frame(b"", Opcode.CLOSE))
                assert len((await peer.read_to_end())[0].data) == 3 * MIB
            assert budget.waiting == 3
            for peer in queued:
                peer.close()
        assert budget.used == budget.waiting == 0

    uvloop.run(check())


def test_unread_replies_are_counted_and_their_peer_is_dropped():
    async def check():
        budget = Budget(8 * MIB)
        async with connected(budget) as (server, peer):
            await peer.send(frame(bytes(3 * MIB)))
            await settle()
            assert 2 * MIB < budget.used <= 3 * MIB
            for _ in range(5):
                server.check_stall(3)
            await settle()
            assert not server.is_open and budget.used == 0

    uvloop.run(check())


def test_a_peer_that_vanishes_gives_its_memory_back():
    async def check():
        budget = Budget(8 * MIB)
        async with connected(budget) as (_, peer):
            await peer.send(frame(bytes(2 * MIB))[:MIB])
            await settle()
            assert budget.used > 2 * MIB
        assert budget.used == 0 and budget.claim(Stage.MESSAGE, "s", 8 * MIB).granted.done()

    uvloop.run(check())
