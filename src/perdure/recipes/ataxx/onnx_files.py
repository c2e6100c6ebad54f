"""The ONNX files that a run writes in its folder."""

from pathlib import Path

import perdure
from perdure.recipes.ataxx.config import Config
from perdure.recipes.ataxx.export import export
from perdure.recipes.ataxx.network import Network
from perdure.recipes.files import write_whole

#: The suffix of the file that contains the error of a failed export.
FAILED = ".failed"


def write_onnx(run: perdure.Run[Config], model: Network, name: str) -> None:
    if run.rank > 0:
        return
    path, mark = run.folder / name, run.folder / f"{name}{FAILED}"
    path.parent.mkdir(exist_ok=True)
    try:
        export(model, path)
    except Exception as error:
        if run.config.on_export_error == "fail":
            raise
        write_whole(mark, f"{type(error).__name__}: {error}\n".encode())
        print(f"warning: {name} could not be exported, but training continues. {mark.name} has the error.")
    else:
        mark.unlink(missing_ok=True)


def failed_exports(folder: Path) -> list[str]:
    """They are on disk and not in the run's state, since a failure may not come again after a resume."""
    return sorted(mark.relative_to(folder).as_posix().removesuffix(FAILED) for mark in folder.rglob(f"*.onnx{FAILED}"))
