"""For processes under libfaketime 0.9.10, where time.sleep fails: it shifts a monotonic deadline to below zero."""

import select
import time


def sleep(seconds):
    select.select([], [], [], seconds)


time.sleep = sleep
