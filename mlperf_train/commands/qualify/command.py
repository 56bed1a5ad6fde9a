"""Carry out `mlperf-train qualify`. Every node runs an agent, and the first node also coordinates."""

import os
import socket
import threading
import time
from contextlib import nullcontext, suppress
from datetime import datetime
from multiprocessing import Pipe
from pathlib import Path

from mlperf_train.commands.qualify import agent, devices, meeting
from mlperf_train.commands.qualify.cluster import Cluster
from mlperf_train.commands.qualify.inspection import Inspection, Skipped
from mlperf_train.commands.qualify.readings import thresholds
from mlperf_train.commands.qualify.request import STAGE_NAMES, Request
from mlperf_train.commands.qualify.stages import compute, correctness, inventory, network, soak, storage, training
from mlperf_train.config.registry import estimator_class, families
from mlperf_train.errors import InputError, note, printable
from mlperf_train.host.accelerators import LINKS, find_accelerator
from mlperf_train.host.garbage import importing
from mlperf_train.host.writing import writing
from mlperf_train.parallel.network import allow_open_files
from mlperf_train.parallel.node_list import expand_node_list
from mlperf_train.parallel.placement import Placement, launcher_placement, rendezvous_endpoint
from mlperf_train.score.qualification.files import PAGE_NAME, as_json, write_qualification
from mlperf_train.score.qualification.result import Node, Qualification, Stage
from mlperf_train.score.qualification.text import as_text

# In the order in which they run. Training comes before storage, since its rates say what the storage must deliver.
_STAGES = {
    "inventory": inventory,
    "compute": compute,
    "correctness": correctness,
    "network": network,
    "training": training,
    "storage": storage,
    "soak": soak,
}
_TASKS = {"count": devices.count_devices} | {name: stage.measure for name, stage in _STAGES.items()}
_NOT_REACHED = "the command ended before this stage did"


def qualify(request: Request) -> int:
    placement = launcher_placement() or Placement()
    if placement.local_rank:  # One task on each node is enough.
        return 0
    index, count = placement.rank // placement.local_size, placement.size // placement.local_size
    host = rendezvous_endpoint(placement)["MASTER_ADDR"] if count > 1 else ""
    name = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    datadir = request.settings.datadir
    # In a cluster, a missing folder is a finding.
    if count == 1 and "storage" in request.stages and datadir and not datadir.is_dir():
        raise InputError(f"DATADIR={datadir} is not a folder")
    _claim(request.out, creates=index == 0)
    with importing():
        for family in families():
            estimator_class(family)  # Every fork would otherwise import it.
    if index:
        agent.serve(meeting.join(request.out, host), index, name, _TASKS)
        return 0
    result = coordinate(request, _node_names(count), host, name)
    print(as_json(result) if request.wants_json else printable(as_text(result)), flush=True)
    note(f"the report is {request.out / PAGE_NAME}")
    return 0 if result.passed else 1


def coordinate(request: Request, names: list[str], host: str, own_name: str) -> Qualification:
    allow_open_files(len(names))
    ours, theirs = Pipe()
    if not (own_agent := os.fork()):  # This must happen before any thread starts.
        try:
            ours.close()
            agent.serve(theirs, 0, own_name, _TASKS)
        finally:
            os._exit(0)
    theirs.close()
    cluster = Cluster(names)
    threading.Thread(target=cluster.listen_to, args=(ours,), daemon=True).start()
    try:
        with meeting.inviting(request.out, host, cluster.listen_to) if host else nullcontext():
            cluster.wait_for_agents()
        return inspect(request, cluster)
    finally:
        cluster.dismiss()
        if cluster.names[0] not in cluster.lost:
            with suppress(OSError):  # A signal may have come before the agents were known by name.
                meeting.send(ours, {"leave": True})
            os.waitpid(own_agent, 0)


def inspect(request: Request, cluster: Cluster) -> Qualification:
    """Run the stages. The result is written before each, so that it survives the loss of the first node too."""
    stages = {name: _planned(name, request) for name in STAGE_NAMES}
    started = datetime.now().astimezone().isoformat(timespec="seconds")
    result = Qualification(False, list(stages.values()), [], request.system.name if request.system else None, started)
    inspection = Inspection(request, cluster, result)
    try:
        for number, name in enumerate(name for name in _STAGES if stages[name].status == "incomplete"):
            if number:
                _write(inspection)
            _run_stage(inspection, stages[name], is_first=number == 0)
        _note_missing_references(inspection)
    finally:
        _write(inspection)
    return result


