"""`bonsai doctor`."""

import argparse

from bonsai.device.discovery import choose_device, list_devices
from bonsai.device.kernel_sets import KERNEL_SETS
from bonsai.device.memory import gigabytes


def main(arguments: argparse.Namespace) -> None:
    default = choose_device(None)
    for device in list_devices():
        print(f"{device.index}: {device.name}{' (the default)' if device == default else ''}")
        print(f"   driver   {device.driver}")
        print(f"   memory   {gigabytes(device.usable_memory())} usable")
        print(f"   kernels  {', '.join(each.name for each in KERNEL_SETS if not each.obstacle(device))}")
