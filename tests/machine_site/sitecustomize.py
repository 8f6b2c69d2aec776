"""Python runs this at its start in the environment of `processes.machine`, and then seems to be on another machine.

That machine has its own name and clock. Its `flock`s are its own, as on GPFS. It cannot see other machines' processes.
"""

import fcntl
import os
import socket
import struct
import time

import psutil

from sslnb.runtime import locks

NAME, clock_ahead_s, expiry_s = os.environ["SSLNB_TEST_MACHINE"].split()
PLACE = sum(NAME.encode())
real_time, real_process, real_kill = time.time, psutil.Process.__init__, os.kill


def local_flock(file, operation):
    "Each machine locks its own byte of the file. Like flock, these locks belong to the open file."
    kinds = {fcntl.LOCK_SH: fcntl.F_RDLCK, fcntl.LOCK_EX: fcntl.F_WRLCK, fcntl.LOCK_UN: fcntl.F_UNLCK}
    request = struct.pack("hhqqi", kinds[operation & ~fcntl.LOCK_NB], os.SEEK_SET, PLACE, 1, 0)
    fcntl.fcntl(file, fcntl.F_OFD_SETLK if operation & fcntl.LOCK_NB else fcntl.F_OFD_SETLKW, request)


def is_elsewhere(pid):
    try:
        with open(f"/proc/{pid}/environ", "rb") as file:  # noqa: PTH123
            environment = file.read()
    except OSError:
        return False
    return b"SSLNB_TEST_MACHINE=" in environment and f"SSLNB_TEST_MACHINE={NAME} ".encode() not in environment


def local_process(self, pid=None):
    if is_elsewhere(pid):
        raise psutil.NoSuchProcess(pid)
    real_process(self, pid)


def local_kill(pid, number):
    if is_elsewhere(pid):
        raise ProcessLookupError(pid)
    real_kill(pid, number)


fcntl.flock = local_flock
psutil.Process.__init__, os.kill = local_process, local_kill
socket.gethostname = lambda: NAME
socket.getfqdn = lambda name="": "127.0.0.1"
time.time = lambda: real_time() + float(clock_ahead_s)
locks.EXPIRY_S = float(expiry_s)