def _planned(name: str, request: Request) -> Stage:
    if name not in request.stages:
        return Stage(name, "skipped", note="--only leaves it out")
    if name == "storage" and not request.settings.datadir:
        return Stage(name, "skipped", note="DATADIR is not set")
    if name == "soak" and not request.minutes:
        return Stage(name, "skipped", note="it needs --minutes")
    return Stage(name, "incomplete", note=_NOT_REACHED)


def _run_stage(inspection: Inspection, stage: Stage, is_first: bool) -> None:
    began, inspection.stage, inspection.remarks = time.monotonic(), stage.name, []
    inspection.report_losses()
    if is_first:
        devices.discover(inspection)
    try:
        if nodes := inspection.nodes():
            inspection.progress(f"{len(nodes)} node(s) with {inspection.cluster.devices} x {inspection.model}")
            _STAGES[stage.name].run(inspection)
            stage.status = "passed"
        else:
            inspection.remarks.append("no usable node is left")
    except Skipped as reason:
        stage.status = "skipped"
        inspection.remarks.insert(0, str(reason))
    inspection.cluster.notice_losses()
    inspection.report_losses()
    if any(each.severity == "error" and each.stage == stage.name for each in inspection.result.findings):
        stage.status = "failed"
    stage.seconds, stage.note = round(time.monotonic() - began, 1), "; ".join(inspection.remarks)
    inspection.progress(f"{stage.status}, after {stage.seconds:.0f} s")


def _note_missing_references(inspection: Inspection) -> None:
    if inspection.request.baseline and not inspection.compared_with_baseline:
        inspection.find("warning", None, "the baseline has no figure in common with this run, so nothing was compared")
    if inspection.compared_with_baseline or not inspection.result.figures:
        return
    inspection.stage = inspection.result.figures[0].stage
    if find_accelerator(inspection.model):
        covered = "bf16 matmuls, memory and NVLink" if inspection.model in LINKS else "bf16 matmuls"
        text = f"only {covered} are held against a data sheet; in other figures, a cluster"
    else:
        text = f"there is no data sheet for this {inspection.model}, so a cluster"
    inspection.find("note", None, f"{text} that is slow everywhere would pass. --baseline adds a reference.")


def _write(inspection: Inspection) -> None:
    result, cluster, failed = inspection.result, inspection.cluster, inspection.failed_nodes
    statuses = {stage.status for stage in result.stages}
    result.passed = "passed" in statuses and not statuses & {"failed", "incomplete"}
    result.seconds = round(time.monotonic() - inspection.began, 1)
    result.exclude = ",".join(name for name in cluster.names if name in failed)
    result.nodes = [Node(name, "passed", inspection.inventory.get(name, {})) for name in cluster.names]
    for node in result.nodes:
        if node.name in failed or node.name in inspection.unusable:
            node.status = "lost" if node.name in cluster.lost else "failed"
    result.thresholds = [*thresholds(inspection.on_cpu), *correctness.THRESHOLDS, *storage.THRESHOLDS, *soak.THRESHOLDS]
    write_qualification(result, inspection.request.out)


def _claim(folder: Path, creates: bool) -> None:
    """Every node checks the folder, so that none waits for a coordinator that has refused it."""
    with writing(folder):
        if folder.exists() and (not folder.is_dir() or any(not path.name.startswith(".") for path in folder.iterdir())):
            raise InputError(f"--out {folder} exists and is not an empty folder; nothing is ever overwritten")
        if creates:
            folder.mkdir(parents=True, exist_ok=True)
            if (folder / meeting.INVITATION).exists():
                raise InputError(f"another `qualify` is using --out {folder}, or was killed there: choose a new folder")


def _node_names(count: int) -> list[str]:
    """These names stand for the nodes that never start. The others give their own."""
    listed = expand_node_list(os.environ.get("SLURM_STEP_NODELIST", ""))
    return listed if len(listed) == count else [f"node-{index}" for index in range(count)]
