"""What is measured of a process and all of its children, and how it is printed."""

import ctypes
import statistics
import time

import psutil


def family(process):
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def own_cpu_s(pid):
    """By the process's CPU clock, which counts nanoseconds and keeps the time of threads that have ended."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise psutil.NoSuchProcess(pid)
    return time.clock_gettime(clock.value)


def cpu_s(process):
    return sum(own_cpu_s(member.pid) for member in family(process))


def cpu_ms_each_second(processes, seconds, meanwhile=lambda: None, cpu_of=cpu_s):
    """All in the same stretch of time, since this figure swings with the machine's other work."""
    before = [cpu_of(process) for process in processes]
    began = time.monotonic()
    for _ in range(seconds):
        meanwhile()
        time.sleep(1)
    took_s = time.monotonic() - began
    return [1000 * (cpu_of(process) - start) / took_s for process, start in zip(processes, before, strict=True)]


def memory_mib(process):
    return sum(member.memory_info().rss for member in family(process)) / 2**20


def series_in(page):
    return sum(not line.startswith("#") for line in page.splitlines())


def elapsed_s(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def median_ms(actions, runs):
    """The actions take turns, so that a slow moment falls on all alike."""
    times = [[] for _ in actions]
    for _ in range(runs):
        for action, its_times in zip(actions, times, strict=True):
            its_times.append(elapsed_s(action))
    return [1000 * statistics.median(its_times) for its_times in times]


def print_row(name, value, reference):
    print(f"{name:56}{value:10.2f}{reference:10.2f}{value / reference:9.2f}x", flush=True)


def print_head(value, reference):
    print(f"{'On simulated GPUs':56}{value:>10}{reference:>10}{'ratio':>10}")
