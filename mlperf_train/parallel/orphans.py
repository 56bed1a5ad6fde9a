"""End a rank when its launcher dies. A launcher that gets SIGKILL cannot tell its ranks, so they poll it."""

import os
import re
import signal
import threading
import time
from contextlib import suppress

import psutil

from mlperf_train.errors import note
from mlperf_train.parallel.launch_variables import BY_HAND, KUBEFLOW, OURS, SRUN, Launcher, innermost_launcher

_POLL_SECONDS = 0.25
_SECONDS_TO_UNWIND = 4
_LAUNCHER_PROGRAMS = re.compile(r"python|torchrun|pt_elastic|mpi|orte|prte|hydra|pals|flux")


def end_with_launcher(reports: bool) -> None:
    """Start the watcher, if needed. Slurm and Kubernetes end their own tasks, and a job may outlive its shell."""
    launcher = innermost_launcher()
    if launcher and launcher not in (SRUN, KUBEFLOW, BY_HAND):
        threading.Thread(target=_watch, args=(launcher, reports), daemon=True).start()


def _watch(launcher: Launcher, reports: bool) -> None:
    with suppress(psutil.NoSuchProcess):
        processes = _processes_of(launcher)
        while all(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes):
            time.sleep(_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)  # This normal shutdown also closes the log.
    with suppress(OSError):  # The launcher may have held the other end of standard error.
        if reports:
            note("mlperf-train: the launcher has ended, so its ranks stop")
    time.sleep(_SECONDS_TO_UNWIND)  # A collective or an import can block the signal handler.
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(128 + signal.SIGTERM)


def _processes_of(launcher: Launcher) -> list[psutil.Process]:
    """Return the launcher's processes, or none if they are not visible, as from inside a container."""
    if launcher is OURS:
        return [psutil.Process(int(os.environ[OURS.marker]))]
    with suppress(psutil.AccessDenied):
        for ancestor in psutil.Process().parents():
            if _has_adopted_us(ancestor, launcher):
                raise psutil.NoSuchProcess(ancestor.pid)
            if not _is_wrapper(ancestor, launcher):
                above = ancestor.parent()  # The deepspeed command starts its ranks through a second process.
                return [ancestor, above] if above and above.name() == "deepspeed" else [ancestor]
    return []


def _is_wrapper(process: psutil.Process, launcher: Launcher) -> bool:
    """Detect a script between the launcher and the rank, which inherits the launcher's variables."""
    with suppress(psutil.AccessDenied):
        return launcher.marker in process.environ()
    return False


def _has_adopted_us(process: psutil.Process, launcher: Launcher) -> bool:
    """Detect init as our ancestor, which means that the launcher died early. In a container, PID 1 may be it."""
    is_init = process.pid == 1 or process.name() in ("systemd", "tini", "dumb-init")
    return is_init and not _LAUNCHER_PROGRAMS.search(process.name()) and not _is_wrapper(process, launcher)
