"""The real engine, but it kills itself with SIGKILL once before and once after each step of a repair.

Its first argument is the file in which it notes the points that it has died at.
"""

import os
import signal
import sys
from pathlib import Path

from hostengine import main
from hostengine.modules.repair import repairs
from hostengine.schedulers.slurm import Slurm


def die_once(notes, point):
    if point not in notes.read_text().splitlines():
        with notes.open("a") as file:
            print(point, file=file)
        os.kill(os.getpid(), signal.SIGKILL)


def killed_around(notes, act, name_of):
    async def killed(*arguments):
        name = name_of(*arguments)
        die_once(notes, f"before {name}")
        answer = await act(*arguments)
        die_once(notes, f"after {name}")
        return answer

    return killed


def step_name(context, run):
    is_again = run.workflow.step.name == "wait" and any(attempt.is_over for attempt in run.data.attempts)
    return "the second wait" if is_again else run.workflow.step.name


if __name__ == "__main__":
    notes = Path(sys.argv[1])
    del sys.argv[1:3]  # With the engine's own command.
    for stage, (act, needs_disk) in repairs.STEPS.items():
        repairs.STEPS[stage] = (killed_around(notes, act, step_name), needs_disk)
    Slurm.reboot = killed_around(notes, Slurm.reboot, lambda *_: "the request to reboot")
    main.main()
