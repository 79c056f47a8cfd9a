# These rules expect the scrape job to be named "psd".
groups:
  - name: psd
    rules:
      - alert: PsdDown
        expr: up{job="psd"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "psd on {{ $labels.instance }} does not answer"
      - alert: PsdNotReady
        expr: psd_ready == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "psd on {{ $labels.instance }} has been loading or saving for half an hour"
      - alert: PsdMemoryLow
        expr: psd_memory_bytes / psd_max_memory_bytes > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "psd on {{ $labels.instance }} uses over 90% of max_memory"
      - alert: PsdFull
        expr: increase(psd_refused_writes_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "psd on {{ $labels.instance }} refuses new rows; raise max_memory or shrink a table"
      - alert: PsdSaveFailed
        expr: increase(psd_failed_saves_total[30m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "psd on {{ $labels.instance }} could not write a checkpoint; check its disk"
      # Only a job that has moved on from its checkpoint has anything to lose.
      - alert: PsdCheckpointOld
        expr: psd_job_checkpoint_age_seconds > 3600 and psd_job_step > psd_job_checkpoint_step
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "job {{ $labels.psd_job }} has had no checkpoint for over an hour"
      - alert: PsdTrainerLost
        expr: psd_job_expired_leases > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "a trainer of job {{ $labels.psd_job }} fell silent, and none has taken over"
      - alert: PsdSlow
        expr: histogram_quantile(0.99, rate(psd_latency_seconds_bucket{kind="rows"}[5m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "psd on {{ $labels.instance }} takes over a second for 1% of row requests"
