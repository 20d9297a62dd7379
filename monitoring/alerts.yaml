# Alerts for Prometheus. Give each Sluice job a Prometheus job of its own, and scrape all its servers.
groups:
  - name: sluice
    rules:
      - alert: SluiceJobFailed
        expr: max by (job) (sluice_job_failed) == 1
        labels: {severity: critical}
        annotations:
          summary: Job {{ $labels.job }} has failed.
          description: sluice status and the servers' logs name the cause.

      - alert: SluiceStepsStopped
        expr: >-
          max by (job) (deriv(sluice_step[1m])) == 0
          and max by (job) (sluice_trainers{state="waiting"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Trainers of job {{ $labels.job }} wait, and no step applies.
          description: sluice status names the trainer that holds the step up.

      - alert: SluiceStraggler
        expr: max by (job, rank) (rate(sluice_trainer_held_up_seconds_total[5m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Job {{ $labels.job }} waits for trainer {{ $labels.rank }} half of the time.
          description: Look at that trainer's host and its share of the data.

      - alert: SluiceMemoryRunningOut
        expr: sluice_memory_bytes / sluice_memory_limit_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Server {{ $labels.instance }} has used nine tenths of its memory.
          description: Tables stop growing at 15/16. Raise --max-memory, or add a server.

      # A job that has ended, and a store that is idle, have nothing to save.
      - alert: SluiceCheckpointsStopped
        expr: sluice_checkpoint_age_seconds > 3600 and sluice_step > sluice_checkpoint_step
        labels: {severity: warning}
        annotations:
          summary: Server {{ $labels.instance }} has not saved its steps for an hour.
          description: Check --checkpoint-every, and the server's log.

      - alert: SluiceCheckpointFailed
        expr: increase(sluice_checkpoints_failed_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: A save of server {{ $labels.instance }} has failed.
          description: The job goes on. sluice status has the error, which is often a full disk.

      - alert: SluiceShardsWithoutBackup
        expr: max by (job) (sluice_cluster_shards_without_backup * sluice_cluster_backups) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Some shards of job {{ $labels.job }} have no backup.
          description: Stop no other server. sluice status says why no copy is made.

      - alert: SluiceArbiterDown
        expr: sluice_cluster_arbiter_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Server {{ $labels.instance }} cannot use the arbiter.
          description: The job goes on, but no backup can take over.
