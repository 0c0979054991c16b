"""From the simulated NVML to the report, with seconds in place of minutes."""

import time

from dcgmi_py.job_report import print_report
from hostengine.export import module_metrics
from hostengine.modules.jobs import judge, progress, rules
from hostengine.services.jobs import NewJob


async def test_a_straggler_and_a_stall_are_warnings_and_no_incidents(site, monkeypatch, capsys):
    monkeypatch.setattr(progress, "WINDOW_S", 2)
    monkeypatch.setattr(rules, "MIN_READINGS", 1)
    monkeypatch.setattr(judge, "STALL_S", 1)
    monkeypatch.setattr(judge, "STRAGGLER_S", 1)

    def warnings():
        return [kind for kind, _ in site.modules.jobs.progress.warnings]

    def scrape():
        return module_metrics.Scrape(site.node, site.modules, time.monotonic())

    await site.services.jobs.start_job(site.admin, NewJob(id="job", gpus=[1, 2]))  # They are of one model.
    site.machine.set_value(1, "hot_clock", 70)
    site.machine.set_value(2, "hot_clock", 100)
    await site.until(lambda: [(row[0], row[2]) for row in module_metrics.job_straggler(scrape())] == [(1, "thermal")])
    for slot in (1, 2):
        site.machine.set_value(slot, "hot_clock", 0)
        site.machine.set_value(slot, "stalled", 1)
    await site.until(lambda: warnings().count("stall") == 2)
    assert [row[0] for row in module_metrics.job_stall(scrape())] == [1, 2]
    assert not [each for each in site.modules.health.incidents.values() if each.system != "thermal"]

    await site.services.jobs.stop_job(site.admin, "job")
    await site.until(lambda: not warnings())
    await site.restart_as_if_killed()
    report = await site.services.jobs.get_job(site.admin, "job")
    assert [each["end"] for each in report["findings"] if each["kind"] == "stall"] == [report["end"]] * 2
    print_report(report, is_per_gpu=False)
    assert "GPU 1 was busy with flat power" in capsys.readouterr().out
