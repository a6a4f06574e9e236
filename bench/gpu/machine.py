"""The binary under test, and how to run it here."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from serving import ROOT, Server, serving

from .jobs import Failed
from .sizes import Sizes

# The first names that the binary looks for, so that the shim hides any real libraries.
SHIM_NAMES = ["libcuda.so", "libnvrtc.so", "libcublasLt.so"]


def wheel_libraries() -> list[Path]:
    """The folders in which NVIDIA's wheels have put NVRTC and cuBLASLt, in this Python environment."""
    patterns = ["nvidia/*/lib/libnvrtc.so*", "nvidia/*/lib/libcublasLt.so*"]
    return sorted({file.parent for entry in sys.path for pattern in patterns for file in Path(entry).glob(pattern)})


def build_shim(folder: Path) -> Path:
    source = ROOT / "kernels/tests/shim"
    folder.mkdir()
    flags = ["-std=c++17", "-O2", "-march=native", "-shared", "-fPIC", "-Wl,-z,nodelete", f'-DSHIM_FOLDER="{source}"']
    subprocess.run(["c++", *flags, source / "libraries.cpp", "-o", folder / "shim.so"], check=True)
    for name in SHIM_NAMES:
        (folder / name).symlink_to("shim.so")
    return folder


@dataclass(frozen=True)
class Machine:
    binary: Path
    device: str
    on_shim: bool
    libraries: list[Path]
    sizes: Sizes
    models: Path
    caches: Path
    logs: Path

    @property
    def has_real_gpu(self) -> bool:
        return self.device != "cpu" and not self.on_shim

    def command(self, *arguments: str, under: Sequence[str] = ()) -> list[str]:
        """Only the binary gets the library path: torch must not find the shim."""
        folders = [*map(str, self.libraries), os.environ.get("LD_LIBRARY_PATH", "")]
        variables = ["LD_LIBRARY_PATH=" + ":".join(folder for folder in folders if folder)]
        if self.on_shim:
            # The cache's key covers the kernels' source, but not the shim's.
            variables.append(f"XDG_CACHE_HOME={self.caches}")
        return ["env", *variables, *under, str(self.binary), *arguments]

    def log_of(self, check: str) -> Path:
        return self.logs / f"{check}.log"

    def run(self, check: str, command: Sequence[str]) -> tuple[int, str]:
        """The exit status, and all output. That goes straight to the log, so that a kill loses none of it."""
        with self.log_of(check).open("a") as log:
            print("$", shlex.join(command), file=log, flush=True)
            start = log.tell()
            status = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=False).returncode
        return status, self.log_of(check).read_bytes()[start:].decode(errors="replace")

    @contextmanager
    def serve(self, check: str, model: Path, kv_tokens: int, *flags: str, device: str = "") -> Iterator[Server]:
        """The KV pool's size is always given, since by default the first server would take the whole GPU."""
        arguments = ["serve", str(model), "--name", "bench", "--listen", "127.0.0.1:{port}"]
        arguments += ["--device", device or self.device, "--kv-cache-tokens", str(kv_tokens), *flags]
        command = self.command(*arguments)
        with self.log_of(check).open("a") as log:
            print("$", shlex.join(command), file=log, flush=True)
            try:
                with serving(command, ready=lambda server: server.get("/health/ready"), output=log) as server:
                    yield server
            except SystemExit:
                last_line = self.log_of(check).read_text(errors="replace").splitlines()[-1]
                raise Failed(f"the server did not start: {last_line}") from None

    def warnings(self, check: str) -> list[str]:
        """What the check's servers have warned of, apart from the small KV pool that they were given."""
        lines = self.log_of(check).read_text(errors="replace").splitlines()
        return [line for line in lines if (" WARN " in line or " ERROR " in line) and "kv_cache_tokens" not in line]
