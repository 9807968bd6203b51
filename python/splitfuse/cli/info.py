"""`splitfuse info`: the machine, and what the library chose for it."""

import os
import platform
from importlib import metadata
from pathlib import Path

import splitfuse as sf
from splitfuse._cpu import cpu_name


def info() -> None:
    """Show the CPU, the chosen kernels, the threads and the NUMA nodes."""
    facts = {
        "splitfuse": sf.__version__,
        "CPU": f"{cpu_name()} ({platform.machine()})",
        "Kernels": f"{sf.isa()} (this CPU runs {', '.join(sf.supported_isas())})",
        "Threads": f"{sf.num_threads()} (logical CPUs: {os.cpu_count()})",
        "NUMA nodes": _numa_nodes(),
        "Hosts": _hosts(),
    }
    for name, value in facts.items():
        print(f"{name:<12}{value}")


def _numa_nodes() -> str:
    nodes = sorted(
        (int(node.name.removeprefix("node")), (node / "cpulist").read_text().strip())
        for node in Path("/sys/devices/system/node").glob("node[0-9]*")
    )
    if not nodes:
        return "not reported by the system"
    cpus = "; ".join(f"node {number}: CPUs {cpus or 'none'}" for number, cpus in nodes)
    return f"{len(nodes)} ({cpus})"


def _hosts() -> str:
    found = [
        f"{name} {distribution.version}"
        for name in ("torch", "transformers", "vllm")
        if (distribution := next(iter(metadata.distributions(name=name)), None))
    ]
    return ", ".join(found) or "none installed"
