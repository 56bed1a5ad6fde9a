"""A rank ends when its launcher does. One that is killed outright cannot say so, and so it is watched."""

import os
import re
import signal
import threading
import time
from contextlib import suppress

import psutil

from mlperf_train.errors import note
from mlperf_train.parallel.launch_variables import BY_HAND, KUBEFLOW, OURS, SRUN, Launcher, innermost_launcher

_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_TO_UNWIND = 4
_LAUNCHER_PROGRAMS = re.compile(r"python|torchrun|pt_elastic|mpi|orte|prte|hydra|pals|flux")


def end_with_launcher(speaks: bool) -> None:
    """Slurm and Kubernetes end their own tasks, and a command from a shell may outlive it, as under nohup."""
    launcher = innermost_launcher()
    if launcher and launcher not in (SRUN, KUBEFLOW, BY_HAND):
        threading.Thread(target=_watch, args=(launcher, speaks), daemon=True).start()


def _watch(launcher: Launcher, speaks: bool) -> None:
    with suppress(psutil.NoSuchProcess):
        processes = _processes_of(launcher)
        while all(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    os.kill(os.getpid(), signal.SIGTERM)  # The usual way out, which ends the log.
    with suppress(OSError):  # The launcher may have held the other end of standard error.
        if speaks:
            note("mlperf-train: the launcher has ended, so its ranks stop")
    time.sleep(_SECONDS_TO_UNWIND)  # A collective or an import may not let the signal through.
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(128 + signal.SIGTERM)


def _processes_of(launcher: Launcher) -> list[psutil.Process]:
    """Empty where the launcher is out of sight, as from inside a container."""
    if launcher is OURS:
        return [psutil.Process(int(os.environ[OURS.mark]))]
    with suppress(psutil.AccessDenied):
        for ancestor in psutil.Process().parents():
            if _has_adopted_us(ancestor, launcher):
                raise psutil.NoSuchProcess(ancestor.pid)
            if not _is_wrapper(ancestor, launcher):
                above = ancestor.parent()  # The deepspeed command starts its ranks through a second process.
                return [ancestor, above] if above and above.name() == "deepspeed" else [ancestor]
    return []


def _is_wrapper(process: psutil.Process, launcher: Launcher) -> bool:
    """A script between the launcher and the rank has the launcher's variables too."""
    with suppress(psutil.AccessDenied):
        return launcher.mark in process.environ()
    return False


def _has_adopted_us(process: psutil.Process, launcher: Launcher) -> bool:
    """Then the launcher died while Python was starting. In a container, the first process may be the launcher."""
    is_init = process.pid == 1 or process.name() in ("systemd", "tini", "dumb-init")
    return is_init and not _LAUNCHER_PROGRAMS.search(process.name()) and not _is_wrapper(process, launcher)
