import os

import pytest
from support import BRIDGE_CACHE

_JOB_VARIABLES = (
    "MAREY_",
    "KINETO_",
    "NVTX_",
    "SLURM_",
    "TORCHELASTIC_",
    "PET_",
    "PMI_",
    "OMPI_",
    "RANK",
    "WORLD_SIZE",
)


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Each test runs in its own folder, outside any job, with one shared torch bridge."""
    for name in [name for name in os.environ if name.startswith(_JOB_VARIABLES)]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MAREY_CACHE_DIR", str(BRIDGE_CACHE))
    monkeypatch.setenv("MAREY_RUNTIME_DIR", str(tmp_path_factory.mktemp("runtime")))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.chdir(tmp_path)
