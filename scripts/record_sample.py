"""Records the sample of the current format for tests/compatibility. Run it once for each format.

It needs torch, and the vendors' headers that `make test` fetches, since its GPU is simulated.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import marey
from marey.storage.layout import FORMAT_VERSION

TESTS = Path(__file__).parents[1] / "tests"

_PROGRAM = """
    import asyncio, gc, multiprocessing
    from concurrent.futures import ThreadPoolExecutor
    import torch
    from marey.capture import metadata
    from marey.capture.process_file import ProcessFile

    # The sample is published, so it says nothing of the machine that made it.
    os.uname = lambda: os.uname_result(("Linux", "node1", "6.0", "", "x86_64"))
    sys.orig_argv[:] = ["python", "train.py"]
    metadata._cpu_model = lambda: "a CPU"
    add = ProcessFile.add_metadata
    ProcessFile.add_metadata = lambda file, key, value: add(
        file, key, os.path.basename(value) if key.endswith("_path") else value
    )

    async def request(number):
        with marey.span("request", number=number):
            await asyncio.sleep(0.001)

    async def serve():
        with marey.span("serve"):
            await asyncio.gather(request(1), request(2))

    def load():
        with marey.span("load", files=["a", "b"], options={"shuffle": True}, note=None):
            time.sleep(0.05)

    gc.disable()
    model = torch.nn.Linear(4, 2)
    with capture(python="sample", shapes=True, memory=True, max_size="1MB") as recording:
        recording.add_metadata("lr", 0.001)
        worker = multiprocessing.get_context("fork").Process(target=load)
        worker.start()
        worker.join()
        asyncio.run(serve())
        with ThreadPoolExecutor(1, thread_name_prefix="saver") as pool:
            pool.submit(marey.span("save").start().end).result()
        for step in range(2):
            with marey.span("train", rate=0.5):
                model(torch.ones(3, 4)).sum().backward()
                gpu.launch("_Z3addPfi", duration_ns=1_000_000)
                gpu.copy(4096)
                gpu.fill(64)
                gpu.synchronize()
            marey.counter("queue", step)
            marey.step()
        gc.collect()
        marey.mark("d\\u00e9j\\u00e0 vu")
        never_ended = marey.span("never ended").start()
"""


def main() -> None:
    sys.path.append(str(TESTS))
    from support.cuda import run_on_gpu

    sample = TESTS / "compatibility" / f"format-{FORMAT_VERSION}"
    if sample.with_suffix(".marey").exists():
        sys.exit(f"{sample}.marey exists. It stands for users' old files, so it is never replaced.")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        run_on_gpu(_PROGRAM, MAREY_CACHE_DIR=TESTS.parent / "build" / "test-cache")
        written = b"".join(path.read_bytes() for path in Path("out.marey").iterdir())
        for private in (str(TESTS.parent), folder, sys.prefix, sys.base_prefix):
            if os.fsencode(private) in written:
                sys.exit(f"The recording holds the path {private}. Have the program hide it.")
        marey.load("out.marey").export(sample.with_suffix(".parquet"))
        shutil.copytree("out.marey", sample.with_suffix(".marey"))


if __name__ == "__main__":
    main()
