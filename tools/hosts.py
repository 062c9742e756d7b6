"""Two "hosts" on one Linux machine: network namespaces joined by a veth pair. Needs root and iproute2."""

import functools
import json
import secrets
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Host:
    namespace: str
    address: str
    interface: str = "link0"
    _processes: list[subprocess.Popen] = field(default_factory=list)

    def start(self, command: Sequence[str], env: Mapping[str, str] | None = None, **options: Any) -> subprocess.Popen:
        """Starts `command` here, with `env` added to the environment. It is ended with the hosts, if not before."""
        variables = {"GLOO_SOCKET_IFNAME": self.interface, "NCCL_SOCKET_IFNAME": self.interface, **(env or {})}
        settings = [f"{name}={value}" for name, value in variables.items()]
        process = subprocess.Popen(["ip", "netns", "exec", self.namespace, "env", *settings, *command], **options)
        self._processes.append(process)
        return process

    def bytes_sent(self) -> int:
        """The kernel's count for this end of the link, headers included."""
        (link,) = json.loads(_run(f"ip -n {self.namespace} -json -statistics link show {self.interface}"))
        return link["stats64"]["tx"]["bytes"]

    def _stop(self) -> None:
        for process in self._processes:
            # Terminated first, a launcher such as torchrun takes its workers with it.
            process.terminate()
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


@contextmanager
def two_hosts(gbit_per_s: float | None = None) -> Iterator[tuple[Host, Host]]:
    """Hosts that reach each other and nothing else, at `gbit_per_s` each way if that is given."""
    name = f"colossal-{secrets.token_hex(4)}"
    first, second = hosts = Host(f"{name}-0", "10.77.0.1"), Host(f"{name}-1", "10.77.0.2")
    with ExitStack() as cleanup:
        for host in hosts:
            _run(f"ip netns add {host.namespace}")
            cleanup.callback(_run, f"ip netns delete {host.namespace}")
            cleanup.callback(host._stop)
        _run(
            f"ip link add {first.interface} netns {first.namespace} type veth "
            f"peer name {second.interface} netns {second.namespace}"
        )
        for host in hosts:
            _run(f"ip -n {host.namespace} address add {host.address}/24 dev {host.interface}")
            _run(f"ip -n {host.namespace} link set {host.interface} up")
            _run(f"ip -n {host.namespace} link set lo up")
            if gbit_per_s is not None:
                shape = f"tbf rate {round(gbit_per_s * 1e6)}kbit burst 256kb latency 100ms"
                _run(f"tc -n {host.namespace} qdisc add dev {host.interface} root {shape}")
        yield hosts


@functools.cache
def can_make_hosts() -> bool:
    try:
        with two_hosts():
            return True
    except (OSError, RuntimeError):
        return False


def _run(command: str) -> str:
    result = subprocess.run(command.split(), capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"`{command}` failed: {result.stderr.strip()} (network namespaces need root and iproute2)")
    return result.stdout
