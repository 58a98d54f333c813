"""A study's folder. All but `runs/` is small, and names no path of the machine."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mte.backbones.weights.files import check_version, read_json
from mte.core.errors import UserError
from mte.engine.files import writing
from mte.export.staging import staged, write_json
from mte.report.study_plot import study_plot
from mte.report.study_tables import study_tables
from mte.report.tables import as_markdown

FORMAT = "mte-study"
FORMAT_VERSION = 1
_LITTER = {"Thumbs.db", "desktop.ini", "lost+found"}


class StudyFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._summary = path / "study.json"

    def check(self, name: str) -> None:
        """Refuse a folder that holds anything but the study called `name`."""
        if self._summary.is_file():
            stored = read_json(self._summary)
            if stored.get("format") == FORMAT:
                check_version(stored, FORMAT_VERSION, self._summary)
                if stored.get("name") == name:
                    return
                raise UserError(
                    f"{self.path} holds the study '{stored.get('name')}', not '{name}'. Nothing "
                    "was changed; choose another --out."
                )
        if self.path.exists() and (not self.path.is_dir() or self._holds_something()):
            raise UserError(
                f"{self.path} exists and is not a study. Nothing was changed; choose another "
                "--out, new or empty."
            )

    def run(self, name: str) -> Path:
        return self.path / "runs" / name

    def result(self, name: str, settings: Mapping[str, Any]) -> dict[str, Any] | None:
        """The run's figures, if it has finished. Refuses those of other settings."""
        path = self.path / "results" / f"{name}.json"
        if not path.is_file():
            return None
        result = read_json(path)
        check_version(result, FORMAT_VERSION, path)
        if missing := {"settings", "scoring", "scores", "steps", "seconds"} - result.keys():
            raise UserError(f"{path} lacks '{min(missing)}'. Restore it, or delete it to redo it.")
        stored = result["settings"]
        changes = [
            f"  {key}: {json.dumps(stored.get(key))} there, {json.dumps(settings.get(key))} now"
            for key in sorted(stored.keys() | settings.keys())
            if stored.get(key) != settings.get(key)
        ]
        if changes:
            raise UserError(
                "\n".join([f"{path} is the result of a different run:", *changes])
                + "\nNothing was changed. Restore these, or choose another --out."
            )
        return result

    def write_result(self, name: str, result: Mapping[str, Any]) -> None:
        with staged(self.path / "results" / f"{name}.json") as path:
            write_json(path, {"format_version": FORMAT_VERSION, **result})

    def write_summary(self, summary: dict[str, Any]) -> None:
        with staged(self._summary) as path:
            write_json(path, {"format": FORMAT, "format_version": FORMAT_VERSION, **summary})
        if not (ignore := self.path / ".gitignore").exists():
            with writing(ignore):
                ignore.write_text("/runs/\n")
        with staged(self.path / "table.md") as path:
            path.write_text(as_markdown(study_tables(summary)), encoding="utf-8")

    def write_plot(self, summary: dict[str, Any]) -> None:
        with staged(self.path / "plot.png") as path:
            study_plot(summary).savefig(path, dpi=130)

    def _holds_something(self) -> bool:
        names = (entry.name for entry in self.path.iterdir())
        return any(name not in _LITTER and not name.startswith(".") for name in names)
