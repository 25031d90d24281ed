"""Undoes the binding that OMP_PROC_BIND, OMP_PLACES or GOMP_CPU_AFFINITY gives the main thread.

When torch loads OpenMP's runtime, that binds the thread to its first place, usually one CPU. Every
later thread and process inherits the mask, though Piton's kernels have threads of their own.
"""

import ctypes
import os

_BINDING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"


def binds_threads() -> bool:
    """Return whether torch's OpenMP binds its threads to places, whatever the rank's cores are."""
    import torch

    runtime = ctypes.CDLL(torch._C.__file__)
    return torch.backends.openmp.is_available() and bool(runtime.omp_get_proc_bind())


def restore_affinity() -> None:
    """Let this thread run on all of OpenMP's places. Call it before a rank takes its own cores."""
    is_off = os.environ.get("OMP_PROC_BIND", "").strip().lower() == "false"
    if is_off or not any(map(os.environ.get, _BINDING_VARIABLES)):
        return
    import torch

    # A library's handle finds the symbols of all that it links. torch may be built without OpenMP.
    runtime, cpus = ctypes.CDLL(torch._C.__file__), set[int]()
    for place in range(runtime.omp_get_num_places() if torch.backends.openmp.is_available() else 0):
        ids = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, ids)
        cpus.update(ids)
    if cpus:
        os.sched_setaffinity(0, cpus)
    # Other libraries bring runtimes of their own, each of which would bind the thread again.
    os.environ["OMP_PROC_BIND"] = "false"
