"""A stand-in for NVML, with four GPUs of one model."""

import os
from pathlib import Path

UUIDS = [f"GPU-{number}0000000-aaaa-bbbb-cccc-dddddddddddd" for number in range(4)]


class NVMLError(Exception):
    pass


def nvmlInit():
    pass


def nvmlShutdown():
    pass


def nvmlDeviceGetCount():
    return len(UUIDS)


def nvmlDeviceGetHandleByIndex(index):
    return UUIDS[index]


def nvmlDeviceGetUUID(handle):
    return handle


def nvmlDeviceGetName(handle):
    return "Stand-in"


NVML_TEMPERATURE_GPU = 0


def nvmlDeviceGetHandleByUUID(uuid):
    return uuid


def nvmlDeviceGetTemperature(handle, sensor):
    """From the file that $TEMPERATURES names, which has one word for each GPU."""
    word = Path(os.environ["TEMPERATURES"]).read_text().split()[UUIDS.index(handle)]
    if not word.isdecimal():
        raise NVMLError(word)
    return int(word)
