"""Reading the files and folders that a campaign lists under "inputs"."""

from pathlib import Path

from perdure.config.file import CampaignFile
from perdure.config.inputs import Input, read_input
from perdure.formatting import suggest
from perdure.store import files
from perdure.store.layout import CampaignFolder


def read_inputs(file: CampaignFile, folder: CampaignFolder) -> dict[str, Input]:
    inputs = {}
    for name in file.settings.inputs:
        path = file.root / Path(name).expanduser()
        if not path.exists():
            others = (
                [str(Path(name).with_name(other)) for other in files.names_in(path.parent)]
                if path.parent.is_dir()
                else []
            )
            hint = suggest(name, sorted(others)) if others else "Its path is relative to the campaign file."
            raise file.error(f'"inputs" has "{name}", which does not exist. {hint}')
        if folder.path.is_relative_to(path.resolve()):
            raise file.error(f'"inputs" has "{name}", which contains the runs directory. List only the data.')
        if not (path.is_file() or path.is_dir()):
            raise file.error(f'"inputs" has "{name}", which is a device or a pipe. List only files and folders.')
        try:
            inputs[Path(name).as_posix()] = read_input(path)
        except OSError as error:
            raise file.error(f'"inputs" has "{name}", but {error.filename} cannot be read: {error.strerror}.') from None
    return inputs
