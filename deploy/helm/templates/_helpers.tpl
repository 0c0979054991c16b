{{- define "hostengine.name" -}}
{{- ternary .Release.Name (printf "%s-hostengine" .Release.Name) (contains "hostengine" .Release.Name) | trunc 63 | trimSuffix "-" -}}
{{- end }}

{{/* For what has no namespace, so that releases in two namespaces do not collide. */}}
{{- define "hostengine.clusterName" -}}
{{ include "hostengine.name" . }}-{{ .Release.Namespace }}
{{- end }}

{{- define "hostengine.selector" -}}
app.kubernetes.io/name: hostengine
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "hostengine.labels" -}}
{{ include "hostengine.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "hostengine.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* YAML reads an unquoted `off` as false. */}}
{{- define "hostengine.level" -}}
{{ .Values.repair.level | default "off" }}
{{- end }}

{{/* What the values let the engine do. The flags, the mounts, the roles and the policies all follow from this. */}}
{{- define "hostengine.may" -}}
{{- $level := include "hostengine.level" . }}
{{- $config := fromYaml .Values.config }}
{{- if $config.Error }}
{{- fail (printf "config is not a YAML mapping: %s" $config.Error) }}
{{- end }}
{{- if hasKey ($config.flags | default dict) "repair" }}
{{- fail "set repair.level, and not flags.repair in config: the engine's rights follow from the former" }}
{{- end }}
{{- $repair := $config.repair | default dict }}
{{- $drains := has $level (list "drain" "reset" "reboot") }}
{{- $resets := or .Values.allowReset (has $level (list "reset" "reboot")) }}
listPods: {{ or .Values.pods.labels .Values.pods.uid .Values.pods.virtualGpus (ne $level "off") $resets }}
useScheduler: {{ or .Values.nodeConditions (ne $level "off") $resets }}
setConditions: {{ and (ne $level "dry-run") (or .Values.nodeConditions $drains $resets) }}
patchNodes: {{ or $drains $resets }}
evict: {{ and $drains (not (kindIs "invalid" $repair.evict_after_s)) }}
taintDevices: {{ and $drains (not (empty $repair.isolate_gpus)) }}
reset: {{ $resets }}
reboot: {{ eq $level "reboot" }}
{{- end }}

{{/* A policy's condition: it applies to the engine's account only. */}}
{{- define "hostengine.isEngine" -}}
- name: is-the-engine
  expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ include "hostengine.name" . }}'
{{- end }}

{{/* A policy's variable: the node of the pod to which the token is bound, or else ''. */}}
{{- define "hostengine.ownNode" -}}
- name: node
  expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
{{- end }}

{{/* Whether two maps are equal but for some keys. It takes both, and the keys, as expressions. */}}
{{- define "hostengine.sameExcept" -}}
{{- $new := index . 0 }}
{{- $old := index . 1 }}
{{- $keys := index . 2 -}}
{{ $new }}.all(key, key in {{ $keys }} || (key in {{ $old }} && {{ $old }}[key] == {{ $new }}[key])) && {{ $old }}.all(key, key in {{ $keys }} || key in {{ $new }})
{{- end }}
