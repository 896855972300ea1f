"""Serves many overlapping requests with aiohttp, to clients in the same event loop."""

import asyncio

import aiohttp
from aiohttp import web

import marey


@marey.span("request")
async def double(request: web.Request) -> web.Response:
    with marey.span("query"):
        await asyncio.sleep(0.002)
    return web.json_response(2 * int(request.match_info["number"]))


async def client(url: str) -> int:
    total = 0
    async with aiohttp.ClientSession(url) as connection:
        for number in range(100):
            async with connection.get(f"/{number}") as response:
                total += await response.json()
    return total


async def main() -> None:
    application = web.Application()
    application.router.add_get("/{number}", double)
    runner = web.AppRunner(application)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    print(sum(await asyncio.gather(*(client(url) for _ in range(50)))))
    await runner.cleanup()


asyncio.run(main())
