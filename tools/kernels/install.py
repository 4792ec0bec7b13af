"""Fetching the compilers and emulators that stand in for GPUs. It needs Debian 12 on x86-64."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import platformdirs

_HOME = platformdirs.user_cache_path("bonsai", appauthor=False) / "kernel-tools"
_MIRROR = os.environ.get("DEBIAN_MIRROR", "http://deb.debian.org/debian")
LIBCLC = Path("/usr/lib/clc/nvptx64--nvidiacl.bc")


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def _once(name: str, fill: Callable[[Path], None]) -> Path:
    folder = _HOME / name
    if not (folder / "done").exists():
        print(f"installing {name} in {folder}", flush=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        fill(folder)
        (folder / "done").touch()
    return folder


def _from_pypi(name: str, *packages: str) -> Path:
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--ignore-installed", "--no-warn-script-location"
    return _once(name, lambda folder: _run(*pip, "--prefix", folder, *packages))


def _from_debian(wanted: str | Path, *packages: str) -> None:
    if not (wanted.exists() if isinstance(wanted, Path) else shutil.which(wanted)):
        apt = ["apt-get", "-qq"] if os.geteuid() == 0 else ["sudo", "apt-get", "-qq"]
        subprocess.run([*apt, "update"], check=False)  # some other source may be out of reach
        _run(*apt, "install", "-y", "--no-install-recommends", *packages)


def intel_cpu_runtime() -> Path:
    """Proprietary, so for these checks alone. It needs the second package, but does not say so."""
    return (
        _from_pypi("intel-cpu-runtime", "intel-opencl-rt==2026.*", "intel-cmplr-lib-rt==2026.*")
        / "lib/libintelocl.so"
    )


def ptxas() -> Path:
    return next(_from_pypi("ptxas", "nvidia-cuda-nvcc-cu12").rglob("bin/ptxas"))


def clang() -> str:
    _from_debian("clang-15", "clang-15")
    _from_debian(LIBCLC, "libclc-15")
    return "clang-15"


def oclgrind() -> str:
    _from_debian("oclgrind", "oclgrind")
    return "oclgrind"


def ocloc() -> list[str]:
    """Only Debian unstable's knows Battlemage. It is only unpacked, with its own C library."""

    def unpack(folder: Path) -> None:
        for part in ("lists/partial", "archives/partial", "none"):
            (folder / part).mkdir(parents=True)
        (folder / "status").touch()
        keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
        (folder / "sources.list").write_text(f"deb [signed-by={keyring}] {_MIRROR} sid main\n")
        places = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "none", "State::Lists": "lists"}
        places |= {"State::status": "status", "Cache": ""}
        apt = ["apt-get", "-qq", "-oAPT::Sandbox::User=root"]
        apt += (f"-oDir::{key}={folder / place}" for key, place in places.items())
        _run(*apt, "update")
        _run(*apt, "-y", "-d", "--no-install-recommends", "install", "intel-ocloc", "libigc2", "libigdfcl2")
        for package in folder.glob("archives/*.deb"):
            _run("dpkg", "-x", package, folder / "root")

    root = _once("ocloc", unpack) / "root/usr"
    libraries = root / "lib/x86_64-linux-gnu"
    program = next(root.glob("bin/ocloc*"))
    return [str(libraries / "ld-linux-x86-64.so.2"), "--library-path", str(libraries), str(program)]
