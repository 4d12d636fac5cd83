"""A front end's arena, with both of its ends in one process."""

import asyncio
import contextlib
import os
import socket

import numpy as np

from fuseline_server.transports.front_ends.arena import ARENA_BYTES, Arena, ArenaWriter
from fuseline_server.transports.front_ends.pipe import Pipe

HALF = ARENA_BYTES // 2


@contextlib.contextmanager
def pipes():
    near, far = socket.socketpair()
    with contextlib.closing(Pipe(near)) as front_end, contextlib.closing(Pipe(far)) as engine:
        yield front_end, engine


def arena_and_writer():
    arena = Arena()
    writer = ArenaWriter(arena.descriptor)
    os.close(arena.descriptor)
    return arena, writer


async def receive(arena, pipe):
    _, span = await pipe.receive()
    return arena.message(span, pipe.take_token())


async def send_once_there_is_room(writer, pipe, data):
    async with asyncio.timeout(30):
        while not await writer.send(pipe, data):
            await asyncio.sleep(0.01)


def test_any_view_keeps_a_message_and_the_last_one_frees_it():
    async def check():
        arena, writer = arena_and_writer()
        with pipes() as first, pipes() as second, pipes() as third:
            assert await writer.send(first[0], b"\1" * HALF)
            assert await writer.send(second[0], b"\2" * HALF)
            ones = np.ndarray(8, np.uint8, (await receive(arena, first[1]))[5:]).ravel().view(np.int8)
            twos = await receive(arena, second[1])
            await asyncio.sleep(0.05)
            assert not await writer.send(third[0], b"\3" * HALF)
            assert (ones == 1).all()
            del ones
            await send_once_there_is_room(writer, third[0], b"\3" * HALF)
            assert await receive(arena, third[1]) == b"\3" * HALF
            assert twos == b"\2" * HALF

    asyncio.run(check())


def test_a_stream_that_is_not_read_leaves_room_for_others():
    async def check():
        _, writer = arena_and_writer()
        with pipes() as (stalled, _), pipes() as (other, _):
            assert [await writer.send(stalled, bytes(8 << 20)) for _ in range(3)] == [True, True, False]
            assert await writer.send(other, bytes(HALF))

    asyncio.run(check())


def test_messages_that_are_unread_untaken_or_cancelled_free_their_room():
    async def check():
        arena, writer = arena_and_writer()
        with pipes() as (front_end, engine):
            for _ in range(2):
                assert await writer.send(front_end, bytes(1 << 20))
            await engine.receive()
            sending = asyncio.create_task(writer.send(front_end, bytes(HALF)))
            await asyncio.sleep(0)
            assert sending.cancel()
        with pipes() as (front_end, engine):
            await send_once_there_is_room(writer, front_end, b"\1" * ARENA_BYTES)
            assert await receive(arena, engine) == b"\1" * ARENA_BYTES

    asyncio.run(check())
