"""Jobs for the stage runner's tests. They import nothing heavy."""

import os
import signal
import subprocess
import sys
import time


def succeed(send):
    send("a figure")


def send_and_hang(send):
    """It sends its own process id and a child's. Neither ends by itself, and the job ignores polite signals."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
    send([os.getpid(), child.pid])
    time.sleep(600)


def send_and_raise(send, message):
    send("an early figure")
    raise RuntimeError(message)


def die_leaving_a_child(send):
    if os.fork() == 0:
        time.sleep(600)
    os.kill(os.getpid(), signal.SIGKILL)
