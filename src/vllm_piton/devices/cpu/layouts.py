"""What `piton doctor` advises for a host's cores and NUMA nodes. See docs/guides/tuning.md."""

from collections import Counter

from vllm_piton.devices.cpu.numa import fits_one_node
from vllm_piton.devices.host import Host
from vllm_piton.kv_cache.budget import format_bytes


def advise_layout(host: Host) -> list[str]:
    """Return the ways to lay a server out on the cores that this process may use, best first."""
    cores_by_node, threads = Counter(core.node for core in host.physical_cores()), host.threads()
    count = len(cores_by_node)
    if count == 1:
        return [f"One rank with no flag: {threads} thread{'s' * (threads > 1)} on one NUMA node."]
    if fits_one_node(host.physical_cores(), threads):
        return [f"One rank with no flag: {threads} threads, which a cpuset would keep on one node."]
    advice = [
        f"One rank with no flag: {threads} threads on {count} NUMA nodes, each reading its own "
        "node's share of the weights."
    ]
    sizes = [host.node_bytes(node) for node in cores_by_node]
    if 0 in sizes:
        return [*advice, "A node has cores but no memory, so its threads read another's."]
    if threads < host.cores():
        return [*advice, "A CPU quota lets threads move between cores. A cpuset would not."]
    if len(set(cores_by_node.values())) > 1:
        cpus = (
            ",".join(str(core.cpus[0]) for core in host.physical_cores() if core.node == node)
            for node in cores_by_node
        )
        lists = "|".join(cpus)
        advice.append(f'The nodes differ in cores. For a rank on each, set cpu_bind to "{lists}".')
    room = f" {format_bytes(min(filter(None, sizes)))}" if any(sizes) else " memory"
    return [
        *advice,
        f"--data-parallel-size {count} for many requests at once, if the model fits in a "
        f"node's{room}: a replica on each node.",
        f"--tensor-parallel-size {count} for long contexts, if that divides the model's heads: "
        "each node then reads its own KV cache too.",
    ]
