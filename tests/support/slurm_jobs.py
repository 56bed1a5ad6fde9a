"""Follow a job on the tests' Slurm cluster, and stand in for its container runtimes."""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.slurm_cluster import Cluster, wait_for

# Neither runtime is installed. Stand-ins record the command line, then run the command outside any container.
STAND_INS = {
    "srun": f"""options=() inside=()
[[ $* != *--kill-on-bad-exit* ]] || printf '%s\\n' "$@" >"$CALLS/srun"
for word; do
    [[ $word == --* ]] || break
    shift
    case $word in
    --container-name=*) inside=(pyxis) && export CONTAINER=pyxis_${{word#*=}} ;;
    --container-env=*) export KEPT=${{word#*=}} ;;
    --*container-*) ;;
    *) options+=("$word") ;;
    esac
done
exec {shutil.which("srun")} "${{options[@]}}" "${{inside[@]}}" "$@" """,
    # This exports what the image, enroot's PyTorch hook and pyxis do. Only names in --container-env keep their value.
    "pyxis": """touch "$CALLS/$SLURMD_NODENAME/$CONTAINER"
for pair in PYTORCH_VERSION=2.9.0a0 NCCL_DEBUG=image TRITON_CACHE_DIR=/image WORLD_SIZE="$SLURM_NTASKS" \\
    MASTER_ADDR="$(scontrol show hostname "$SLURM_STEP_NODELIST" | head -n1)" MASTER_PORT=$((SLURM_JOB_ID + 61000)); do
    [[ ,$KEPT, == *",${pair%%=*},"* ]] || export "$pair"
done
export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID
[[ $1 != bash ]] || env >"$CALLS/variables-$RANK"
exec "$@" """,
    "enroot": """cd "$CALLS/$SLURMD_NODENAME" && case $1 in list) ls ;; remove) rm "${@:2}" ;; esac""",
    "apptainer": """printf '%s\\n' "$@" "$APPTAINERENV_SEED" >"$CALLS/apptainer-$SEED"
while [[ $1 != *.sif ]]; do shift; done
exec "${@:2}" """,
}


@dataclass
class Job:
    cluster: Cluster
    number: str
    folder: Path

    @property
    def logdir(self):
        return self.folder / f"logs/job-{self.number}"

    def output(self):
        path = self.folder / f"slurm-{self.number}.out"
        return path.read_text() if path.exists() else self.cluster.daemon_logs()

    def ended(self):
        return self.cluster.describe(self.number)["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")

    def wait(self):
        wait_for(self.ended, self.output)
        return int(self.cluster.describe(self.number)["ExitCode"].partition(":")[0])

    def wait_until_training(self, index):
        log = self.logdir / f"result_{index}.txt"
        wait_for(lambda: self.ended() or (log.exists() and "block_start" in log.read_text()), self.output)
        assert not self.ended(), self.output()

    def trials(self):
        trials = json.loads((self.logdir / f"job_{self.number}.json").read_text())["trials"]
        return [(trial["seed"], trial["state"], trial["log"]) for trial in trials]

    def rank(self, number):
        """Return a rank's process. Matching this cluster's SLURM_CONF rules out any other cluster's."""
        wanted = {"SLURM_CONF": self.cluster.environment["SLURM_CONF"], "SLURM_PROCID": str(number)}
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if "run" in process.cmdline() and wanted.items() <= process.environ().items():
                    return process
        raise AssertionError(self.output())


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{text}\n")
    path.chmod(0o755)
    return path
