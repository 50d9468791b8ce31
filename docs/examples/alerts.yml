# Prometheus alerts for Fairing. Tune the thresholds to your traffic.
groups:
  - name: fairing
    rules:
      - alert: FairingNotInGroup
        expr: fairing_in_group == 0
        for: 2m
        annotations:
          summary: "{{ $labels.consumer }} is not in its group; `fairing status` says why"
      - alert: FairingQueueStuck
        expr: fairing_stuck_queues > 0
        for: 5m
        annotations:
          summary: "{{ $value }} queues of {{ $labels.consumer }} are {{ $labels.state }}"
      - alert: FairingFallingBehind
        expr: max by (consumer) (fairing_queue_oldest_age_seconds) > 300
        for: 5m
        annotations:
          summary: "{{ $labels.consumer }} has a message that has waited for over five minutes"
      - alert: FairingDeadLetters
        expr: sum by (consumer) (increase(fairing_dead_lettered_total[10m])) > 0
        annotations:
          summary: "{{ $labels.consumer }} gave up on messages; see `fairing dlq list`"
      - alert: FairingMessagesExpired
        expr: sum by (consumer) (increase(fairing_expired_total[10m])) > 0
        annotations:
          summary: "The broker deleted messages before {{ $labels.consumer }} read them"
