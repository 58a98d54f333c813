"""`mte check`."""

import json
from dataclasses import asdict
from typing import Annotated, Literal

import typer


def command(
    device: Annotated[
        Literal["auto", "cpu", "cuda"], typer.Option(help="cuda fails if there is no GPU.")
    ] = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Test this machine and launcher in a few minutes, with no data and no network."""
    from mte.core.collectives import process_index
    from mte.workflows.check import describe_machine, run_checks

    machine, findings = describe_machine(device), []
    is_main = process_index() == 0
    if is_main and not as_json:
        print(", ".join(f"{name} {found}" for name, found in machine["versions"].items() if found))
        sharded = ", under DeepSpeed" if machine["deepspeed"] else ""
        print(f"Processes: {', '.join(machine['devices'])}{sharded}", flush=True)
    for finding in run_checks(device):
        findings.append(finding)
        if is_main and not as_json:
            verdict = "ok" if finding.passed else "FAILED"
            print(f"{verdict:<7}{finding.name}: {finding.detail}", flush=True)
    passed = all(finding.passed for finding in findings)
    if is_main and as_json:
        print(json.dumps(machine | {"passed": passed, "checks": list(map(asdict, findings))}))
    raise typer.Exit(0 if passed else 1)
