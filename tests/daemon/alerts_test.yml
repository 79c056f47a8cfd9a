rule_files: [../../deploy/prometheus/alerts.yml]
tests:
  - name: an old checkpoint matters only to a job that has moved on
    interval: 1m
    input_series:
      - {series: 'psd_job_checkpoint_age_seconds{psd_job="busy"}', values: 0+60x90}
      - {series: 'psd_job_step{psd_job="busy"}', values: 10+1x90}
      - {series: 'psd_job_checkpoint_step{psd_job="busy"}', values: 10+0x90}
      - {series: 'psd_job_checkpoint_age_seconds{psd_job="done"}', values: 0+60x90}
      - {series: 'psd_job_step{psd_job="done"}', values: 10+0x90}
      - {series: 'psd_job_checkpoint_step{psd_job="done"}', values: 10+0x90}
    alert_rule_test:
      - {eval_time: 50m, alertname: PsdCheckpointOld}
      - eval_time: 80m
        alertname: PsdCheckpointOld
        exp_alerts:
          - exp_labels: {severity: warning, psd_job: busy}
            exp_annotations: {summary: job busy has had no checkpoint for over an hour}
