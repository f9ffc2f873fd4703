"""`deep-ep doctor`: what is installed, what the machine has, and which features work."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Iterator
from typing import Any

from deep_ep._backends.native.remedies import UNKNOWN_RELEASE
from deep_ep.tools.commands import peer_probe
from deep_ep.tools.diagnosis import diagnose

_TITLES = {
    "installation": "sole owner of deep_ep/",
    "variables": "DEEP_EP_* variables",
    "collective": "collective backend",
    "cuda": "cuda backend",
    "tma": "sm90 copy engine",
    "peer_access": "peer access",
    "nvshmem": "nvshmem backend",
    "multi_node": "several hosts",
    "ibgda": "GPU-driven NIC (IBGDA)",
}
_FASTER_DOORBELL = "The driver option NVreg_RegistryDwords=PeerMappingOverride=1 lets the GPU do it"
_DOORBELLS = {
    "gpu": "the GPU tells the NIC of new work itself, which is fastest",
    "gdrcopy": f"a CPU thread tells the NIC of new work, through GDRCopy. {_FASTER_DOORBELL}",
    "host": f"a CPU thread tells the NIC of new work, through host memory, which is slowest. {_FASTER_DOORBELL}",
}


def _facts(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "deep-ep", f"{report['version']}, {report['variant']} variant, on Python {report['python']}"
    for name, module in report["modules"].items():
        targets = ", ".join(each + "+PTX" * (each in module["ptx"]) for each in module["architectures"])
        nvshmem = f" and NVSHMEM {module['nvshmem']}" if module["nvshmem"] else ""
        yield name, f"{targets}, built with CUDA {module['cuda']}{nvshmem}"
        yield "", f"picked {report['picked'][name]['file']}:"
        yield "", report["picked"][name]["reason"]

    torch, driver, nvshmem = report["torch"], report["driver"], report["nvshmem"]
    yield "torch", f"{torch['version']}, " + (f"CUDA {torch['cuda']}" if torch["cuda"] else "without CUDA")
    yield "driver", f"{driver['version'] or 'present'}, for CUDA up to {driver['cuda']}" if driver else "none"
    yield "NVSHMEM", f"library {nvshmem['library'] or 'not found'}, nvshmem4py {nvshmem['nvshmem4py'] or 'not found'}"
    for index, gpu in enumerate(report["gpus"]):
        peers = f", maps GPUs {', '.join(map(str, gpu['peers']))}" if gpu["peers"] else ""
        yield f"GPU {index}", f"{gpu['name']}, {gpu['architecture']}, {gpu['memory_bytes'] / 2**30:.0f} GiB{peers}"
    if not report["gpus"]:
        yield "GPUs", "none"
    nics = (f"{nic['name']} ({nic['driver']}, {'up' if nic['active'] else 'down'})" for nic in report["nics"])
    yield "NICs", ", ".join(nics) or "none"
    if report["features"]["ibgda"]["available"]:
        yield "IBGDA", _DOORBELLS[report["ibgda_doorbell"]]


def _features(report: dict[str, Any]) -> Iterator[str]:
    explained: dict[str, str] = {}
    for name, feature in report["features"].items():
        title, reason = _TITLES[name], feature["reason"]
        if feature["available"]:
            yield f"yes  {title}"
        elif reason in explained:
            yield f"no   {title}: as for {explained[reason]}"
        else:
            explained[reason] = title
            yield f"no   {title}: {reason}\n     fix: {feature['fix']}"
    for warning in report["warnings"]:
        yield f"\nwarning: {warning}"


def run(options: argparse.Namespace) -> int:
    report = diagnose(peer_probe.probe)
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        features = "\n".join(_features(report))
        print(*(f"{label:9}{text}" for label, text in _facts(report)), "", features, sep="\n")
        if re.search(rf" {UNKNOWN_RELEASE}[ /]", features):
            print(f"\nIn these commands, replace {UNKNOWN_RELEASE} by the folder or address of the release's files.")
    return 0


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="say which features work here, and how to get the others",
        description="Describes the installation and the machine, and says for each feature whether it is available.",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, for programs")
    parser.set_defaults(command=run)
