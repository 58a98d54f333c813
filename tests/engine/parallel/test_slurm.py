"""The SLURM script's own logic, with stand-ins for the cluster's commands and the launcher."""

import os

import pytest

from tests.engine.launching import PATIENCE, ROOT, started

STAND_INS = {
    "scontrol": '[[ $1 == show ]] && printf "first\\nsecond\\n" || echo "$@" > "$RUN/../scontrol"',
    "srun": 'echo "${@:1:2}" > "$RUN/../srun"; shift 2; SLURM_NODEID=1 exec "$@"',
    "accelerate": """
        printf '%s\\n' "$@" > "$RUN/../arguments"
        case $ENDING in
            finishes) touch "$RUN/summary.json" ;;
            fails) exit 2 ;;
            "runs out of time")
                trap 'touch "$RUN/saved"; exit 75' USR1
                echo $$ > "$RUN/pid"
                sleep 0.2; kill -USR1 $PPID
                while true; do sleep 0.05; done ;;
        esac
    """,
}


@pytest.mark.parametrize(
    ("ending", "status"), [("finishes", 0), ("fails", 2), ("runs out of time", 75)]
)
def test_only_a_run_that_is_out_of_time_is_saved_and_requeued(tmp_path, ending, status):
    run, tools = tmp_path / "my run", tmp_path / "bin"
    run.mkdir()
    tools.mkdir()
    for name, body in STAND_INS.items():
        (tools / name).write_text(f"#!/bin/bash\n{body}\n")
        (tools / name).chmod(0o755)
    cluster = {"SLURM_JOB_NODELIST": "both", "SLURM_JOB_ID": "7"}
    cluster |= {"SLURM_GPUS_ON_NODE": "8", "SLURM_GPUS_PER_NODE": "h100:4"}
    command = [ROOT / "launch" / "slurm.sh", "zero2.yaml", run, "demo", "data.train=my images"]
    path = f"{tools}{os.pathsep}{os.environ['PATH']}"
    with started(
        command, tmp_path / "log", **cluster, PATH=path, RUN=str(run), ENDING=ending
    ) as job:
        assert job.wait(PATIENCE) == status, (tmp_path / "log").read_text()

    arguments = (tmp_path / "arguments").read_text().splitlines()
    options = dict(zip(arguments[1::2], arguments[2::2], strict=False))
    counts = [options[f"--{name}"] for name in ("machine_rank", "num_machines", "num_processes")]
    assert (counts, options["--main_process_ip"]) == (["1", "2", "8"], "first")
    recipe = ["demo", "train.device=cuda", "data.train=my images"]
    assert arguments[-6:] == ["pretrain", *recipe, "--out", str(run)]
    assert "--cpu-bind=none" in (tmp_path / "srun").read_text()
    requeued = (tmp_path / "scontrol").exists()
    assert requeued == (run / "saved").exists() == (ending == "runs out of time")
