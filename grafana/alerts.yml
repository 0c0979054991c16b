# For Prometheus 2.42 or later. `critical` is meant to page, and `warning` to open a ticket: see alertmanager.yml.
#
# The engine decides what is wrong, in hostengine_finding, so a new health rule needs no new alert.
# An incident that follows from another is no finding, so each cause is one page.
# An alert outlasts a restart of the engine: it keeps firing for 10 minutes, and drops the label of the engine's pod.
# runbook_url leads to the engine's own copy of docs/runbook.md, or to the external label `runbook` if that is set.
groups:
  - name: hostengine-pages
    rules:
      - alert: GpuFailure
        # The rules and their advice are no labels of the alert, so a second incident joins the same page.
        expr: |
          max without (rule, advice, pod) (hostengine_finding{severity="failure", pci_bus_id!=""})
        for: 1m
        keep_firing_for: 10m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} ({{ $labels.UUID }} in slot {{ $labels.pci_bus_id }}) on {{ $labels.instance }} has failed"
          description: &failures >-
            {{ range printf "hostengine_finding{job=%q, instance=%q, pci_bus_id=%q, entity=%q, severity='failure'}"
            $labels.job $labels.instance $labels.pci_bus_id $labels.entity | query | sortByLabel "rule" -}}
            {{ .Labels.rule }}: {{ .Labels.advice }}. {{ end }}
            {{- range printf "hostengine_affected_tenant{job=%q, instance=%q, pci_bus_id=%q, entity=%q}"
            $labels.job $labels.instance $labels.pci_bus_id $labels.entity | query -}}
            Affected:{{ with .Labels.tenant_user }} user {{ . }}{{ end }}
            {{- with .Labels.tenant_program }} ({{ . }}){{ end }}{{ with .Labels.tenant_job }} job {{ . }}{{ end }}
            {{- if .Labels.tenant_pod }} pod {{ .Labels.tenant_namespace }}/{{ .Labels.tenant_pod }}{{ end }}
            {{- with .Labels.tenant_container }} container {{ . }}{{ end }}. {{ end }}
          runbook_url: '{{ or $externalLabels.runbook (printf "http://%s/runbook" (reReplaceAll "^[^:]+$" "$0:9400" $labels.instance)) }}#gpufailure'

      - alert: NodeFailure
        expr: |
          max without (rule, advice, pod) (hostengine_finding{severity="failure", pci_bus_id="", rule!="no_driver"})
        for: 3m
        keep_firing_for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has a failure of {{ or $labels.entity \"the node\" }}"
          description: *failures
          runbook_url: '{{ or $externalLabels.runbook (printf "http://%s/runbook" (reReplaceAll "^[^:]+$" "$0:9400" $labels.instance)) }}#nodefailure'

      - alert: DriverMissing
        # The GPU Operator builds a new driver while the engine waits.
        expr: |
          max without (rule, advice, pod) (hostengine_finding{rule="no_driver"})
        for: 20m
        keep_firing_for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no driver"
          description: *failures
          runbook_url: '{{ or $externalLabels.runbook (printf "http://%s/runbook" (reReplaceAll "^[^:]+$" "$0:9400" $labels.instance)) }}#drivermissing'

      - alert: EngineDown
        # A target that was an engine in the last day, and is down or has left discovery. One that was detached on request
        # has two hours. One that has left is not missed if a later engine has its node's name, as a new pod does.
        expr: |
          max without (version, simulated, pod) (last_over_time(hostengine_info[1d]))
          unless on (job, instance) up == 1
          unless on (job, instance) last_over_time(hostengine_driver_state{state="detached"}[2h]) == 1
          unless on (job, instance) (
            max by (job, instance, node_name) (last_over_time(hostengine_start_time_seconds{node_name!=""}[1d]))
            < on (job, node_name) group_left ()
            max by (job, node_name) (last_over_time(hostengine_start_time_seconds[1d]))
            unless on (job, instance) up
          )
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The engine on {{ $labels.instance }} does not answer"
          description: "Its GPUs are unwatched. Check that the node is up and that the engine runs."
          # From an engine that still answers, if there is one.
          runbook_url: >-
            {{ $engine := $labels.instance }}
            {{- with query "topk(1, hostengine_info)" }}{{ $engine = label "instance" (first .) }}{{ end }}
            {{- or $externalLabels.runbook (printf "http://%s/runbook" (reReplaceAll "^[^:]+$" "$0:9400" $engine)) }}#enginedown

  - name: hostengine-tickets
    rules:
      - alert: GpuWarning
        expr: |
          max without (advice, pod) (hostengine_finding{severity="warning", pci_bus_id!=""})
        for: 30s
        keep_firing_for: 10m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} ({{ $labels.UUID }} in slot {{ $labels.pci_bus_id }}) on {{ $labels.instance }} has the warning {{ $labels.rule }}"
          description: &warning >-
            {{ range printf "hostengine_finding{job=%q, instance=%q, pci_bus_id=%q, entity=%q, rule=%q}"
            $labels.job $labels.instance $labels.pci_bus_id $labels.entity $labels.rule | query -}}
            {{ .Labels.advice }}.{{ end }}
            {{- range printf "hostengine_affected_tenant{job=%q, instance=%q, pci_bus_id=%q, entity=%q}"
            $labels.job $labels.instance $labels.pci_bus_id $labels.entity | query }}
            Affected:{{ with .Labels.tenant_user }} user {{ . }}{{ end }}
            {{- with .Labels.tenant_program }} ({{ . }}){{ end }}{{ with .Labels.tenant_job }} job {{ . }}{{ end }}
            {{- if .Labels.tenant_pod }} pod {{ .Labels.tenant_namespace }}/{{ .Labels.tenant_pod }}{{ end }}
            {{- with .Labels.tenant_container }} container {{ . }}{{ end }}.{{ end }}
          runbook_url: '{{ or $externalLabels.runbook (printf "http://%s/runbook" (reReplaceAll "^[^:]+$" "$0:9400" $labels.instance)) }}#gpuwarning'

      - alert: NodeWarning
        expr: |
          max without (advice, pod) (hostengine_finding{severity="warning", pci_bus_id=""})
        for: 30s
        keep_firing_for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has the warning {{ $labels.rule }}{{ with $labels.entity }} on {{ . }}{{ end }}"
          description: *warning
          runbook_url: '{{ or $externalLabels.runbook (printf "http://%s/runbook" (reReplaceAll "^[^:]+$" "$0:9400" $labels.instance)) }}#nodewarning'

      - alert: StoreFailing
        expr: |
          max without (pod) (hostengine_store_failing) == 1
        for: 2m
        keep_firing_for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The engine on {{ $labels.instance }} cannot store its state"
          runbook_url: '{{ or $externalLabels.runbook (printf "http://%s/runbook" (reReplaceAll "^[^:]+$" "$0:9400" $labels.instance)) }}#storefailing'

      - alert: UsageStoreFailing
        expr: |
          max without (pod) (hostengine_usage_store_failing) == 1
        for: 5m
        keep_firing_for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The engine on {{ $labels.instance }} cannot store who uses its GPUs"
          runbook_url: '{{ or $externalLabels.runbook (printf "http://%s/runbook" (reReplaceAll "^[^:]+$" "$0:9400" $labels.instance)) }}#usagestorefailing'

      - alert: ConfigDrift
        expr: |
          max without (pod) (hostengine_config_drift) == 1
          unless on (job, instance) hostengine_driver_state{state="detached"} == 1
        for: 5m
        keep_firing_for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.setting }} of GPU {{ $labels.gpu }} on {{ $labels.instance }} differs from its target"
          runbook_url: '{{ or $externalLabels.runbook (printf "http://%s/runbook" (reReplaceAll "^[^:]+$" "$0:9400" $labels.instance)) }}#configdrift'

      - alert: ConfigOutdated
        expr: |
          max without (pod) (hostengine_config_outdated) == 1
        for: 5m
        keep_firing_for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The engine on {{ $labels.instance }} does not run as its configuration file says ({{ $labels.reason }})"
          runbook_url: '{{ or $externalLabels.runbook (printf "http://%s/runbook" (reReplaceAll "^[^:]+$" "$0:9400" $labels.instance)) }}#configoutdated'

      - alert: ActionsFailing
        expr: |
          max without (pod) (hostengine_policy_actions_failing) > 0
          or max without (pod, outcome) (increase(hostengine_policy_actions_total{outcome="dropped"}[15m])) > 0
        for: 2m
        keep_firing_for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A policy's {{ $labels.type }} action on {{ $labels.instance }} fails"
          runbook_url: '{{ or $externalLabels.runbook (printf "http://%s/runbook" (reReplaceAll "^[^:]+$" "$0:9400" $labels.instance)) }}#actionsfailing'

      - alert: KernelLogUnreadable
        # Where the engine has raised an incident for it, NodeWarning is the ticket.
        expr: |
          max without (pod) (hostengine_kernel_log_readable) == 0
          and on (job, instance) hostengine_driver_state{state="attached"} == 1
          unless on (job, instance) hostengine_health_incident{rule="kernel_log_unreadable"}
        for: 5m
        keep_firing_for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The engine on {{ $labels.instance }} cannot read the kernel log"
          runbook_url: '{{ or $externalLabels.runbook (printf "http://%s/runbook" (reReplaceAll "^[^:]+$" "$0:9400" $labels.instance)) }}#kernellogunreadable'

      - alert: SourceFailing
        expr: |
          max without (pod) (hostengine_source_failing) == 1
        for: 10m
        keep_firing_for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The engine on {{ $labels.instance }} cannot use its source {{ $labels.source }}"
          runbook_url: '{{ or $externalLabels.runbook (printf "http://%s/runbook" (reReplaceAll "^[^:]+$" "$0:9400" $labels.instance)) }}#sourcefailing'

      - alert: GpuSamplesStale
        # By the value standing still, so that the two machines' clocks need not agree.
        expr: |
          max without (pod) (changes(hostengine_last_sample_time_seconds[3m])) == 0
          and on (job, instance, gpu) hostengine_gpu_state{state="ok"} == 1
        for: 3m
        keep_firing_for: 10m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} is not being sampled"
          runbook_url: '{{ or $externalLabels.runbook (printf "http://%s/runbook" (reReplaceAll "^[^:]+$" "$0:9400" $labels.instance)) }}#gpusamplesstale'

      - alert: DriverLeftDetached
        expr: |
          max without (pod) (hostengine_driver_state{state="detached"}) == 1
        for: 2h
        keep_firing_for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The driver on {{ $labels.instance }} has been detached for two hours"
          runbook_url: '{{ or $externalLabels.runbook (printf "http://%s/runbook" (reReplaceAll "^[^:]+$" "$0:9400" $labels.instance)) }}#driverleftdetached'

      - alert: RepairNeedsPerson
        expr: |
          max without (pod) (hostengine_repair_needs_person{reason!="operator"}) == 1
        for: 5m
        keep_firing_for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The repair of {{ $labels.instance }} needs a person ({{ $labels.reason }})"
          runbook_url: '{{ or $externalLabels.runbook (printf "http://%s/runbook" (reReplaceAll "^[^:]+$" "$0:9400" $labels.instance)) }}#repairneedsperson'

      - alert: SchedulerFailing
        expr: |
          max without (pod) (hostengine_scheduler_failing) == 1
        for: 10m
        keep_firing_for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The engine on {{ $labels.instance }} gets no answer from {{ $labels.scheduler }}, or is refused"
          runbook_url: '{{ or $externalLabels.runbook (printf "http://%s/runbook" (reReplaceAll "^[^:]+$" "$0:9400" $labels.instance)) }}#schedulerfailing'

      - alert: JobStall
        # The engine has already waited for minutes.
        expr: |
          max without (pod) (hostengine_job_stall) == 1
        for: 5m
        keep_firing_for: 10m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} on {{ $labels.instance }} is busy for a job that makes no progress"
          runbook_url: '{{ or $externalLabels.runbook (printf "http://%s/runbook" (reReplaceAll "^[^:]+$" "$0:9400" $labels.instance)) }}#jobstall'
