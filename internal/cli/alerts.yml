# Alert rules for the metrics of `tailrace watch`. docs/runbook.md has a section for each.
groups:
  - name: tailrace
    rules:
      - alert: TailraceLettersArriving
        expr: delta(tailrace_parked_letters[10m]) > 100
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.queue }} gained over 100 letters in 10 minutes"
          action: "Run tailrace triage on it, with --since 15m."
      - alert: TailraceLettersParked
        expr: tailrace_parked_letters > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.queue }} holds {{ $value }} letters"
          action: "Run tailrace triage on it."
      - alert: TailraceLettersForgotten
        expr: tailrace_oldest_letter_age_seconds > 3 * 86400
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.queue }} holds a letter that is {{ $value | humanizeDuration }} old"
          action: "Run tailrace triage on it, with --before 3d; replay or discard each cause."
      - alert: TailraceWatchBlind
        expr: tailrace_watch_up == 0 or absent(tailrace_watch_up) or time() - tailrace_watch_last_reading_timestamp_seconds > 900
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "tailrace watch cannot see some parking queues"
          action: "Its standard error says why."
