{{- /* A log file is mounted with its directory, so that it may appear after the agent has started. */}}
{{- $kmsg := .Values.agent.kmsgPath }}
{{- $device := hasPrefix "/dev/" $kmsg }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: relight-agent
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "relight.labels" . | nindent 4 }}
    app.kubernetes.io/component: agent
spec:
  updateStrategy:
    # A new agent reads on from the old one's cursor, and a dead node must not hold up an upgrade.
    rollingUpdate: {maxUnavailable: 100%}
  selector:
    matchLabels: {{- include "relight.selector" "agent" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "relight.labels" . | nindent 8 }}
        app.kubernetes.io/component: agent
      annotations: {{- include "relight.podAnnotations" . | nindent 8 }}
    spec:
      serviceAccountName: relight-agent
      enableServiceLinks: false
      terminationGracePeriodSeconds: 5
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.agent.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.agent.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.agent.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      tolerations:
        - operator: Exists
      containers:
        - name: agent
          image: {{ include "relight.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [relight, agent]
          env:
            - {name: RELIGHT_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: RELIGHT_CONFIG, value: /etc/relight/config.yaml}
            - {name: RELIGHT_KMSG, value: {{ ternary "/host/log" (print "/host/log/" (base $kmsg)) $device | quote }}}
            - {name: RELIGHT_SYSFS, value: /host/sys}
            - {name: RELIGHT_STATE_DIR, value: /var/lib/relight}
            # NVIDIA's runtime then provides NVML without a GPU being claimed.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          ports:
            - {name: metrics, containerPort: 9402}
          {{- include "relight.probes" . | nindent 10 }}
          resources: {{- toYaml .Values.agent.resources | nindent 12 }}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            {{- if .Values.agent.privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/relight, readOnly: true}
            - {name: log, mountPath: /host/log, readOnly: true}
            - {name: sys, mountPath: /host/sys, readOnly: true}
            - {name: state, mountPath: /var/lib/relight}
      volumes:
        - {name: config, configMap: {name: relight-config}}
        - {name: log, hostPath: {path: {{ ternary $kmsg (dir $kmsg) $device | quote }}}}
        - {name: sys, hostPath: {path: {{ .Values.agent.sysfsPath | quote }}}}
        - {name: state, hostPath: {path: /var/lib/relight, type: DirectoryOrCreate}}
